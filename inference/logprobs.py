"""The log-probabilities of a reply's tokens under the model's own distribution, before any constraint or option."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..processors.core.text import TextEncoder
from .confidence import IMPOSSIBLE, TokenLogprob
from .vocabulary import drops_first_space, vocabulary_of


class _Step(NamedTuple):
    """The tensors stay on the model's device until they are read, so that recording them does not wait for it."""

    token: torch.Tensor
    logprob: torch.Tensor
    top_logprobs: torch.Tensor
    top_ids: torch.Tensor


class Logprobs:
    """What is kept of the logits at each position of one reply."""

    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self._vocabulary_size = 0

    def __len__(self) -> int:
        return len(self._steps)

    def record(self, position: int, logits: torch.Tensor, token: torch.Tensor, alternatives: int) -> None:
        """A batch that failed starts again at an earlier `position`, which drops the later ones."""
        logprobs = log_softmax(logits)
        self._vocabulary_size = len(logprobs)
        self._steps[position:] = [_Step(token, logprobs.gather(0, token.reshape(1)), *logprobs.topk(alternatives))]

    def values(self, ids: Sequence[int]) -> list[float]:
        """The log-probabilities of the reply's `ids`, without padding after a caller's stopping criterion."""
        steps = zip(ids, _read(self._steps), strict=False)
        return [logprob for token, (recorded, [logprob], _, _) in steps if recorded == token]

    def tokens(
        self, ids: Sequence[int], start: int, decoder: TextEncoder, stop_ids: Sequence[int]
    ) -> list[TokenLogprob]:
        """The reply's `ids` from position `start`, each with its bytes and its alternatives."""
        if not ids:
            return []
        vocabulary = vocabulary_of(decoder.tokenizer, self._vocabulary_size, stop_ids)
        has_space = start == 0 and drops_first_space(decoder, vocabulary)

        def bytes_of(token: int, position: int) -> bytes:
            if token in stop_ids:
                return b""
            if vocabulary.is_special_token(token):
                return decoder.decode_reply([token]).encode()
            return vocabulary.decode_bytes([token]).removeprefix(b" " if has_space and position == 0 else b"")

        tokens = []
        steps = zip(ids, _read(self._steps[start:]), strict=False)
        for position, (token, (_, [logprob], top_logprobs, top_ids)) in enumerate(steps, start):
            pairs = zip(top_ids, top_logprobs, strict=True)
            top = [TokenLogprob(bytes_of(other, position), value) for other, value in pairs]
            tokens.append(TokenLogprob(bytes_of(token, position), logprob, top))
        return tokens


def _read(steps: Sequence[_Step]) -> Iterator[tuple[int, list[float], list[float], list[int]]]:
    """The values of `steps`. The host waits for the device once for each field, and not for each token."""
    return zip(*(torch.stack(tensors).tolist() for tensors in zip(*steps, strict=True)), strict=True)


def log_softmax(logits: torch.Tensor) -> torch.Tensor:
    """Every value is finite, also where the logits have overflowed, since JSON has no NaN and no infinity."""
    return logits.float().log_softmax(-1).nan_to_num_(IMPOSSIBLE, neginf=IMPOSSIBLE)
