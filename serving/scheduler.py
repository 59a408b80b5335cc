"""Sharing one model among requests, so that none waits for the end of another's reply.

Batches take turns. A turn is one call of `generate`, which pauses after a step when another request should run. Each
request then keeps its part of the cache, and goes on later in whichever batch suits it. A prompt cannot pause, so
short requests run in a turn inside it, between two of its modules.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import inf
from time import monotonic

from ..inference.batch import Batch
from ..inference.prefix import Prefix
from ..inference.request import Request
from ..modeling.backends.base import modalities_of
from .conversations import ConversationCache, ConversationKeys
from .models import ServedModels

TURN_SECONDS = 0.5  # How long a batch decodes while others wait that cannot join it.
FIRST_STEPS = 8  # A batch runs this many steps before it joins a larger one, so a short reply pays for no copy.
SHORT_PROMPT = 256  # The most uncached tokens of a request that runs inside another's prompt.


class _NoRoom(Exception):
    """Ends a turn that has run out of memory inside another. Its request waits until that one is over."""


@dataclass(eq=False)
class Entry:
    """A request for the model of that name."""

    request: Request
    model: str
    keys: ConversationKeys
    is_new: bool = True  # It has not had a turn yet.
    has_found_prefix: bool = False
    keeps_cache: bool = False  # Whether it keeps its cache when it is paused alone,
    joins_caches: bool = False  # and when it is paused in a batch.

    @property
    def group(self) -> Hashable:
        """Only entries of one group share a batch. So text waits for no encoder, and no cache is lost needlessly."""
        has_cache = bool(self.request.prefix and self.request.prefix.cache)
        if not self.is_new:
            return self.model, has_cache and self.joins_caches
        return self if has_cache else (self.model, frozenset(modalities_of([self.request.prompt])))


class Scheduler:
    """`add` may be called from any thread, and the rest from the one that runs the model."""

    def __init__(self, models: ServedModels, conversations: ConversationCache, batch_size: int) -> None:
        self.models, self.conversations, self.batch_size = models, conversations, batch_size
        self._arrived: deque[Entry] = deque()
        self._entries: dict[Request, Entry] = {}  # The one that has waited longest comes first.
        self._turns: list[_Turn] = []  # Each runs inside the one before it.
        self._owed = 0.0  # The seconds that paused requests get next, because new ones have just run.
        # A turn inside a module would unload its offloaded weights, or meet the hooks that PEFT sets for a whole call.
        is_offloaded = any(weight.is_meta for weight in models.model.parameters())
        self.can_nest = not is_offloaded and all(runner.takes_prefixes for runner in models.runners.values())

    @property
    def is_idle(self) -> bool:
        return not self._arrived and not self._entries

    def add(self, entry: Entry) -> None:
        self._arrived.append(entry)

    def run_next(self) -> None:
        """Run one turn. New requests go first, but never twice in a row while others are paused."""
        if waiting := self.waiting():
            new, paused = ([entry for entry in waiting if entry.is_new == is_new] for is_new in (True, False))
            owed, self._owed, began = self._owed, 0, monotonic()
            if paused and (owed or not new):
                self.run(paused[0], _Turn(self, inf, owed))
            else:
                self.run(new[0], _Turn(self, inf, 0))
                self._owed = min(monotonic() - began, TURN_SECONDS) / 2 if paused else 0
        self._clean_up()
        if self.is_idle:
            for runner in self.models.runners.values():
                runner.most_tokens = inf  # One large request must not shrink all later batches.

    def fail_all(self, error: Exception) -> None:
        for request in self._entries:
            request.fail(error)
        self._entries.clear()

    def waiting(self, most_uncached: float = inf) -> list[Entry]:
        """The open entries that are in no turn now, and have no more than so many tokens to read."""
        while self._arrived:
            self._admit(self._arrived.popleft())
        running = {entry for turn in self._turns for entry in turn.entries}
        waiting = [entry for entry in self._entries.values() if not entry.request.done and entry not in running]
        for entry in waiting:
            self._find_prefix(entry)
        return [entry for entry in waiting if entry.request.uncached <= most_uncached]

    def entries_of(self, batch: Batch) -> list[Entry]:
        return [self._entries[request] for request in batch.requests]

    def fits(self, entries: Sequence[Entry]) -> bool:
        runner, requests = self.models.runners[entries[0].model], [entry.request for entry in entries]
        return runner.fits(requests) and runner.takes_together(requests)

    def run(self, first: Entry, turn: "_Turn") -> None:
        """Give `turn` to `first`, and to those that have waited longest of the ones that fit its batch."""
        entries = [first]
        for entry in self.waiting(turn.most_uncached):
            if entry is not first and entry.group == first.group and self.fits([*entries, entry]):
                entries.append(entry)
        self._turns.append(turn)
        try:
            self.models.use(first.model)
            self.models.runners[first.model].complete(first.request, [entry.request for entry in entries], turn)
        finally:
            self._turns.pop()
            if self._turns:
                self.models.use(self._turns[-1].entries[0].model)
        for entry in turn.entries:
            self._entries[entry.request] = self._entries.pop(entry.request)
            if entry.request.prefix and not entry.keeps_cache:
                entry.request.prefix.take_cache()
        self._clean_up()

    def make_room(self) -> bool:
        """Drop every cache that is not in use, and return whether there was one."""
        dropped = [entry.request.prefix.take_cache() for entry in self._entries.values() if entry.request.prefix]
        had_conversations = self.conversations.size > 0
        self.conversations.shrink(0)
        return had_conversations or any(dropped)

    def _admit(self, entry: Entry) -> None:
        self._entries[entry.request] = entry
        runner, modalities = self.models.runners[entry.model], modalities_of([entry.request.prompt])
        if runner.takes_prefixes:
            entry.request.prefix = Prefix(entry.keys.items)
        entry.keeps_cache = runner.uses_caches and runner.backend.reuses_cache(runner.processor, modalities)
        entry.joins_caches = entry.keeps_cache and runner.backend.joins_caches(runner.processor, modalities)

    def _find_prefix(self, entry: Entry) -> None:
        """This is tried until the entry runs, because a follow-up can arrive before the turn of its reply has ended."""
        is_looking = entry.is_new and entry.keeps_cache and not entry.has_found_prefix
        if is_looking and (earlier := self.conversations.get(entry.keys.previous)):
            runner, request = self.models.runners[entry.model], entry.request
            request.prefix = earlier.for_prompt(request.prompt, entry.keys.items, runner.backend, runner.processor)
            entry.has_found_prefix = True

    def _clean_up(self) -> None:
        """Keep the prefixes of replies that have ended. Beyond one batch, paused caches count as such prefixes."""
        running = {entry for turn in self._turns for entry in turn.entries}
        room, paused = self.conversations.budget, 0
        for request, entry in reversed(list(self._entries.items())):
            if entry in running:
                continue
            if request.done:
                del self._entries[request]
                prefix, request.prefix = request.prefix, None
                if prefix and request.ids and not request.error:
                    self.conversations.put(entry.keys.current, prefix)
            elif request.prefix and request.prefix.cache and (paused := paused + 1) > self.batch_size:
                if request.prefix.nbytes <= room:
                    room -= request.prefix.nbytes
                else:
                    request.prefix.take_cache()
        self.conversations.shrink(room)


class _Turn:
    """It sees only entries with up to `most_uncached` tokens to read, and no new one ends it for `owed` seconds."""

    def __init__(self, scheduler: Scheduler, most_uncached: float, owed: float) -> None:
        self.scheduler, self.most_uncached = scheduler, most_uncached
        self.entries: list[Entry] = []
        self._is_nested, self._may_nest = most_uncached < inf, scheduler.can_nest
        self._protected_until = monotonic() + owed

    def begin(self, batch: Batch) -> None:
        self._batch, self.entries = batch, self.scheduler.entries_of(batch)
        self._uncached = max(request.uncached for request in batch.requests)
        self._joins = all(entry.joins_caches for entry in self.entries)
        self._keeps_caches = self._joins or (len(self.entries) == 1 and self.entries[0].keeps_cache)
        self._steps, self._prompt_seconds = 0, 0.0
        self._began = monotonic()  # It moves on by the time of the turns inside this one.
        self._paused_are_due = self._began + 2 * TURN_SECONDS
        for entry in self.entries:
            entry.is_new = False

    def before_module(self) -> None:
        self._let_in(self._uncached)

    def is_over(self) -> bool:
        self._steps += 1
        if self._steps == 1:
            self._prompt_seconds = monotonic() - self._began
        waiting = self.scheduler.waiting(self.most_uncached)
        if self._keeps_caches:
            # This frees a finished request's place and its cache, which its follow-up needs.
            if any(entry.request.done for entry in self.entries):
                return True
            restart_seconds = self._prompt_seconds if self._uncached == 1 else 0
        else:
            # After a pause this batch would read its prompts again. So it lets short requests in, and pauses rarely.
            limit, restart_seconds = self._let_in(self._batch.width + self._steps), self._prompt_seconds
            if self._decoding_seconds < restart_seconds:
                return False
            waiting = self.scheduler.waiting(self.most_uncached)
            waiting = [entry for entry in waiting if not entry.is_new or entry.request.uncached > limit]

        if any(entry.is_new for entry in waiting):
            return monotonic() >= self._protected_until
        if (waiting or self._is_nested) and self._decoding_seconds >= max(TURN_SECONDS, 2 * restart_seconds):
            return True
        joiners = 0 if self._is_nested else sum(map(self._could_join, waiting))
        return joiners > 0 and (joiners < len(self.entries) or self._steps >= FIRST_STEPS)

    def make_room(self) -> bool:
        if self._is_nested:
            raise _NoRoom
        return self.scheduler.make_room()

    @property
    def _decoding_seconds(self) -> float:
        return monotonic() - self._began - self._prompt_seconds

    def _could_join(self, other: Entry) -> bool:
        entries = [entry for entry in self.entries if not entry.request.done]
        return other.group == (self.entries[0].model, self._joins) and self.scheduler.fits([*entries, other])

    def _let_in(self, length: int) -> float:
        """Run a turn inside this one if a request is due that is short beside `length`. Returns what counts as short.

        Afterwards this turn goes on for half as long as that one took, so it gets at least a third of the time.
        """
        limit = min(SHORT_PROMPT, length / 2, self.most_uncached / 2) if self._may_nest else 0
        if limit < 1 or (began := monotonic()) < self._protected_until:
            return limit
        waiting, takes_paused = self.scheduler.waiting(limit), began >= self._paused_are_due
        if first := next((entry for entry in waiting if entry.is_new or takes_paused), None):
            was_paused = not first.is_new
            with self._batch.unwatched():
                try:
                    self.scheduler.run(first, _Turn(self.scheduler, limit, 0))
                except _NoRoom:
                    self._may_nest = False
            ended = monotonic()
            self._began += ended - began
            self._protected_until = ended + (ended - began) / 2
            if was_paused:
                self._paused_are_due = ended + 2 * TURN_SECONDS
        return limit
