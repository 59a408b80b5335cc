"""Two processes whose batches differ in their media, one of them text only, compute what one process does."""

import functools
import os
import subprocess
import sys

import pytest
import torch
from peft import get_peft_model

from polyvlm import ChatCollator, lora_config

from ..helpers import ROOT, assert_close
from . import ranks
from .ranks import NAMES, TUNINGS, accumulate, gradients, steps, train, tuned


@pytest.fixture(scope="module")
def results(checkpoints, tmp_path_factory):
    """What each rank found. They meet through files, and then talk on the loopback interface only."""
    out = tmp_path_factory.mktemp("ranks")
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={out / 'meeting'}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", *meeting]
    settings = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "OMP_NUM_THREADS": "1",
    }
    command = [*torchrun, "-m", ranks.__name__, out, *(checkpoints(name).folder for name in NAMES)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [torch.load(out / f"{rank}.pt") for rank in (0, 1)]


@pytest.fixture(scope="module")
def alone(checkpoints):
    @functools.cache
    def expected(name, tuning):
        model = tuned(checkpoints(name), tuning)
        accumulate(model, checkpoints(name), [0, 1])
        return gradients(model)

    return expected


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("name", NAMES)
def test_gradients_equal_those_of_one_process(results, alone, name, strategy, tuning):
    assert any(gradient.abs().max() > 1e-3 for gradient in alone(name, tuning).values())
    for found in results:
        assert_close(found[name][strategy, tuning], alone(name, tuning), 1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_trainer_reaches_the_weights_of_one_process(results, checkpoints, name, tmp_path):
    expected = train(checkpoints(name), tmp_path, batch_size=2)
    for found in results:
        assert_close(found[name]["trainer"], expected, 1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_a_sharded_model_evaluates(results, checkpoints, name):
    tiny = checkpoints(name)
    for found, rows in zip(results, steps(tiny)[0], strict=True):
        assert_close(found[name]["evaluation"], tiny.model(**ChatCollator(tiny.processor)(rows)).loss, 1e-5)


def test_ddp_may_look_for_unused_parameters(results, alone):
    assert_close(results[0]["find_unused_parameters"], alone("llava-onevision", "lora"), 1e-5)


def test_ddp_with_reentrant_checkpointing(results, onevision):
    model, rows = tuned(onevision, "full"), onevision.training_rows()
    model(**ChatCollator(onevision.processor)([rows[0], rows[3]]), num_items_in_batch=10).loss.backward()
    assert_close(results[0]["reentrant"], gradients(model), 1e-5)


def test_mixed_precision_leaves_the_rotary_angles_alone(results, checkpoints):
    tiny = checkpoints("qwen2.5-omni")
    batch = ChatCollator(tiny.processor)(steps(tiny)[0][1])
    assert_close(results[1]["bfloat16"], tiny.load(dtype=torch.bfloat16)(**batch).logits, 0)


def test_text_alone_has_a_gradient_when_only_media_parts_are_trained(tiny):
    batch = ChatCollator(tiny.processor)(steps(tiny)[0][0])
    for part in ("vision", "connector"):
        model = tiny.load()
        model = get_peft_model(model, lora_config(model, part, r=2, init_lora_weights=False)).train()
        model(**batch).loss.backward()
        assert not any(parameter.grad.any() for parameter in model.parameters() if parameter.requires_grad)
