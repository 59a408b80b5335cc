"""`Chat` keeps its cache only while that holds, and a stream behaves as `send` does."""

import os
import signal
import time
from unittest.mock import Mock

import pytest
import torch
from peft import get_peft_model
from PIL.Image import Image

from polyvlm import Chat, lora_config

from ..helpers import GREEDY, assert_close, count_calls, image
from .test_chat import first_scores, send_and_compare


@pytest.fixture
def adapted(minicpm):
    torch.manual_seed(0)
    model = minicpm.load()
    config = lora_config(model, ("language", "connector"), init_lora_weights=False)
    model = get_peft_model(model, config)
    model.add_adapter("other", config)
    return model.eval()


@torch.no_grad()
def train_a_step(model):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    torch.optim.SGD(weights, 0.05).step()


CHANGES = {
    "another adapter": lambda model: model.set_adapter("other"),
    "adapters off": lambda model: model.base_model.disable_adapter_layers(),
    "unloaded": lambda model: model.unload(),
    "a step": train_a_step,
    "through data": lambda model: model.get_input_embeddings().weight.data.mul_(2),
    "loaded": lambda model: model.load_state_dict({name: 1.1 * one for name, one in model.state_dict().items()}),
    "scaled": lambda model: [one.set_scale("default", 3) for one in model.modules() if hasattr(one, "set_scale")],
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_turn_follows_a_change_of_the_model(minicpm, adapted, change):
    chat = Chat(adapted, minicpm.processor)
    chat.send([image(50, 40), "What?"], **GREEDY)
    change(adapted)
    send_and_compare(minicpm, chat, "Why?", adapted)


def test_a_turn_follows_the_adapter_that_it_names(minicpm, adapted):
    chat = Chat(adapted, minicpm.processor)
    send_and_compare(minicpm, chat, [image(50, 40), "What?"], adapted)
    for settings in ({"adapter_names": ["other"]}, {"adapter_names": ["__base__"]}, {}):
        send_and_compare(minicpm, chat, "Why?", adapted, **settings)


def test_a_follow_up_prepares_no_earlier_image_again(tiny, monkeypatch):
    chat = Chat(tiny.model, tiny.processor)
    chat.send([image(90, 60, 1), image(40, 70, 2), "What are these?"], **GREEDY)
    work = Mock()
    for owner, name in ((type(tiny.processor), "prepare"), (type(tiny.processor), "load_media"), (Image, "resize")):
        monkeypatch.setattr(owner, name, work)
    chat.send("Why?", **GREEDY)
    assert work.call_count == 0


@pytest.mark.parametrize("mode", [lambda: torch.autocast("cpu", torch.bfloat16), torch.inference_mode])
def test_a_stream_runs_in_the_callers_mode(onevision, mode):
    (watch, sent), (watch_stream, streamed) = first_scores(), first_scores()
    with mode():
        Chat(onevision.model, onevision.processor).send("Hello", **GREEDY, **watch)
        list(Chat(onevision.model, onevision.processor).stream("Hello", **GREEDY, **watch_stream))
    assert_close(streamed, sent, 0)
    assert streamed[0].is_inference() == sent[0].is_inference()


def test_a_reset_during_a_stream_starts_a_new_conversation(onevision):
    chat = Chat(onevision.model, onevision.processor)
    pieces = chat.stream([image(50, 40), "Hello"], max_new_tokens=30, min_new_tokens=30)
    next(pieces)
    chat.reset()
    list(pieces)
    assert chat.messages == []
    send_and_compare(onevision, chat, [image(50, 40, 1), "Hello"])


@pytest.mark.skipif(os.name != "posix", reason="it sends a signal")
def test_ctrl_c_stops_a_stream_within_the_prompt(onevision):
    def interrupt(*_):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(1)

    model = onevision.load()
    first, *_, last = model.get_decoder().layers
    first.register_forward_pre_hook(interrupt)
    reached, handler = count_calls(last), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(Chat(model, onevision.processor).stream("Hello", **GREEDY))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert reached == []
