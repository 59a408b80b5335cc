"""Small base models that vLLM can run, made from the goldens, for `vllm_check.py` where no release is at hand.

    python scripts/vllm_bases.py GOLDENS OUT

vLLM wants the authors' Python files for Intern-S1 and MiniCPM-V. The goldens name them and have none, so each gets
a stand-in.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import polyvlm  # noqa: F401 (registers the families)

NAMES = (
    "llava-onevision",
    "qwen2.5-omni",
    "intern-s1-mini",
    "intern-s1-moe",
    "minicpm-v-2.5",
    "minicpm-v-2.6",
    "minicpm-v-4.0",
    "minicpm-v-4.5",
)
UNIT = 32  # vLLM's CPU kernels want heads and experts in multiples of this width.


def widen_heads(text: dict[str, Any]) -> None:
    """Join the decoder's attention heads in pairs, which leaves every weight its shape."""
    if text["hidden_size"] // text["num_attention_heads"] < UNIT:
        text["num_attention_heads"] //= 2
        text["num_key_value_heads"] //= 2
        if sections := (text.get("rope_scaling") or {}).get("mrope_section"):
            sections[:] = [2 * size for size in sections]


def redraw_decoder(folder: Path) -> None:
    """Give new random values to the weights whose shape the config has changed."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder, ignore_mismatched_sizes=True, disable_mmap=True)
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    model.save_pretrained(folder)


def main(goldens: Path, out: Path) -> None:
    for name in NAMES:
        folder = out / name
        folder.mkdir(parents=True)
        for file in (goldens / name / "checkpoint").iterdir():
            shutil.copyfile(file, folder / file.name)
        config = json.loads((folder / "config.json").read_text())
        thinker = config.get("thinker_config", config)
        text = thinker.get("text_config", thinker)
        if is_intern := name.startswith("intern"):
            text |= {"head_dim": UNIT, "hidden_size": 2 * UNIT, "moe_intermediate_size": UNIT, "initializer_range": 0.2}
        else:
            widen_heads(text)
        (folder / "config.json").write_text(json.dumps(config))
        if is_intern:
            redraw_decoder(folder)
        for settings in folder.glob("*config.json"):
            for reference in json.loads(settings.read_text()).get("auto_map", {}).values():
                module = (reference if isinstance(reference, str) else reference[0]).partition(".")[0]
                stand_in = "intern_s1" if is_intern else "minicpm_v"
                shutil.copyfile(Path(__file__).with_name(f"vllm_stand_in_{stand_in}.py"), folder / f"{module}.py")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
