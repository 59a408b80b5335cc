from itertools import islice
from threading import Event, get_ident

import pytest

from polyvlm.inference.windows import prepared, prepared_ahead


@pytest.mark.parametrize("windows", [prepared, prepared_ahead])
def test_a_window_that_ends_early_loses_no_example(windows):
    def prepare(numbers):
        return list(islice(numbers, next(sizes)))

    sizes = iter([2, 9, 1, 9, 9, 9])
    assert list(windows(range(9), 3, prepare)) == [[0, 1], [2, 3, 4], [5], [6, 7, 8]]


def test_the_next_window_is_prepared_meanwhile_and_its_error_waits_its_turn():
    started, readers = Event(), set()

    def prepare(numbers):
        if (window := list(numbers)) == [2, 3]:
            started.set()
            raise OSError("the second")
        return window

    windows = prepared_ahead((readers.add(get_ident()) or number for number in range(6)), 2, prepare)
    assert next(windows) == [0, 1]
    assert started.wait(30)
    assert readers == {get_ident()}
    with pytest.raises(OSError, match="the second"):
        next(windows)
