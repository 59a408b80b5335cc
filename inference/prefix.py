"""What the model has computed for the start of a sequence, and how much of that holds for another prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from transformers import DynamicCache

from ..modeling.backends.base import Backend, modalities_of
from ..modeling.backends.caches import cache_bytes, copy_cache
from ..modeling.backends.features import ItemFeatures
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.replies import common_length
from ..processors.core.sequences import TokenSequence


@dataclass
class Prefix:
    """A request goes on from its prefix and brings it up to date. It holds only for the same weights and adapter.

    `items` stand for the prompt's media. They are its `Item`s, or hashes of their tensors, which take no memory.
    """

    items: Sequence[object] = ()
    features: dict[int, ItemFeatures] = field(default_factory=dict)  # By the index of the item.
    cache: DynamicCache | None = None
    ids: list[int] = field(default_factory=list)  # The tokens that `cache` holds.

    @property
    def nbytes(self) -> int:
        return sum(item.nbytes for item in self.features.values()) + (cache_bytes(self.cache) if self.cache else 0)

    def copy(self) -> "Prefix":
        return replace(self, features=dict(self.features), cache=copy_cache(self.cache) if self.cache else None)

    def take_cache(self) -> DynamicCache | None:
        """Remove the cache and return it. `generate` writes to it, and leaves it in no known state if it fails."""
        cache, self.cache, self.ids = self.cache, None, []
        return cache

    def for_prompt(
        self, prompt: TokenSequence, items: Sequence[object], backend: Backend, processor: MultimodalProcessor
    ) -> "Prefix":
        """The part that is exactly the start of `prompt`, whose media are `items`. It takes this prefix's cache.

        Templates rewrite earlier turns, and a new image can change an earlier one's features without changing an id.
        """
        same_items, length = common_length(self.items, items), common_length(self.ids, prompt.ids[:-1])
        if same_items < len(items):
            length = min(length, prompt.extents[same_items].start)
        length = prompt.boundary_before(length)
        prefix = Prefix(items, {index: item for index, item in self.features.items() if index < same_items})
        surplus, cache = len(self.ids) - length, self.take_cache()
        if cache is None or length == 0 or (surplus and not backend.can_crop(cache)):
            return prefix
        if backend.reuses_cache(processor, modalities_of([prompt])):
            if surplus:
                cache.crop(-surplus)
            prefix.cache, prefix.ids = cache, prompt.ids[:length]
        return prefix
