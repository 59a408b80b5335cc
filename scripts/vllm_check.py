"""Whether a LoRA-tuned `base` export gives the same greedy ids in vLLM as the unmerged adapter gives in polyvlm.

    python scripts/vllm_check.py [--text-only] VLLM_PYTHON MODEL...

VLLM_PYTHON is the interpreter of an environment with vLLM. Each MODEL is a hub id or a folder; vLLM runs its code.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import get_peft_model
from PIL import Image
from transformers import AutoModelForCausalLM, AutoProcessor

import polyvlm
from polyvlm.utils.defaults import PARTS

TOKENS = 16
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def conversations(folder: Path, text_only: bool) -> list[list[dict[str, Any]]]:
    """Three questions: one without an image, one about a wide image and one about a tall one."""
    random = np.random.default_rng(0)
    contents = [[{"type": "text", "text": text}] for text in ("Hello!", "What is this?", "Describe it.")]
    for content, size in zip(contents[1:], [] if text_only else [(130, 90), (70, 160)], strict=False):
        path = folder / f"{size[0]}.png"
        Image.fromarray(random.integers(0, 256, (5, 6, 3), dtype=np.uint8)).resize(size).save(path)
        content.insert(0, {"type": "image", "path": str(path)})
    return [[{"role": "user", "content": content}] for content in contents]


def tune(model: Any, processor: Any, prompts: list[Any]) -> Any:
    """A few steps of LoRA on every part."""
    torch.manual_seed(0)
    parts = [part for part in PARTS if model.base_model.lora_targets(part)]
    model = get_peft_model(model, polyvlm.lora_config(model, parts, r=4)).train()
    rows = [{"messages": [*prompt, {"role": "assistant", "content": "A test."}]} for prompt in prompts]
    batch = polyvlm.ChatCollator(processor)(rows)
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=3e-3)
    for _ in range(3):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def answer(model: Any, processor: Any, prompt: Any) -> dict[str, list[int]]:
    inputs = processor.apply_chat_template(
        prompt, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    output = model.generate(**inputs, do_sample=False, repetition_penalty=1.0, max_new_tokens=TOKENS, eos_token_id=None)
    return {"prompt": inputs.input_ids[0].tolist(), "reply": output[0, inputs.input_ids.shape[1] :].tolist()}


def check(vllm_python: str, name: str, folder: Path, text_only: bool) -> bool:
    processor = AutoProcessor.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = conversations(folder, text_only)
    untuned = [answer(model, processor, prompt) for prompt in prompts]
    model = tune(model, processor, prompts)
    model.save_pretrained(folder / "adapter")
    expected = [answer(model, processor, prompt) for prompt in prompts]
    del model
    out = polyvlm.export(folder / "adapter", folder / "export", "base", check=False)

    cases = [
        {
            "prompt": processor.apply_chat_template(prompt, add_generation_prompt=True),
            "images": [part["path"] for part in prompt[0]["content"] if "path" in part],
        }
        for prompt in prompts
    ]
    (folder / "job.json").write_text(json.dumps({"model": str(out), "tokens": TOKENS, "cases": cases}))
    command = [vllm_python, str(Path(__file__).with_name("vllm_generate.py")), str(folder / "job.json")]
    process = subprocess.run(command, env=os.environ | ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if process.returncode:
        print(process.stdout.decode(errors="replace"), file=sys.stderr)
        print(f"{name}: vLLM failed", flush=True)
        return False
    served = json.loads((folder / "answers.json").read_text())
    counts = {
        key: sum(theirs[key] == ours[key] for theirs, ours in zip(served, expected, strict=True)) for key in expected[0]
    }
    moved = sum(before != after for before, after in zip(untuned, expected, strict=True))
    print(
        f"{name}: of {len(prompts)} prompts, {counts['prompt']} have the same ids in vLLM and {counts['reply']} the "
        f"same {TOKENS} greedy ids; the adapter changes {moved} replies",
        flush=True,
    )
    for theirs, ours in zip(served, expected, strict=True):
        if theirs != ours:
            print(f"  vLLM:    {theirs}\n  polyvlm: {ours}", file=sys.stderr)
    return served == expected and moved > 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("vllm_python")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--text-only", action="store_true", help="Ask without images.")
    arguments = parser.parse_args()
    passed = []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            passed.append(check(arguments.vllm_python, name, Path(folder), arguments.text_only))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
