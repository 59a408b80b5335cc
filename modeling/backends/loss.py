"""A stock model's own loss, with its head on the labelled positions only."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident

import torch
from torch import nn

from ...utils.errors import InputError
from ..core.prompts import IGNORE


def labelled_positions(labels: torch.Tensor) -> torch.Tensor:
    """A mask like `labels` of the positions that predict a labelled token."""
    positions = nn.functional.pad(labels[:, 1:] != IGNORE, (0, 1))
    if not positions.any():
        raise InputError("no token of the batch has a label, so there is nothing to learn. Check for cut-off replies.")
    return positions


@contextmanager
def head_on_labels(head: nn.Module, labels: torch.Tensor) -> Iterator[torch.Tensor]:
    """Hand `head` only the labelled positions, as one sequence, and give the `labels` that go with that.

    What follows the head, such as softcapping or a mixture's auxiliary loss, remains the model's own code.
    """
    positions, thread = labelled_positions(labels), get_ident()

    def select(_: nn.Module, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...] | None:
        if get_ident() != thread:
            return None
        states = args[0][positions.to(args[0].device)]
        return torch.cat([states, states[-1:]])[None], *args[1:]  # The loss drops the last position.

    with head.register_forward_pre_hook(select):
        yield nn.functional.pad(labels.roll(-1, 1)[positions], (1, 0), value=IGNORE)[None]
