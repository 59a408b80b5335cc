import functools
import os
from pathlib import Path

import pytest
import torch
import transformers

from polyvlm.modeling.compiled.build import Unavailable, kernel

from .helpers import ROOT, Checkpoint
from .tiny import NAMES, TINY_MODELS

transformers.logging.disable_progress_bar()
os.environ["POLYVLM_FEATURE_CACHE_GIB"] = "0"  # No test depends on an earlier one, or fills the user's cache.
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
def needs_compiler():
    try:
        kernel()
    except Unavailable as reason:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(reason))


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """A function from a tiny model's name to its checkpoint, which is built once."""

    @functools.cache
    def checkpoint(name):
        return Checkpoint.build(TINY_MODELS[name], tmp_path_factory.mktemp(name))

    return checkpoint


@pytest.fixture(params=[pytest.param(name, marks=() if name in NAMES else pytest.mark.slow) for name in TINY_MODELS])
def tiny(request, checkpoints):
    """Each family's tiny checkpoint in turn. Versions that add no module of their own are slow."""
    return checkpoints(request.param)


@pytest.fixture
def onevision(checkpoints):
    return checkpoints("llava-onevision")


@pytest.fixture
def minicpm(checkpoints):
    return checkpoints("minicpm-v-4.5")
