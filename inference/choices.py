"""The probability of each choice: that the model writes its tokens and then stops, relative to the other choices.

The prompt is read once, and the choices go on from copies of its cache. The probability of a choice's first tokens
bounds that of the whole choice, so choices that cannot matter are not read to their end.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import exp
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache

from ..modeling.backends.base import modalities_of
from ..modeling.backends.caches import copy_cache, is_joinable, join_caches, split_cache
from .batch import Batch
from .logprobs import log_softmax
from .request import Request
from .vocabulary import vocabulary_of

NEGLIGIBLE = 1e-4  # The choices that are not read to their end have at most this probability together.
# One forward pass holds the caches of at most so many tokens, and the logits of at most so many.
_CACHED_TOKENS, _NEW_TOKENS = 8192, 256

Tokens = tuple[int, ...]


class _Tree:
    """The tokens of one request's choices, and what the model has said about them so far."""

    def __init__(self, request: Request, logits: torch.Tensor, cache: DynamicCache | None) -> None:
        """`logits`, of shape (1, vocabulary), and `cache` are those at the end of the prompt."""
        self.request, self.cache, self._first_logits = request, cache, logits
        self.choices = _tokenize(request, logits.shape[1])
        self._ends = set(self.choices.values())
        self._following: dict[Tokens, set[int]] = defaultdict(set)
        for tokens in self.choices.values():
            for length, token in enumerate(tokens):
                self._following[tokens[:length]].add(token)
        self._logprobs: dict[Tokens, float] = {}  # Of the last token, after those before it.
        self._stop_logprobs: dict[Tokens, float] = {}  # For each start of a choice that has been read.
        self._best_logprob = -torch.inf
        self.best_reply: list[int] = []
        self.add((), logits[:0])

    def add(self, tokens: Tokens, logits: torch.Tensor) -> None:
        """Take in the `logits` after each of `tokens`. The request records those of the best choice so far."""
        rows, stop_ids = [*self._first_logits, *logits], list(self.request.stop_ids)
        for length in range(len(tokens) + 1):
            if (start := tokens[:length]) in self._stop_logprobs:
                continue
            logprobs, following = log_softmax(rows[length]), list(self._following[start])
            self._logprobs |= zip([(*start, token) for token in following], logprobs[following].tolist(), strict=True)
            self._stop_logprobs[start] = logprobs[stop_ids].logsumexp(0).item()
            if start in self._ends and (logprob := self._bound(start)) > self._best_logprob:
                self._best_logprob, self.best_reply = logprob, [*start, stop_ids[logprobs[stop_ids].argmax()]]
                self.request.record_all(rows, self.best_reply)

    def unread(self) -> list[Tokens]:
        """The choices to read next. Of those with the same unread start, one tells how much the others matter."""
        if self.request.done:
            return []
        bounds = {tokens: self._bound(tokens) for tokens in self.choices.values() if tokens not in self._stop_logprobs}
        best = self._best_logprob if self.best_reply else max(bounds.values())
        skipped, by_start = 0.0, {}
        for tokens in sorted(bounds, key=bounds.__getitem__):
            skipped += exp(min(bounds[tokens] - best, 0))
            if skipped > NEGLIGIBLE:
                starts = (tokens[: length + 1] for length in range(len(tokens)))
                by_start[next(start for start in starts if start not in self._stop_logprobs)] = tokens
        return list(by_start.values())

    def probabilities(self) -> dict[str, float]:
        logprobs = torch.tensor([self._bound(tokens) for tokens in self.choices.values()], dtype=torch.float64)
        return dict(zip(self.choices, logprobs.softmax(0).tolist(), strict=True))

    def _bound(self, tokens: Tokens) -> float:
        """The log-probability of a choice, if each of its tokens that has not been read were certain."""
        known = (self._logprobs.get(tokens[: length + 1], 0) for length in range(len(tokens)))
        return sum(known) + self._stop_logprobs.get(tokens, 0)


class _Branch(NamedTuple):
    tree: _Tree
    tokens: Tokens


