"""Two processes whose batches differ in their media, one of them text only, compute what one process does."""

import functools
import os
import subprocess
import sys

import pytest
import torch

from polyvlm import ChatCollator

from ..helpers import ROOT, assert_close
from ..tiny import NAMES
from . import ranks
from .common import train, tuned
from .ranks import CASES, accumulate, gradients, steps

pytestmark = pytest.mark.slow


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


@pytest.mark.parametrize(("strategy", "tuning"), CASES)
@pytest.mark.parametrize("name", NAMES)
def test_gradients_equal_those_of_one_process(results, alone, name, strategy, tuning):
    assert any(gradient.abs().max() > 1e-3 for gradient in alone(name, tuning).values())
    for found in results:
        assert_close(found[name][strategy, tuning], alone(name, tuning), 1e-5)


def test_trainer_reaches_the_weights_of_one_process(results, checkpoints, tmp_path):
    tiny = checkpoints("qwen2.5-omni")
    expected = train(tiny.load(), tiny, tmp_path, examples=4, steps=2, packing=False)
    for found in results:
        assert_close(found["trainer"], expected, 1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_a_sharded_model_evaluates(results, checkpoints, name):
    tiny = checkpoints(name)
    for found, examples in zip(results, steps(tiny)[0], strict=True):
        assert_close(found[name]["evaluation"], tiny.model(**ChatCollator(tiny.processor)(examples)).loss, 1e-5)


def test_trls_head_on_a_sharded_model(results, alone):
    assert_close(results[0]["trl"], alone("qwen2.5-omni", "full"), 1e-5)


def test_ddp_may_look_for_unused_parameters(results, alone):
    assert_close(results[0]["find_unused_parameters"], alone("llava-onevision", "lora"), 1e-5)


def test_ddp_with_reentrant_checkpointing(results, onevision):
    model, examples = tuned(onevision, "full"), onevision.training_examples()
    model(**ChatCollator(onevision.processor)([examples[0], examples[3]]), num_items_in_batch=10).loss.backward()
    assert_close(results[0]["reentrant"], gradients(model), 1e-5)


@torch.no_grad()
def test_mixed_precision_leaves_the_rotary_angles_alone(results, checkpoints):
    tiny = checkpoints("qwen2.5-omni")
    batch = ChatCollator(tiny.processor)(steps(tiny)[0][1])
    model = tiny.load()
    for weight in model.parameters():  # As FSDP does. A model loaded in bfloat16 may choose other kernels.
        weight.data = weight.data.bfloat16()
    assert_close(results[1]["bfloat16"], model(**batch).logits, 0)
