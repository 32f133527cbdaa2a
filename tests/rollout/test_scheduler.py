"""The scheduler alone. A few lines stand in for the runner, and no model is involved."""

import random

import pytest

from tapetum.errors import UserError
from tapetum.kernels.types import PAGE
from tapetum.rollout.engine import Request, SamplingParams
from tapetum.rollout.native.scheduler import Limits, Scheduler
from tapetum.rollout.sequence import SequenceGroup
from tapetum.types import Segment


def scheduler_with(pages, sequences=64, **limits):
    return Scheduler(Limits(1, 0, pages, pages, sequences, limits.pop("prefill_tokens", 4096), **limits))


def group(prompt, limits, multi_turn=False):
    request = Request(Segment.text([0] * prompt), (0,), SamplingParams(len(limits), max(limits)), limits, multi_turn)
    return SequenceGroup(request, str)


def step(scheduler):
    """Gives what ran, and the sequences whose turns ended."""
    if (size := scheduler.size_wanted()) != (scheduler.pages, scheduler.slots):
        scheduler.resize(*size)
    if chosen := scheduler.schedule_extend():
        kind, tokens = "extend", 1
    elif chosen := scheduler.schedule_prefill():
        kind, tokens = "prefill", 1
    else:
        kind, tokens = "decode", scheduler.schedule_decode()
        chosen = scheduler.running
    for sequence in chosen:
        sequence.append([1] * tokens, [0.0] * tokens, 0, frozenset())
    assert_consistent(scheduler)
    ended = [sequence for sequence in scheduler.running if not sequence.remaining]
    for sequence in ended:
        scheduler.end_turn(sequence)
    return kind, ended


def assert_consistent(scheduler):
    owners = [*scheduler.groups.values(), *scheduler.sequences]
    pages = [page for owner in owners for page in owner.pages] + scheduler.free_pages
    assert (
        sorted(pages) == list(range(1, scheduler.pages + 1)) and scheduler.cache_bytes <= scheduler.limits.cache_bytes
    )
    slots = [sequence.slot for sequence in scheduler.sequences if sequence.slot] + scheduler.free_slots
    assert sorted(slots) == list(range(1, scheduler.slots + 1))
    for sequence in scheduler.running:  # its last token is not in the cache yet
        assert len(sequence.pages) * PAGE >= len(sequence) - 1
        assert len(sequence.group.pages) * PAGE >= len(sequence.group.prompt)


@pytest.mark.parametrize("seed", range(20))
def test_every_turn_ends_and_no_page_is_lost_or_shared(seed):
    rng = random.Random(seed)
    scheduler = scheduler_with(rng.choice([24, 60, 1000]), rng.choice([3, 64]), decode_steps=rng.choice([1, 256]))
    unsent = [
        group(rng.randint(1, 300), [rng.randint(1, 200) for _ in range(rng.randint(1, 5))], rng.random() < 0.5)
        for _ in range(8)
    ]
    expected = sum(one.size * (3 if one.multi_turn else 1) for one in unsent)
    turns = 0
    while unsent or scheduler.busy:
        if unsent and (not scheduler.busy or rng.random() < 0.3):
            scheduler.add(unsent.pop())
        for sequence in step(scheduler)[1]:
            turns += 1
            assert len(sequence.ids) == sequence.limit
            if sequence.group.multi_turn and len(sequence.history) < 4:
                sequence.observe(Segment.text([0] * rng.randint(1, 100)), rng.randint(1, 200))
                scheduler.resume(sequence)
            elif sequence.group.multi_turn:
                scheduler.remove(sequence)
    assert turns == expected and not scheduler.groups and len(scheduler.free_pages) == scheduler.pages


def test_a_groups_prompt_is_held_once_and_leaves_with_its_last_sequence():
    scheduler = scheduler_with(100)
    scheduler.add(shared := group(10 * PAGE, [1, 1, 3]))
    assert step(scheduler)[0] == "prefill" and len(shared.pages) == 10
    assert [step(scheduler)[0] for _ in range(2)] == ["decode"] * 2 and not shared.pages


def test_a_prefill_keeps_to_its_tokens():
    scheduler = scheduler_with(100, prefill_tokens=250)
    for _ in range(5):
        scheduler.add(group(100, [9]))
    assert [(step(scheduler)[0], len(scheduler.running)) for _ in range(4)] == [
        ("prefill", 2), ("prefill", 4), ("prefill", 5), ("decode", 5),
    ]  # fmt: skip


def test_the_newest_is_preempted_and_goes_on_from_its_tokens():
    scheduler = scheduler_with(7)
    scheduler.add(both := group(1, [4 * PAGE] * 2))
    first, second = both.sequences.values()
    while not scheduler.preemptions:
        step(scheduler)
    assert scheduler.running == [first] and not second.pages and len(second) > 2 * PAGE
    while scheduler.busy:
        step(scheduler)
    assert scheduler.preemptions == 1 and len(second) == 4 * PAGE


def test_a_request_that_can_never_fit_is_refused():
    scheduler = scheduler_with(3)
    scheduler.add(group(2 * PAGE, [2 * PAGE]))
    with pytest.raises(UserError, match=r"Raise rollout\.cache_gib"):
        step(scheduler)
