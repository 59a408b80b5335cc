import pytest

from polyvlm.processors.stock.processor import StockProcessor


@pytest.fixture
def ours(stock):
    return StockProcessor.from_pretrained(stock.folder)


@pytest.fixture
def pair(stock_checkpoints):
    """A function from a name to its checkpoint and polyvlm's processor for that."""
    return lambda name: (stock_checkpoints(name), StockProcessor.from_pretrained(stock_checkpoints(name).folder))
