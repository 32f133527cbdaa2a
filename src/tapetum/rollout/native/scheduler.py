"""Which sequences hold cache memory, and which of them run next. It is bookkeeping only, and knows no model."""

from collections import deque
from typing import NamedTuple

from tapetum.errors import UserError
from tapetum.memory.cache import pages_for
from tapetum.rollout.sequence import Sequence, SequenceGroup

# Decoding runs several steps between two decisions. That wastes the rows that end meanwhile, and delays new ones.
FEWEST_STEPS = 16
MOST_STEPS = 256
_LATE_STEPS = 48  # once turns have proved long, and whenever an update may be waiting for the batch's end
_EPISODE_STEPS = 32  # about as long as the host needs for a full extension's observations
DRAFTED_PASSES = 12  # between two decisions, after which the drafter reads what was drawn
_HEADROOM = 64  # tokens that every running sequence can still grow by when another is let in
_TOP_UP_SHARE = 8


class Limits(NamedTuple):
    page_bytes: int
    slot_bytes: int
    cache_bytes: int
    kept_bytes: int  # of those, what may stay through an update
    sequences: int  # that run at once
    prefill_tokens: int
    decode_steps: int = 1  # the most between two decisions
    extend_tokens: int = 0  # fewer take about as long to launch as to run
    overlapped: int = 0  # sequences of all the batches under way, where they are sampled during updates


def _pages_wanted(sequence: Sequence, more: int) -> int:
    return max(0, pages_for(len(sequence) + min(more, sequence.remaining)) - len(sequence.pages))


def _prompt_pages_wanted(group: SequenceGroup) -> int:
    return pages_for(len(group.prompt)) - len(group.pages)


def _uncached(group: SequenceGroup) -> list[Sequence]:
    return [sequence for sequence in group.sequences.values() if sequence.remaining and not sequence.slot]


