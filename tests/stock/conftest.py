import functools

import pytest

from .tiny import BUILDERS, QUICK, StockCheckpoint


@pytest.fixture(scope="session")
def stock_checkpoints(tmp_path_factory):
    """A function from a name in `BUILDERS` to its checkpoint, which is built once."""

    @functools.cache
    def checkpoint(name):
        return StockCheckpoint.build(name, tmp_path_factory.mktemp(name))

    return checkpoint


@pytest.fixture(params=[pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in BUILDERS])
def stock(request, stock_checkpoints):
    """Each of transformers' tiny models in turn."""
    return stock_checkpoints(request.param)
