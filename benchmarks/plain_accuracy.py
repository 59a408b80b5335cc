"""How many examples an export answers rightly in transformers' own classes, with polyvlm out of reach.

    python benchmarks/plain_accuracy.py EXPORT DATA.jsonl

DATA has `images`, `prompt` and `completion`, as `polyvlm.training.demo.write_dataset` writes them.
"""

import json
import sys
from itertools import islice
from pathlib import Path

from transformers import AutoModelForImageTextToText, AutoProcessor


def main(export: str, data: str) -> None:
    sys.modules["polyvlm"] = None
    model = AutoModelForImageTextToText.from_pretrained(export, trust_remote_code=False)
    processor = AutoProcessor.from_pretrained(export, trust_remote_code=False)
    assert all(type(part).__module__.startswith("transformers.") for part in (model, processor))
    examples, right = map(json.loads, Path(data).read_text().splitlines()), []
    while batch := list(islice(examples, 16)):
        contents = [
            [{"type": "image", "path": str(Path(data).parent / e["images"][0])}, {"type": "text", "text": e["prompt"]}]
            for e in batch
        ]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([[{"role": "user", "content": parts}] for parts in contents], **options)
        output = model.generate(**inputs, max_new_tokens=12, do_sample=False)[:, inputs["input_ids"].shape[1] :]
        replies = processor.batch_decode(output, skip_special_tokens=True)
        right += [reply.strip().removesuffix(".") == e["completion"] for reply, e in zip(replies, batch, strict=True)]
    print(f"{sum(right)} of {len(right)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
