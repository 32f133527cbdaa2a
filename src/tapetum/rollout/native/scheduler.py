"""Which sequences hold cache memory, and which of them run next."""

from collections import deque

from tapetum.rollout.native.cache import Cache, pages_for
from tapetum.rollout.native.sequence import Sequence, SequenceGroup

SHORT_BURST = 16
HEADROOM = 64  # tokens that every running sequence can still grow by when another is let in
_TOP_UP_SHARE = 8


def _pages_wanted(sequence: Sequence, more: int) -> int:
    return max(0, pages_for(len(sequence) + min(more, sequence.remaining)) - len(sequence.pages))


def _prompt_pages_wanted(group: SequenceGroup) -> int:
    return pages_for(len(group.prompt)) - len(group.pages)


def _uncached(group: SequenceGroup) -> list[Sequence]:
    return [sequence for sequence in group.sequences.values() if sequence.remaining and not sequence.slot]


class Scheduler:
    """A sequence that is preempted gives its memory back, and is later prefilled again from its tokens."""

    def __init__(self, cache: Cache, prefill_tokens: int) -> None:
        self.cache = cache
        self.prefill_tokens = prefill_tokens
        self.waiting: deque[SequenceGroup] = deque()  # have sequences to prefill
        self.running: list[Sequence] = []
        self.paused: list[Sequence] = []  # between turns and in the cache, the longest wait first
        self.extended: list[Sequence] = []  # in the cache, but for their newest observation
        self.preemptions = 0
        self.ran_short = False  # of pages, at some time

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running or self.extended)

    @property
    def observed_tokens(self) -> int:
        """That wait to be run."""
        return sum(len(sequence.history[-1]) for sequence in self.extended)

    def pause(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.paused.append(sequence)

    def resume(self, sequence: Sequence) -> None:
        if sequence.slot:
            self.paused.remove(sequence)
            self.extended.append(sequence)
        else:
            self._requeue(sequence.group)

    def free(self, sequence: Sequence) -> None:
        """The last sequence to leave the cache takes its prompt along."""
        if not sequence.slot:
            return
        next(queue for queue in (self.running, self.paused, self.extended) if sequence in queue).remove(sequence)
        self.cache.release(sequence.pages)
        self.cache.free_slots.append(sequence.slot)
        sequence.slot = 0
        if not any(other.slot for other in sequence.group.sequences.values()):
            self.cache.release(sequence.group.pages)

    def preempt(self, sequence: Sequence) -> None:
        self.free(sequence)
        self.preemptions += 1
        if sequence.remaining:
            self._requeue(sequence.group)

    def preempt_all(self) -> None:
        for sequence in [*self.paused, *self.extended, *reversed(self.running)]:
            self.preempt(sequence)

    def _requeue(self, group: SequenceGroup) -> None:
        if group not in self.waiting:
            self.waiting.appendleft(group)

    def schedule_extend(self) -> list[Sequence]:
        """Sequences whose observations can run against the cache now, up to one prefill's worth."""
        chosen: list[Sequence] = []
        tokens = 0
        while self.extended and tokens < self.prefill_tokens:
            sequence = self.extended[0]
            while self.paused and _pages_wanted(sequence, 0) > len(self.cache.free_pages):
                self.preempt(self.paused[0])
            if _pages_wanted(sequence, 0) > len(self.cache.free_pages):
                self.preempt(sequence)
                continue
            self.cache.grow(sequence.pages, len(sequence))
            self.running.append(self.extended.pop(0))
            chosen.append(sequence)
            tokens += len(sequence.history[-1]) + 1
        return chosen

    def schedule_prefill(self) -> list[Sequence]:
        """The next groups that fit, up to one prefill's worth. On an idle engine, a part of a group will do."""
        chosen: list[Sequence] = []
        tokens = 0
        if not self.waiting:
            return chosen
        reserved = sum(_pages_wanted(sequence, HEADROOM) for sequence in self.running)
        if not self._worth_a_prefill(reserved):
            return chosen
        while self.waiting:
            group = self.waiting[0]
            wanting = _uncached(group)
            tokens += len(group.prompt) + sum(map(len, wanting))
            if chosen and tokens > self.prefill_tokens:
                break
            fitting = self._fitting(group, wanting, reserved)
            while len(fitting) < len(wanting) and self.paused and not self.running:
                self.preempt(self.paused[0])
                fitting = self._fitting(group, wanting, reserved)
            if len(fitting) < len(wanting) and self.running:
                break
            self.cache.grow(group.pages, len(group.prompt))
            for sequence in fitting:
                sequence.slot = self.cache.free_slots.pop()
                self.cache.grow(sequence.pages, len(sequence))
                reserved += _pages_wanted(sequence, HEADROOM)
            self.running += fitting
            chosen += fitting
            if len(fitting) < len(wanting):
                break
            self.waiting.popleft()
        return chosen

    def _worth_a_prefill(self, reserved: int) -> bool:
        """A short one stops decoding for about as long as a full one. So it adds an eighth, or all that wait."""
        slots = 0
        pages = reserved
        for group in self.waiting:
            if slots >= len(self.running) // _TOP_UP_SHARE:
                break
            wanting = _uncached(group)
            slots += len(wanting)
            pages += _prompt_pages_wanted(group)
            pages += sum(_pages_wanted(sequence, HEADROOM) for sequence in wanting)
        return not slots or (slots <= len(self.cache.free_slots) and pages <= len(self.cache.free_pages))

    def _fitting(self, group: SequenceGroup, sequences: list[Sequence], reserved: int) -> list[Sequence]:
        free = len(self.cache.free_pages) - reserved - _prompt_pages_wanted(group)
        fitting = []
        for sequence in sequences[: len(self.cache.free_slots)]:
            free -= _pages_wanted(sequence, HEADROOM)
            if free >= 0:
                fitting.append(sequence)
        return fitting

    def schedule_decode(self, burst: int) -> int:
        """Give every running sequence pages for a burst, and say how long that is.

        Where pages are too few, the burst is short. Then sequences between turns are preempted, and then the newest.
        """
        if not self._has_pages_for(burst):
            self.ran_short = True
            burst = min(burst, SHORT_BURST)
            while not self._has_pages_for(burst):
                self.preempt(self.paused[0] if self.paused else (self.extended or self.running)[-1])
        for sequence in self.running:
            self.cache.grow(sequence.pages, len(sequence) + min(burst, sequence.remaining))
        return min(burst, max(sequence.remaining for sequence in self.running))

    def _has_pages_for(self, burst: int) -> bool:
        return sum(_pages_wanted(sequence, burst) for sequence in self.running) <= len(self.cache.free_pages)
