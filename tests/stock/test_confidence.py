import pytest

from ..inference.test_confidence import assert_plain


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma3"])  # Positions on three axes, recurrence, a window.
def test_a_confidence_is_what_a_plain_forward_pass_gives(stock_checkpoints, name):
    assert_plain(stock_checkpoints(name).model, stock_checkpoints(name).processor)
