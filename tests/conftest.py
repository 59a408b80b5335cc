import functools
import os
from pathlib import Path

import pytest
import torch
import transformers

import polyvlm  # noqa: F401 (registers the families)

from .helpers import ROOT, Checkpoint
from .tiny import TINY_MODELS

transformers.logging.disable_progress_bar()
if os.environ.get("PYTEST_XDIST_WORKER"):
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def shared():
    """The folder with goldens, real configs and media files."""
    folder = Path(os.environ.get("POLYVLM_SHARED", ROOT.parent / "shared")).resolve()
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no reference data at {folder}; set POLYVLM_SHARED")
    return folder


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """A function from a tiny model's name to its checkpoint, which is built once."""

    @functools.cache
    def checkpoint(name):
        return Checkpoint.build(TINY_MODELS[name], tmp_path_factory.mktemp(name))

    return checkpoint


@pytest.fixture(params=TINY_MODELS)
def tiny(request, checkpoints):
    """Each family's tiny checkpoint in turn."""
    return checkpoints(request.param)


@pytest.fixture
def onevision(checkpoints):
    return checkpoints("llava-onevision")


@pytest.fixture
def minicpm(checkpoints):
    return checkpoints("minicpm-v-4.5")
