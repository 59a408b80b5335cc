"""Greedy ids from vLLM. `vllm_check.py` runs this with the Python of vLLM's own environment."""

import json
import sys
from pathlib import Path

from PIL import Image
from vllm import LLM, SamplingParams


def main(job_file: Path) -> None:
    job = json.loads(job_file.read_text())
    images = max(len(case["images"]) for case in job["cases"])
    model = LLM(
        job["model"],
        dtype="float32",
        trust_remote_code=True,
        enforce_eager=True,
        max_model_len=4096,
        max_num_seqs=2,
        limit_mm_per_prompt={"image": images, "video": 0, "audio": 0},
    )
    greedy = SamplingParams(temperature=0, max_tokens=job["tokens"], ignore_eos=True, detokenize=False)
    answers = []
    for case in job["cases"]:
        media = {"image": [Image.open(path) for path in case["images"]]} if case["images"] else {}
        [output] = model.generate({"prompt": case["prompt"], "multi_modal_data": media}, greedy, use_tqdm=False)
        answers.append({"prompt": list(output.prompt_token_ids), "reply": list(output.outputs[0].token_ids)})
    job_file.with_name("answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
