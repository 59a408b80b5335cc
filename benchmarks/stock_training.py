"""Three epochs of LoRA on one of transformers' own classes, as `polyvlm train` runs it and as TRL's `SFTTrainer` does.

    python -m benchmarks.stock_training

Both sides train SmolVLM2-256M in transformers' class on the same examples, in the same order and with the same
settings, so their losses must agree. polyvlm's time includes its checks of the model.
"""

import argparse
import tempfile
from collections.abc import Callable
from typing import Any

import datasets
import torch
import transformers
import trl
from peft import get_peft_model
from PIL import Image
from sklearn.datasets import load_sample_images

import polyvlm
from polyvlm.processors.stock.processor import StockProcessor
from polyvlm.training.settings import Settings
from polyvlm.training.supervised import Supervised

from .dpo_step import REPLIES
from .harness import HEADER, Side, Work, compare

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
QUESTION = "Describe the picture."
TILE = 512
ARGUMENTS: dict[str, Any] = {
    "num_train_epochs": 3,
    "per_device_train_batch_size": 2,
    "learning_rate": 2e-4,
    "train_sampling_strategy": "sequential",
    "activation_checkpointing": False,
    "bf16": False,
    "use_cpu": True,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
Build = Callable[[torch.nn.Module], transformers.Trainer]


def photos(count: int) -> list[tuple[Image.Image, str]]:
    """A different crop of one of scikit-learn's two photos for each example, with its description."""
    whole = [Image.fromarray(photo) for photo in load_sample_images().images]
    return [(whole[index % 2].crop((index, 0, 400 + index, 400)), REPLIES[index % 2]) for index in range(count)]


def ours(processor: transformers.ProcessorMixin, count: int, folder: str) -> Build:
    """polyvlm has a family for this model, so the command's trainer is given the general path by hand."""
    rows = [{"image": image, "prompt": QUESTION, "completion": reply} for image, reply in photos(count)]

    def build(model: Any) -> transformers.Trainer:
        method = Supervised(Settings(MODEL), StockProcessor.from_stock(processor, MODEL))
        examples: Any = polyvlm.read_dataset(rows)
        trainer = method.trainer(
            model, ARGUMENTS | {"output_dir": folder, "remove_unused_columns": False}, examples, None
        )
        trainer.feature_cache.budget = 2**30
        return trainer

    return build


def theirs(processor: transformers.ProcessorMixin, count: int, folder: str) -> Build:
    prompt = [{"role": "user", "content": QUESTION}]
    rows = [
        {"images": [image], "prompt": prompt, "completion": [{"role": "assistant", "content": reply}]}
        for image, reply in photos(count)
    ]
    config, data = trl.SFTConfig(folder, max_length=None, **ARGUMENTS), datasets.Dataset.from_list(rows)
    return lambda model: trl.SFTTrainer(model, config, train_dataset=data, processing_class=processor)


def epochs(build: Build) -> Side:
    """From building the trainer to its last step. Loading the weights is not timed."""

    def prepare() -> Callable[[], torch.Tensor]:
        model = transformers.SmolVLMForConditionalGeneration.from_pretrained(MODEL, dtype="float32")
        transformers.set_seed(0)
        adapted = get_peft_model(model, polyvlm.lora_config(model))

        def train() -> torch.Tensor:
            trainer = build(adapted)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
            return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])

        return train

    return prepare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=16)
    parser.add_argument("--edge", type=int, default=TILE, help="An image's longest edge. Above 512 it is split.")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tiling = {"size": {"longest_edge": options.edge}, "do_image_splitting": options.edge > TILE}
    processor = transformers.SmolVLMProcessor.from_pretrained(MODEL, **tiling)
    # TRL would also learn the line break after a reply, and the losses must agree.
    processor.chat_template = processor.chat_template.replace("<end_of_utterance>\n", "<end_of_utterance>")
    with tempfile.TemporaryDirectory() as folder:
        sides = (epochs(side(processor, options.examples, folder)) for side in (ours, theirs))
        work = Work(f"3 epochs on {options.examples} images of {options.edge} pixels", *sides, "TRL", target=2)
        print(HEADER, compare(work, options.rounds, 0, 1e-3).row(), sep="\n")


if __name__ == "__main__":
    main()
