"""`polyvlm demo`: join two pretrained models, teach them to read digits, and export the result."""

import shlex
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard, ModelCardData
from rich.console import Console
from rich.progress import track

from .._parts import from_parts
from ..configs.errors import InputError
from ..hub_upload.export import export
from ..training.collator import ChatCollator
from ..training.lora import lora_config
from .digits import QUESTION, Digit, load_digits, save_sheet

VISION = "google/siglip-base-patch16-224"
LANGUAGE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING_DIGITS = 1500
HELD_OUT_DIGITS = 297
DEFAULT_STEPS = 180
BATCH_SIZE = 8

# A step's time grows with a row's length, and the language model's own format would more than double that.
_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.content + ('<|im_end|>' if message.role == 'assistant' else '\\n') }}"
    "{% endfor %}"
)


def run_demo(out: Path, steps: int, test_digits: int, overwrite: bool) -> None:
    from transformers import set_seed

    if out.exists() and (not out.is_dir() or (any(out.iterdir()) and not overwrite)):
        raise InputError(f"{out} exists and is not an empty folder. Choose another `--out`, or pass `--overwrite`.")
    digits = load_digits()
    training, test = digits[:TRAINING_DIGITS], digits[TRAINING_DIGITS:][:test_digits]
    out.mkdir(parents=True, exist_ok=True)

    print(f"Joining {VISION} and {LANGUAGE}", flush=True)
    set_seed(0)
    # The digits have 8 by 8 pixels, so a small view loses nothing. Strokes show best halfway through the tower.
    model, processor = from_parts(
        VISION, LANGUAGE, query_num=8, scale_resolution=112, max_slice_nums=1, vision_layers=6, chat_template=_TEMPLATE
    )
    started = time.monotonic()
    _measure(model, processor, test, "before")
    with tempfile.TemporaryDirectory(prefix=".", dir=out) as scratch:
        trainer = _train(model, processor, training, steps, Path(scratch, "run"))
        answers, accuracy = _measure(trainer.model, processor, test, "after")
        _export(trainer, accuracy, out)

    save_sheet(test, answers, out / "samples.png")
    test[0].picture.save(out / "digit.png")
    print(
        f"Done in {time.monotonic() - started:.0f} s. The model is in {out}; {out / 'samples.png'} shows its answers."
    )
    print("Ask it:", shlex.join(["polyvlm", "chat", str(out), str(out / "digit.png"), "--prompt", QUESTION]))


def _measure(model: Any, processor: Any, digits: Sequence[Digit], moment: str) -> tuple[list[str], float]:
    """The answers, and the share of digits whose whole answer is the right numeral, which is also printed."""
    answers: list[str] = []
    for start in track(range(0, len(digits), 32), "Asking", console=Console(stderr=True), transient=True):
        inputs = processor.apply_chat_template(
            [digit.question() for digit in digits[start : start + 32]],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(model.device)
        output = model.generate(**inputs, max_new_tokens=3, do_sample=False)
        answers += processor.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    answers = [answer.strip() for answer in answers]
    right = sum(answer == digit.label for answer, digit in zip(answers, digits, strict=True))
    print(f"Accuracy {moment} training: {right / len(digits):.1%} ({right} of {len(digits)} unseen digits)", flush=True)
    return answers, right / len(digits)


def _train(model: Any, processor: Any, digits: Sequence[Digit], steps: int, folder: Path) -> Any:
    """LoRA on the language model, with the new resampler trained in full and the tower frozen.

    Returns the `Trainer`, with the merged model.
    """
    from peft import get_peft_model
    from transformers import Trainer, TrainingArguments

    from .demo_rounding import RoundEveryOtherStep

    model = get_peft_model(model, lora_config(model, modules_to_save=["resampler"]))
    arguments = TrainingArguments(
        str(folder),
        max_steps=steps,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=3e-4,
        adam_beta2=0.95,
        warmup_steps=steps // 20,
        logging_steps=max(1, steps // 10),
        disable_tqdm=False,
        save_strategy="no",
        report_to="none",
        use_cache=True,  # `Trainer` writes this into the config that is saved.
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    rows = [digit.example() for digit in digits]
    trainer = Trainer(model, arguments, ChatCollator(processor), rows, processing_class=processor)
    trainer.add_callback(RoundEveryOtherStep(model))
    trainer.train()
    trainer.model = model.merge_and_unload().eval()
    return trainer


def _export(trainer: Any, accuracy: float, out: Path) -> None:
    """An export replaces a whole folder and `out` may have other files, so it is made aside and then moved in."""
    print("Exporting the model with its code and its card", flush=True)
    run = Path(trainer.args.output_dir)
    trainer.state.log_history.append({"eval_accuracy": accuracy})
    trainer.save_model()
    trainer.save_state()
    ModelCard(f"---\n{ModelCardData(base_model=[VISION, LANGUAGE]).to_yaml()}\n---\n").save(run / "README.md")
    for file in export(run, run.with_name("export") / out.resolve().name, progress=print).iterdir():
        file.replace(out / file.name)
