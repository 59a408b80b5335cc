"""What each precision costs a tuned SmolVLM, on a task's validation split.

python -m benchmarks.quantization TASK MODEL

MODEL is an export in float32 of a model that was tuned on TASK.
"""

import argparse
import logging
import operator

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from polyvlm.loading.load import load_processor
from polyvlm.modeling.compiled.choice import compile_decoding

from .digits import Question, ask
from .tasks import TASKS

WHOLE = ("float32", "float32, compiled", "bfloat16", "bfloat16, compiled")
BITS = {
    8: {"load_in_8bit": True},
    4: {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
}
SKIPPED = {"": None, ", compiled": None, " and the connector": ["vision"], " and all": []}


def precisions() -> dict[str, dict]:
    """For each line of the table, the keywords of `from_pretrained`."""
    lines: dict[str, dict] = {name: {"dtype": name.partition(",")[0]} for name in WHOLE}
    for bits, options in BITS.items():
        for name, skipped in SKIPPED.items():
            config = BitsAndBytesConfig(**options, bnb_4bit_compute_dtype=torch.bfloat16, llm_int8_skip_modules=skipped)
            lines[f"{bits} bits: decoder{name}"] = {"dtype": torch.bfloat16, "quantization_config": config}
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("model")
    parser.add_argument("--validation", type=int, default=120, help="how many to score")
    options = parser.parse_args()
    logging.getLogger("bitsandbytes").setLevel("ERROR")
    questions, processor = TASKS[options.task]().validation[: options.validation], load_processor(options.model)
    reference: list[str] = []
    for name, settings in precisions().items():
        model = AutoModelForCausalLM.from_pretrained(options.model, device_map="auto", **settings)
        if name.endswith("compiled"):
            compile_decoding(model)
        replies = list(ask(model, processor, questions))
        reference = reference or replies
        right = sum(map(Question.is_answered_by, questions, replies)) / len(questions)
        same = sum(map(operator.eq, replies, reference)) / len(questions)
        size = sum({tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}.values())
        print(f"| {name} | {right:.1%} | {same:.1%} | {size / 1e6:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
