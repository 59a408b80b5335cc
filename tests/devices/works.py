"""Each kind of work on one stand-in device and on three. Run with NAME=FOLDER arguments, it prints the findings."""

import json
import sys
import traceback
from pathlib import Path

import torch
from accelerate import dispatch_model
from peft import get_peft_model

import polyvlm

from ..helpers import Checkpoint, image
from ..tiny import TINY_MODELS
from . import stand_in


def spread(model):
    """The towers on the first device, the last layer and the head on the third, and the rest on the second."""
    names = {module: name for name, module in model.named_modules()}
    decoder, places = model.get_decoder(), {}
    for module in (model, model.base_model, decoder, decoder.layers):
        inner = (
            f"{names[module]}.{name}".lstrip(".") for name in (*module._modules, *module._parameters, *module._buffers)
        )
        places |= dict.fromkeys(inner, "sim:1" if module in (decoder, decoder.layers) else "sim:0")
        places.pop(names[module], None)
    head = "sim:1" if model.config.tie_word_embeddings else "sim:2"
    return dispatch_model(model, places | {names[decoder.layers[-1]]: "sim:2", "lm_head": head})


def works(tiny):
    examples, processor = tiny.training_examples(), tiny.processor

    def generate(model, tokens):
        inputs = tiny.inputs(tiny.conversations()).to(model.device)
        return model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False).tolist()

    def chat(model, tokens):
        chat = polyvlm.Chat(model, processor)
        return [
            chat.send(turn, max_new_tokens=tokens, min_new_tokens=tokens) for turn in ([image(40, 30), "So?"], "Why?")
        ]

    def predict(model, tokens):
        found = polyvlm.predict(model, processor, examples, max_new_tokens=tokens, min_new_tokens=tokens)
        return [reply.text or reply.error for reply in found]

    def train(model, packing):
        torch.manual_seed(0)
        tuned = get_peft_model(model, polyvlm.lora_config(model, ("language", "vision", "connector"), r=2)).train()
        loss = tuned(**polyvlm.ChatCollator(processor, packing=packing)(examples).to(model.device)).loss
        loss.backward()
        tuned.unload().eval()
        return round(loss.item(), 3)

    return {"generate": generate, "chat": chat, "predict": predict, "train": train}


def observe(work, model, argument):
    stand_in.waits.clear()
    result = work(model, argument)
    return result, stand_in.waits.copy()


def findings(tiny, devices, mode):
    model = tiny.load()
    model.set_experts_implementation("batched_mm")  # transformers' default takes kernels that only a GPU has.
    with mode:
        model = model.to("sim:0") if devices == 1 else spread(model)
    for name, work in works(tiny).items():
        first, second = (False, True) if name == "train" else (2, 4)
        stand_in.mixed.clear()
        with mode:
            (_, fewer), (result, more) = observe(work, model, first), observe(work, model, second)
        yield {
            "work": name,
            "same": result == work(tiny.model, second),
            "mixed": list(stand_in.mixed),
            "per_layer": sorted({where for where, in_layer in fewer + more if in_layer}),
            "per_token": [] if name == "train" else sorted(where for where, _ in more - fewer),
        }


def planted(mode):
    """What the stand-in must notice."""
    with mode:
        ones = torch.ones(2, device="sim:0")
        stand_in.mixed.clear(), stand_in.waits.clear()
        _ = ones + ones.to("sim:1"), ones * torch.ones(2), ones.sum().item(), ones[ones > 0], ones.tolist()
    return [stand_in.mixed.total(), stand_in.waits.total()]


if __name__ == "__main__":
    mode = stand_in.install()
    report = {"planted": planted(mode)}
    for name, folder in (argument.split("=") for argument in sys.argv[1:]):
        for devices in (1, 3):
            try:
                report[f"{name} {devices}"] = list(findings(Checkpoint(TINY_MODELS[name], Path(folder)), devices, mode))
            except Exception:
                report[f"{name} {devices}"] = traceback.format_exc()
    print(json.dumps(report))
