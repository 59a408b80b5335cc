"""Choosing the examples that `--eval-split` holds out."""

import hashlib
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from ..data.dataset import Examples
from ..data.layouts import Example, all_messages
from ..processors.core.messages import parse_messages, sources_of
from ..processors.media.sources import open_source, to_array
from ..utils.errors import InputError

_LONGEST_NAME = 4096  # A longer text is the content itself, and too large for the cache of hashes.


def random_split(indices: Sequence[int], share: float, seed: int) -> list[int]:
    """That share of `indices`, whatever their media. Runs that stored no list of held-out examples began with this."""
    count = max(1, round(share * len(indices)))
    if count >= len(indices):
        raise InputError(f"--eval-split holds out all {len(indices):,} good example(s). Lower it, or add examples.")
    return random.Random(seed).sample(indices, count)


def hold_out(examples: Examples, indices: Sequence[int], share: float, seed: int) -> list[int]:
    """About that share of `indices`, and of each class. Examples that have any media in common stay on one side."""
    drawn = random_split(indices, share, seed)
    others = sorted(set(indices) - set(drawn))
    random.Random(seed).shuffle(others)
    groups = _groups_by_media(examples, [*drawn, *others])
    if len(groups) == 1:
        raise InputError(
            "--eval-split cannot divide the examples, since shared media connects all of them. Name the examples to "
            "evaluate on with `--eval-data`."
        )
    classes = {index: examples.class_of(index) for index in (*drawn, *others)}
    missing = _quotas(Counter(classes.values()), len(drawn))
    held_out: list[int] = []
    left = []
    for group in groups:
        if (counts := Counter(classes[index] for index in group)) <= Counter({name: missing[name] for name in counts}):
            held_out += group
            missing.subtract(counts)
        else:
            left.append(group)

    # Whole groups seldom add up to the quotas. Those that exceed them least bring the total nearer.
    def excess(group: list[int]) -> int:
        counts = Counter(classes[index] for index in group)
        return sum(max(0, count - missing[name]) for name, count in counts.items())

    for group in sorted(left, key=excess):
        is_nearer = len(group) < 2 * (len(drawn) - len(held_out))
        if (is_nearer or not held_out) and len(held_out) + len(group) < len(indices):
            held_out += group
    return sorted(held_out)


def _quotas(sizes: Counter[str | None], total: int) -> Counter[str | None]:
    """`total` divided among the classes by their sizes. Rounding avoids taking a class's last example."""
    count = sizes.total()
    quotas = Counter({name: size * total // count for name, size in sizes.items()})
    by_claim = sorted(sizes, key=lambda name: (quotas[name] + 1 == sizes[name], -(sizes[name] * total % count)))
    quotas.update(by_claim[: total - quotas.total()])
    return quotas


def _groups_by_media(examples: Examples, indices: Sequence[int]) -> list[list[int]]:
    """`indices` in groups that have no media in common, in the order of their first members."""
    parents = {index: index for index in indices}

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first_with: dict[bytes, int] = {}
    cached_digest = cache(_digest)
    for index in indices:
        for source in _sources(examples[index]):
            digest = (
                cached_digest(source) if isinstance(source, str) and len(source) < _LONGEST_NAME else _digest(source)
            )
            parents[root(index)] = root(first_with.setdefault(digest, index))
    groups: dict[int, list[int]] = {}
    for index in indices:
        groups.setdefault(root(index), []).append(index)
    return list(groups.values())


def _sources(example: Example) -> Iterator[object]:
    """The source of each of the example's media. Each frame in a list of frames counts as one."""
    for modality, source in sources_of(parse_messages(all_messages(example))):
        yield from source if modality == "video" and isinstance(source, list | tuple) else [source]


def _digest(source: object) -> bytes:
    """A hash of the content of a file, named or embedded, or of the values of decoded media."""
    if isinstance(source, Mapping) and "array" in source:
        source = source["array"]
    if not isinstance(source, str | bytes | Mapping):
        return hashlib.sha256(to_array(source).tobytes()).digest()
    digest = hashlib.sha256()
    with open_source(source) as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.digest()
