"""What DPO and GRPO add to a briefly tuned SmolVLM on handwritten digits: `python -m benchmarks.alignment FOLDER`.

It runs the commands that it prints in FOLDER, and scores each result on test digits that no run has seen.
"""

import argparse
import csv
import json
import os
import random
import shlex
from pathlib import Path

import torch

import polyvlm
from polyvlm.cli.main import main as command
from polyvlm.utils.defaults import DEFAULT_MODEL
from tests.helpers import encode, user

from .digits import PROCESSOR_KWARGS, QUESTION, Question, load_digits

TUNED, ALIGNED, TEST, SAMPLES = 160, 128, 144, 2
SEEDS, BATCH = (0, 1, 2), 16
START = "--parts language,connector,vision --max-steps 20 --batch-size 8 --accumulate 1"
METHODS = {
    "dpo": "pairs.csv --method dpo --batch-size 8 --accumulate 1 --max-steps 24 --lr 3e-4",
    "grpo": "answers.csv --method grpo --reward exact --max-new-tokens 3 --batch-size 8 --accumulate 1 --max-steps 24",
}


def run(line: str) -> None:
    print("polyvlm", line, flush=True)
    if command(shlex.split(line)):
        raise SystemExit("The command has failed.")


def wrong_answers(questions: list[Question]) -> list[str]:
    draw = random.Random(0)
    return [draw.choice([digit for digit in "0123456789" if digit != one.answer]) for one in questions]


def write_tables() -> None:
    digits = load_digits("train")[: TUNED + ALIGNED]
    rows = []
    for index, (one, wrong) in enumerate(zip(digits, wrong_answers(digits), strict=True)):
        one.image.save(f"{index}.png")
        rows.append([f"{index}.png", one.text, one.answer, wrong])
    for name, replies, chosen in (
        ("start.csv", ["answer"], rows[:TUNED]),
        ("answers.csv", ["answer"], rows[TUNED:]),
        ("pairs.csv", ["chosen", "rejected"], rows[TUNED:]),
    ):
        with open(name, "w", newline="") as file:
            csv.writer(file).writerows([["image", "question", *replies], *(row[: 2 + len(replies)] for row in chosen)])


class HeldOut:
    """The test digits. All models have the tower of `start`, so it sees them once."""

    def __init__(self) -> None:
        model, self.processor = polyvlm.load("start", dtype="float32")
        self.digits, self.batches = load_digits("test")[-TEST:], []
        for start in range(0, TEST, BATCH):
            chats = [[user({"type": "image", "image": one.image}, QUESTION)] for one in self.digits[start:][:BATCH]]
            inputs = dict(encode(self.processor, chats))
            with torch.no_grad():
                encoded = model.base_model.encode_media(model.base_model.take_media(inputs))
            self.batches.append(inputs | {"mm_encoder_outputs": encoded})

    @torch.no_grad()
    def scores(self, name: str) -> str:
        """How often the right digit is likelier than the wrong one, and the `exact` of replies as GRPO samples them."""
        model, tokenizer = polyvlm.load(name, dtype="float32")[0], self.processor.tokenizer
        options = {"do_sample": True, "top_k": 0, "num_return_sequences": SAMPLES, "max_new_tokens": 3}
        space, _ = tokenizer.encode(" 0", add_special_tokens=False)  # A reply begins with this token.
        torch.manual_seed(0)
        logits, replies = [], []
        for inputs in self.batches:
            ids = inputs["input_ids"]
            opened = torch.nn.functional.pad(ids, (0, 1), value=space)
            logits.append(model(opened, mm_encoder_outputs=inputs["mm_encoder_outputs"], logits_to_keep=1).logits[:, 0])
            sampled = model.generate(**inputs, **options)[:, ids.shape[1] :]
            replies += tokenizer.batch_decode(sampled, skip_special_tokens=True)
        right = [one.answer for one in self.digits]
        chosen, rejected = (
            torch.cat(logits).gather(1, torch.tensor(tokenizer.convert_tokens_to_ids(side))[:, None])
            for side in (right, wrong_answers(self.digits))
        )
        reward = polyvlm.evaluate(replies, [digit for digit in right for _ in range(SAMPLES)], "exact")["exact"]
        return f"| {name} | {(chosen > rejected).float().mean():.3f} | {reward:.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    write_tables()
    if not Path("start").exists():
        tile = shlex.quote(json.dumps(PROCESSOR_KWARGS))
        run(f"train {DEFAULT_MODEL} start.csv --out sft {START} --processor-kwargs {tile}")
        run("export sft start --code base --dtype float32 --no-check")
    held_out = HeldOut()
    print("| Model | Preference accuracy | Reward |", held_out.scores("start"), sep="\n", flush=True)
    for seed in SEEDS:
        for method, arguments in METHODS.items():
            run(f"train start {arguments} --seed {seed} --out {method}-{seed}")
            print(held_out.scores(f"{method}-{seed}"), flush=True)


if __name__ == "__main__":
    main()
