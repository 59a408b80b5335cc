"""A DPO step on SmolVLM with LoRA, beside TRL's trainer on transformers' class: `python -m benchmarks.dpo_step`."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import datasets
import torch
import transformers
import trl
from peft import LoraConfig
from PIL import Image
from sklearn.datasets import load_sample_images

import polyvlm
from polyvlm.utils.defaults import DEFAULT_MODEL

from .harness import HEADER, Side, Work, compare
from .speed import PROJECTIONS

REPLIES = (
    "A tower with red roofs stands on a wooded hill above a lake, under a pale sky.",
    "An orange flower with many petals fills the picture, in front of dark green leaves.",
)
CASES = {"one tile": (512, 2), "split into tiles": (1024, 1)}  # The longest edge, and the pairs of a batch.


def pairs(count: int) -> datasets.Dataset:
    """scikit-learn's two photos, each with the other's description as the rejected reply."""
    rows = [
        {
            "images": [Image.fromarray(photo)],
            "prompt": [{"role": "user", "content": "Describe the picture."}],
            "chosen": [{"role": "assistant", "content": REPLIES[index]}],
            "rejected": [{"role": "assistant", "content": REPLIES[1 - index]}],
        }
        for index, photo in enumerate(load_sample_images().images)
    ]
    return datasets.Dataset.from_list(rows[:count])


def step(trainer_class: Any, load: Callable[[], Any], processor: Any, count: int, folder: str) -> Side:
    """From the rows to the optimizer's step. Each round has a new trainer, so nothing is cached."""

    def prepare() -> Callable[[], torch.Tensor]:
        settings = {"max_steps": 1, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        settings |= {"bf16": False, "activation_checkpointing": False, "max_length": None, "report_to": "none"}
        config = trl.DPOConfig(folder, per_device_train_batch_size=count, **settings)
        adapter = LoraConfig(r=16, target_modules=rf".*text_model.*({'|'.join(PROJECTIONS)})")
        data = {"train_dataset": pairs(count), "processing_class": processor}
        trainer = trainer_class(load(), args=config, peft_config=adapter, **data)
        trainer.remove_callback(transformers.PrinterCallback)

        def train() -> torch.Tensor:
            trainer.train()
            return torch.tensor([trainer.state.log_history[0][f"logps/{side}"] for side in ("chosen", "rejected")])

        return train

    return prepare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    classes = {
        polyvlm.DPOTrainer: transformers.AutoModelForCausalLM,
        trl.DPOTrainer: transformers.Idefics3ForConditionalGeneration,
    }
    print(HEADER)
    for name, (edge, count) in CASES.items():
        options = {"size": {"longest_edge": edge}, "do_image_splitting": edge > 512}
        processor = transformers.Idefics3Processor.from_pretrained(DEFAULT_MODEL, **options)
        # TRL would also score the line break after a reply, and the log-probabilities must agree.
        processor.chat_template = processor.chat_template.replace("<end_of_utterance>\n", "<end_of_utterance>")
        with tempfile.TemporaryDirectory() as folder:
            sides = (
                step(trainer, partial(model.from_pretrained, DEFAULT_MODEL, dtype="float32"), processor, count, folder)
                for trainer, model in classes.items()
            )
            print(compare(Work(f"DPO step, {name}", *sides, "TRL", target=2), rounds, 0, 1e-3).row(), flush=True)


if __name__ == "__main__":
    main()