class Scheduler:
    """A sequence that is preempted gives its memory back, and is later prefilled again from its tokens."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pages = 0  # page 0 and slot 0 are never handed out: rows that only pad a batch write there
        self.slots = 0
        self.free_pages: list[int] = []
        self.free_slots: list[int] = []
        self.groups: dict[int, SequenceGroup] = {}
        self.waiting: deque[SequenceGroup] = deque()  # have sequences to prefill
        self.running: list[Sequence] = []
        self.paused: list[Sequence] = []  # between turns and in the cache, the longest wait first
        self.extended: list[Sequence] = []  # in the cache, but for their newest observation
        self.preemptions = 0
        self._steps = FEWEST_STEPS  # for the next decode
        self._decoded = 0  # steps since the scheduler was last idle
        self._shortest_turn = 0  # in that time
        self._just_extended = False

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running or self.extended)

    @property
    def sequences(self) -> list[Sequence]:
        return [sequence for group in self.groups.values() for sequence in group.sequences.values()]

    def add(self, group: SequenceGroup) -> None:
        if not self.busy:  # turns tend to be as long as the last batch's
            self._steps = max(FEWEST_STEPS, self._shortest_turn)
            self._shortest_turn = max(sequence.limit for sequence in group.sequences.values())
            self._decoded = 0
        self.groups[group.id] = group
        self.waiting.append(group)

    def end_turn(self, sequence: Sequence) -> None:
        self._shortest_turn = min(self._shortest_turn, len(sequence.ids))
        if not sequence.group.multi_turn:
            return self.remove(sequence)
        self.running.remove(sequence)
        self.paused.append(sequence)
        if sequence.overran and self.limits.slot_bytes:  # its delta-net state has read what was thrown away
            self.preempt(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._free(sequence)
        del sequence.group.sequences[sequence.id.number]
        if not sequence.group.sequences:
            del self.groups[sequence.group.id]

    def expect_requests(self) -> None:
        self._steps = FEWEST_STEPS

    def resume(self, sequence: Sequence) -> None:
        if sequence.slot:
            self.paused.remove(sequence)
            self.extended.append(sequence)
        else:
            self._requeue(sequence.group)

    def _free(self, sequence: Sequence) -> None:
        """The last sequence to leave the cache takes its prompt along."""
        if not sequence.slot:
            return
        next(queue for queue in (self.running, self.paused, self.extended) if sequence in queue).remove(sequence)
        self._release(sequence.pages)
        self.free_slots.append(sequence.slot)
        sequence.slot = 0
        if not any(other.slot for other in sequence.group.sequences.values()):
            self._release(sequence.group.pages)

    def preempt(self, sequence: Sequence) -> None:
        self._free(sequence)
        self.preemptions += 1
        if sequence.remaining:
            self._requeue(sequence.group)

    def _grow(self, pages: list[int], tokens: int) -> None:
        while len(pages) < pages_for(tokens):
            pages.append(self.free_pages.pop())

    def _release(self, pages: list[int]) -> None:
        self.free_pages += pages
        pages.clear()

    def size_wanted(self) -> tuple[int, int]:
        """The pages and slots that the cache should have. It grows as it fills, since an update can use the rest."""
        limits = self.limits
        sequences = self.sequences
        slots = min(limits.sequences, max(len(sequences), limits.overlapped))
        slots = max(self.slots, min(slots, max(1, limits.cache_bytes // 2 // (limits.slot_bytes or 1))))
        most, kept = ((size - slots * limits.slot_bytes) // limits.page_bytes for size in limits[2:4])
        prompt = max(len(group.prompt) for group in self.groups.values())
        longest = max(len(sequence) + sequence.remaining for sequence in sequences)
        if (needed := pages_for(prompt) + pages_for(longest)) > most:
            raise UserError(
                f"A prompt of {prompt} tokens and a completion of {longest} need "
                f"{(needed * limits.page_bytes + slots * limits.slot_bytes) / 2**30:.3g} GiB of cache, and there is "
                f"{limits.cache_bytes / 2**30:.3g}. Raise rollout.cache_gib, or lower rollout.max_new_tokens."
            )
        # Overlapping batches take so much that doubling would leave the update too little.
        ahead, growth = (_HEADROOM, 1) if limits.overlapped else (MOST_STEPS, 2)
        soon = sum(pages_for(len(group.prompt)) for group in self.groups.values())
        soon += sum(pages_for(len(sequence) + min(sequence.remaining, ahead)) for sequence in sequences)
        at_most = min(slots, len(self.groups)) * pages_for(prompt) + slots * pages_for(longest)
        bound = kept if min(soon, at_most) <= kept else most
        if min(soon, at_most, bound) <= self.pages and slots == self.slots:
            return self.pages, slots
        pages = min(at_most, growth * soon) if bound == kept else at_most
        return min(bound, max(pages, self.pages) * 5 // 4 if self.pages else pages), slots  # so that this stays rare

    def resize(self, pages: int, slots: int) -> None:
        if pages < self.pages:  # new slots take their memory
            for sequence in [*self.paused, *self.extended, *reversed(self.running)]:
                self.preempt(sequence)
        self.free_pages = [*range(pages, self.pages, -1), *(page for page in self.free_pages if page <= pages)]
        self.free_slots = [*range(slots, self.slots, -1), *(slot for slot in self.free_slots if slot <= slots)]
        self.pages = pages
        self.slots = slots

    @property
    def cache_bytes(self) -> int:
        return self.pages * self.limits.page_bytes + self.slots * self.limits.slot_bytes

    def _requeue(self, group: SequenceGroup) -> None:
        if group not in self.waiting:
            self.waiting.appendleft(group)

    def schedule_extend(self) -> list[Sequence]:
        """Sequences whose observations can run against the cache now, up to one prefill's worth.

        While observations trickle in, decoding runs between any two extensions, and the next ones gather meanwhile.
        That also spreads the ends of turns, so that some episodes decode while others wait for their environments.
        """
        chosen: list[Sequence] = []
        tokens = 0
        observed = sum(len(sequence.history[-1]) for sequence in self.extended)
        if self._just_extended and self.running and observed < self.limits.extend_tokens:
            return chosen
        while self.extended and tokens < self.limits.prefill_tokens:
            sequence = self.extended[0]
            while self.paused and _pages_wanted(sequence, 0) > len(self.free_pages):
                self.preempt(self.paused[0])
            if _pages_wanted(sequence, 0) > len(self.free_pages):
                self.preempt(sequence)
                continue
            self._grow(sequence.pages, len(sequence))
            self.running.append(self.extended.pop(0))
            chosen.append(sequence)
            tokens += len(sequence.history[-1]) + 1
            self._just_extended = True
        return chosen

    def schedule_prefill(self) -> list[Sequence]:
        """The next groups that fit, up to one prefill's worth. On an idle engine, a part of a group will do."""
        chosen: list[Sequence] = []
        tokens = 0
        if not self.prefill_is_due():
            return chosen
        reserved = sum(_pages_wanted(sequence, _HEADROOM) for sequence in self.running)
        while self.waiting:
            group = self.waiting[0]
            wanting = _uncached(group)
            tokens += len(group.prompt) + sum(map(len, wanting))
            if chosen and tokens > self.limits.prefill_tokens:
                break
            fitting = self._fitting(group, wanting, reserved)
            while len(fitting) < len(wanting) and self.paused and not self.running:
                self.preempt(self.paused[0])
                fitting = self._fitting(group, wanting, reserved)
            if len(fitting) < len(wanting) and self.running:
                break
            self._grow(group.pages, len(group.prompt))
            for sequence in fitting:
                sequence.slot = self.free_slots.pop()
                self._grow(sequence.pages, len(sequence))
                reserved += _pages_wanted(sequence, _HEADROOM)
            self.running += fitting
            chosen += fitting
            if len(fitting) < len(wanting):
                break
            self.waiting.popleft()
        return chosen

    def prefill_is_due(self) -> bool:
        """A short one stops decoding for about as long as a full one. So it adds an eighth, or all that wait."""
        if not self.waiting:
            return False
        slots = 0
        pages = sum(_pages_wanted(sequence, _HEADROOM) for sequence in self.running)
        for group in self.waiting:
            if slots >= len(self.running) // _TOP_UP_SHARE:
                break
            wanting = _uncached(group)
            slots += len(wanting)
            pages += _prompt_pages_wanted(group)
            pages += sum(_pages_wanted(sequence, _HEADROOM) for sequence in wanting)
        return not slots or (slots <= len(self.free_slots) and pages <= len(self.free_pages))

    def _fitting(self, group: SequenceGroup, sequences: list[Sequence], reserved: int) -> list[Sequence]:
        free = len(self.free_pages) - reserved - _prompt_pages_wanted(group)
        fitting = []
        for sequence in sequences[: len(self.free_slots)]:
            free -= _pages_wanted(sequence, _HEADROOM)
            if free >= 0:
                fitting.append(sequence)
        return fitting

    def schedule_decode(self, width: int = 1) -> int:
        """Give every running sequence pages for some tokens, and say how many. A pass may draw up to `width`.

        Where pages are too few, so are the steps. Then sequences between turns are preempted, and then the newest.
        """
        self._just_extended = False
        steps = _EPISODE_STEPS if any(group.multi_turn for group in self.groups.values()) else self._steps
        steps = min(steps, self.limits.decode_steps, _LATE_STEPS if self.limits.overlapped else MOST_STEPS)
        if width > 1:
            steps = width * min(steps, DRAFTED_PASSES)
        if not self._has_pages_for(steps):
            steps = min(steps, FEWEST_STEPS)
            while not self._has_pages_for(steps):
                self.preempt(self.paused[0] if self.paused else (self.extended or self.running)[-1])
        for sequence in self.running:
            self._grow(sequence.pages, len(sequence) + min(steps, sequence.remaining))
        return min(steps, max(sequence.remaining for sequence in self.running))

    def note_decoded(self, steps: int) -> None:
        """The steps between two decisions grow while no row ends, and a little as turns prove long."""
        self._decoded += steps
        fewest = max(FEWEST_STEPS, min(_LATE_STEPS, self._decoded // 8))
        self._steps = max(fewest, 3 * steps) if all(sequence.remaining for sequence in self.running) else fewest

    def _has_pages_for(self, steps: int) -> bool:
        return sum(_pages_wanted(sequence, steps) for sequence in self.running) <= len(self.free_pages)
