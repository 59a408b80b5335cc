"""Models and runs that the tests of accumulation, TRL and several processes share."""

import torch
from peft import get_peft_model
from transformers import Trainer, TrainingArguments

from polyvlm import ChatCollator, lora_config
from polyvlm.utils.defaults import PARTS


def tuned(tiny, tuning):
    """A model to train: "full", "lora" on every part, or one part's, as in "vision-lora"."""
    torch.manual_seed(0)
    model = tiny.load()
    if tuning != "full":
        every = [part for part in PARTS if model.base_model.lora_targets(part)]
        parts = every if tuning == "lora" else tuning.removesuffix("-lora")
        model = get_peft_model(model, lora_config(model, parts, r=2, init_lora_weights=False))
    return model.train()


def train(model, tiny, folder, examples, parts=1, steps=1, packing=True, **settings):
    """The weights after `steps` of `Trainer`, on `parts` batches of `examples` each. The fourth example is text."""
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=examples,
        gradient_accumulation_steps=parts,
        max_steps=steps,
        optim="sgd",
        learning_rate=0.1,
        train_sampling_strategy="sequential",
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        **settings,
    )
    data = tiny.training_examples()
    Trainer(model, arguments, ChatCollator(tiny.processor, packing=packing), [*data[:4], *data[-4:]]).train()
    return model.state_dict()
