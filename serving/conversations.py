"""The prefixes of the conversations that a server has answered, kept for their follow-ups."""

import hashlib
from collections import OrderedDict
from dataclasses import dataclass

from ..inference.feature_cache import FrozenItem
from ..inference.prefix import Prefix
from ..inference.runner import is_out_of_memory
from ..processors.core.sequences import TokenSequence
from .request import ChatRequest


@dataclass(frozen=True)
class ConversationKeys:
    """Hashes that stand for a request.

    A request finds a prefix only by repeating all messages of the earlier request, for the same model. So the time of
    a reply cannot be used to guess another client's text token by token. The keys only choose the prefix, and
    `Prefix.for_prompt` then compares the ids and the media.
    """

    current: bytes  # Of the model's name, the tools and all messages.
    previous: bytes | None  # The same for the messages before the last reply.
    items: list[bytes]  # Of the tensors of each image, video or audio clip.

    @classmethod
    def of(cls, model: str, request: ChatRequest, prompt: TokenSequence) -> "ConversationKeys":
        digest, previous = hashlib.sha256(ascii((model, request.model_dump(include={"tools"}))).encode()), None
        for message in request.messages:
            if message.role == "assistant":
                previous = digest.digest()
            digest.update(ascii(message.model_dump()).encode())
        return cls(digest.digest(), previous, [FrozenItem.of(item.tensors).key for item in prompt.items])


class ConversationCache:
    """Holds up to `budget` bytes of prefixes, and drops the oldest first. Prefixes go in and come out as copies."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._prefixes: OrderedDict[bytes, tuple[Prefix, int]] = OrderedDict()

    @property
    def size(self) -> int:
        return sum(size for _, size in self._prefixes.values())

    def get(self, key: bytes | None) -> Prefix | None:
        """The prefix stays, for a follow-up that is asked again or edited."""
        return _copy(self._prefixes[key][0]) if key is not None and key in self._prefixes else None

    def put(self, key: bytes, prefix: Prefix) -> None:
        if prefix.cache and (size := prefix.nbytes) <= self.budget:
            self._prefixes.pop(key, None)
            self.shrink(self.budget - size)
            if copy := _copy(prefix):
                self._prefixes[key] = copy, size

    def shrink(self, budget: int) -> None:
        size = self.size
        while self._prefixes and size > budget:
            size -= self._prefixes.popitem(last=False)[1][1]


def _copy(prefix: Prefix) -> Prefix | None:
    """None if there is no memory for it. A request then only takes longer."""
    try:
        return prefix.copy()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None