def score_choices(
    batch: Batch, kwargs: Mapping[str, Any], reuses_cache: bool, most_tokens: float
) -> Iterator[tuple[Request, list[int]]]:
    """Set the `probabilities` of the requests of `batch`, and yield each with the ids of its most probable reply.

    The prefix of each is left with the cache of its whole prompt. A forward pass takes `most_tokens` at most.
    """
    backend, processor, modalities = batch.backend, batch.processor, modalities_of(batch.sequences)
    # One of polyvlm's models declines caches only so that `torch.compile` can decode, which is not needed here.
    reuses_cache = reuses_cache and (not backend.is_stock or backend.reuses_cache(processor, modalities))
    splits = reuses_cache and backend.joins_caches(processor, modalities)
    # In a server, another turn may score a request while an earlier one is being read.
    unscored = (request for request in batch.requests if not (request.done or request.probabilities))
    for group in [batch] if splits else (batch.of([request], batch.turn) for request in unscored):
        trees = _read_prompts(group, kwargs, reuses_cache, splits)
        joins = splits or (not backend.is_stock and is_joinable(trees[0].cache))
        while branches := [_Branch(tree, tokens) for tree in trees for tokens in tree.unread()]:
            for part in _divided(branches, min(most_tokens, _CACHED_TOKENS) if joins else 0):
                if group.turn:
                    group.turn.before_module()
                if not all(tree.request.done for tree, _ in part):
                    _read_branches(group, kwargs, part, joins)
        for tree in trees:
            if (prefix := tree.request.prefix) and tree.cache:
                prefix.cache, prefix.ids = tree.cache, list(tree.request.prompt.ids)
            tree.request.probabilities = tree.probabilities()
            yield tree.request, tree.best_reply


def _tokenize(request: Request, vocabulary_size: int) -> dict[str, Tokens]:
    """The tokens in which training would teach each choice."""
    vocabulary = vocabulary_of(request.decoder.tokenizer, vocabulary_size, request.stop_ids)
    choices = {}
    for choice in request.choices:
        tokens = vocabulary.tokenize_str(text := request.decoder.reply_prefix + choice)
        is_exact = vocabulary.decode_str(tokens) == text  # A tokenizer may normalize the text.
        choices[choice] = tuple(tokens if is_exact else vocabulary.greedy_tokenize(text))
    return choices


def _read_prompts(batch: Batch, kwargs: Mapping[str, Any], reuses_cache: bool, splits: bool) -> list[_Tree]:
    logits, cache = batch.read(1, batch.take_caches(reuses_cache), kwargs)
    trees = []
    for index, request in enumerate(batch.requests):
        own = split_cache(cache, index, batch.width - request.length) if cache and splits else cache
        trees.append(_Tree(request, logits[index], own if reuses_cache and isinstance(own, DynamicCache) else None))
    return trees


def _divided(branches: Sequence[_Branch], most_tokens: float) -> Iterator[list[_Branch]]:
    """Groups for a forward pass each, whose choices are of similar length."""
    part: list[_Branch] = []
    for branch in sorted(branches, key=lambda branch: len(branch.tokens)):
        longest = max(member.tree.request.length for member in (*part, branch)) + len(branch.tokens)
        if part and ((len(part) + 1) * longest > most_tokens or (len(part) + 1) * len(branch.tokens) > _NEW_TOKENS):
            yield part
            part = []
        part.append(branch)
    yield part


def _read_branches(batch: Batch, kwargs: Mapping[str, Any], branches: Sequence[_Branch], joins: bool) -> None:
    """Shorter choices are padded on the right, which changes none of their logits."""
    count = max(len(branch.tokens) for branch in branches)
    requests = [
        replace(tree.request, ids=[*tokens, *tokens[-1:] * (count - len(tokens))], on_text=None)
        for tree, tokens in branches
    ]
    caches, cache = [tree.cache for tree, _ in branches if tree.cache], None
    if caches:
        cache = join_caches([split_cache(own, 0, 0) for own in caches]) if joins else copy_cache(caches[0])
    logits, _ = batch.of(requests).read(count, cache, kwargs)
    for (tree, tokens), rows in zip(branches, logits, strict=True):
        tree.add(tokens, rows)
