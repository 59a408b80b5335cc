"""From a table of receipts to a scored model: polyvlm's commands beside TRL's `SFTTrainer` and a loop over `generate`.

    python -m benchmarks.table_to_score TRAIN.csv VALIDATION.csv

Each table has a column `file`, and its other columns are the fields. Both sides tune SmolVLM-256M with the same
settings, from loading the model to the score. polyvlm's cache on disk is off.
"""

import argparse
import csv
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import datasets
import torch
import transformers
import trl
from peft import LoraConfig
from PIL import Image

import polyvlm
from polyvlm.cli.main import main as run_command
from polyvlm.inference.feature_files import SIZE_VARIABLE
from polyvlm.training.lora import RANK
from polyvlm.training.settings import LEARNING_RATE
from polyvlm.utils.defaults import DEFAULT_MODEL

BATCH_SIZE, ACCUMULATE, NEW_TOKENS = 2, 2, 160
Row = dict[str, str]
# It trains, and returns the function that answers the validation rows.
Side = Callable[[list[Row], list[Row], argparse.Namespace, Path], Callable[[], list[str]]]


def read_rows(table: Path, count: int) -> list[Row]:
    with table.open(newline="", encoding="utf-8") as file:
        return [row | {"file": str(table.parent.resolve() / row["file"])} for row in csv.DictReader(file)][:count]


def fields_of(row: Row) -> Row:
    return {name: value for name, value in row.items() if name != "file"}


def question_about(row: Row) -> str:
    return f"Extract these fields as JSON: {', '.join(fields_of(row))}."


def ours(
    training: list[Row], validation: list[Row], options: argparse.Namespace, folder: Path
) -> Callable[[], list[str]]:
    def command(name: str, model: object, rows: list[Row], **flags: object) -> None:
        with (table := folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
        arguments = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
        if run_command([name, str(model), str(table), f"--dtype={options.dtype}", *arguments]):
            raise SystemExit(f"polyvlm {name} has failed.")

    def answer() -> list[str]:
        command("predict", folder / "run", validation, out=(out := folder / "out.jsonl"), max_new_tokens=NEW_TOKENS)
        return [json.loads(line)["prediction"] for line in out.read_text().splitlines()]

    task = {"fields": ",".join(fields_of(training[0])), "prompt": question_about(training[0])}
    task["processor_kwargs"] = json.dumps({"size": {"longest_edge": options.edge}})
    steps = {"epochs": options.epochs, "batch_size": BATCH_SIZE, "accumulate": ACCUMULATE, "warmup": 0}
    command("train", DEFAULT_MODEL, training, out=folder / "run", eval_split=0, **task, **steps)
    return answer


def theirs(
    training: list[Row], validation: list[Row], options: argparse.Namespace, folder: Path
) -> Callable[[], list[str]]:
    processor = transformers.AutoProcessor.from_pretrained(DEFAULT_MODEL, size={"longest_edge": options.edge})
    model = transformers.AutoModelForImageTextToText.from_pretrained(DEFAULT_MODEL, dtype=options.dtype)
    question = question_about(training[0])
    examples = [
        {
            "images": [Image.open(row["file"]).convert("RGB")],
            "prompt": [{"role": "user", "content": question}],
            "completion": [{"role": "assistant", "content": json.dumps(fields_of(row), ensure_ascii=False)}],
        }
        for row in training
    ]
    config = trl.SFTConfig(
        str(folder),
        num_train_epochs=options.epochs,
        per_device_train_batch_size=BATCH_SIZE,
        gradient_accumulation_steps=ACCUMULATE,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="cosine",
        bf16=options.dtype == "bfloat16",
        activation_checkpointing=False,
        max_length=None,
        seed=0,
        data_seed=0,
        use_cpu=not torch.accelerator.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=r".*text_model\..*_proj", task_type="CAUSAL_LM")
    data = datasets.Dataset.from_list(examples)
    trainer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=processor, peft_config=lora)
    trainer.train()

    def answer() -> list[str]:
        tuned, replies = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False), []
        tuned = tuned.merge_and_unload().eval()
        for row in validation:
            content = [{"type": "image", "path": row["file"]}, {"type": "text", "text": question}]
            inputs = processor.apply_chat_template(
                [{"role": "user", "content": content}],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            ).to(tuned.device, tuned.dtype)
            ids = tuned.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, use_cache=True)
            replies.append(processor.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
        return replies

    return answer


SIDES: dict[str, Side] = {"polyvlm": ours, "TRL": theirs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training", type=Path)
    parser.add_argument("validation", type=Path)
    parser.add_argument("--rows", type=int, nargs=2, default=[160, 80], help="how many to take of each table")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--edge", type=int, default=1536, help="the longest edge of an image before it is split")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--sides", nargs="*", choices=SIDES, default=list(SIDES))
    options = parser.parse_args()
    os.environ[SIZE_VARIABLE] = "0"
    transformers.logging.disable_progress_bar()
    training, validation = map(read_rows, (options.training, options.validation), options.rows)
    references = [json.dumps(fields_of(row)) for row in validation]
    print("| Side | Training | Scoring | Total | Accuracy of the fields |\n" + "|---" * 5 + "|")
    for name in options.sides:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            start = time.perf_counter()
            answer = SIDES[name](training, validation, options, Path(folder))
            trained = time.perf_counter()
            accuracy = polyvlm.evaluate(replies := answer(), references, ["json_fields"])["json_fields"]
            end = time.perf_counter()
            print(*replies, sep="\n")
        print(
            f"| {name} | {trained - start:.0f} s | {end - trained:.0f} s | {end - start:.0f} s | {accuracy:.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
