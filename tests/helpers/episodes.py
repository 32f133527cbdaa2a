"""Episodes of several turns, played straight on an engine, with text and images between the turns."""

import asyncio
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from oracle import Oracle
from support import Completion, Sampled, assemble, build_problems, noise, request_for, scored

from tapetum.rollout.engine import SamplingParams


class Observation:
    """Any rendered row will do as one: the engine sees only ids, positions and pixels."""

    def __init__(self, parts, row):
        self.row = row
        self.segment = build_problems(
            assemble(parts.pretrained.name, [row], **{"model.dtype": parts.config.model.dtype})
        )[0].prompt
        self.segment = replace(self.segment, origin=None)


def observations(parts):
    rows = [{"problem": "Go on, and on, with enough text to spill over into the next page of the cache."}]
    if parts.spec.family.tower:
        rows += [{"problem": "Look: <image>", "images": [noise(seed, (96, 64))]} for seed in (20, 21)]
    return [Observation(parts, row) for row in rows]


def play(parts, engine, limits=(3, 7, 1), turns=(3, 1, 2), between_steps=lambda: None):
    """One more row joins at every step. Gives the scored groups, and the observations that each episode saw."""
    available = observations(parts)
    params = SamplingParams(len(limits), max(limits), parts.config.rollout.temperature)
    problems = build_problems(parts)
    unsent = [request_for(problem, (0, problem.row), params, limits, multi_turn=True) for problem in problems]
    groups = {
        request.id: Sampled(problem, [None] * len(limits)) for request, problem in zip(unsent, problems, strict=True)
    }
    segments, rows = defaultdict(list), defaultdict(list)
    seen = {}
    with asyncio.Runner() as runner:
        while unsent or engine.busy:
            if unsent:
                engine.submit(unsent.pop(0))
            for turn in runner.run(engine.step()):
                sequence, group = turn.sequence, groups[turn.sequence.request]
                segments[sequence].append(turn.segment)
                if len(rows[sequence]) + 1 == turns[sequence.number]:
                    engine.release(sequence)
                    completion = Completion.of(group.problem.prompt, segments[sequence], routes=turn.routes)
                    group.episodes[sequence.number] = completion
                    seen[completion] = rows[sequence]
                    continue
                observation = available[(group.problem.row + sequence.number + len(rows[sequence])) % len(available)]
                rows[sequence].append(observation.row)
                segments[sequence].append(observation.segment)
                engine.extend(sequence, observation.segment, limits[sequence.number] + 1)
            between_steps()
    return scored(parts, list(groups.values())), seen


def oracle_logprobs(oracle, row, episode, seen, temperature=1.0):
    """Of the sampled tokens, from one pass over the whole episode."""
    return oracle.logprobs(row, episode.ids, temperature, observed=seen)[episode.mask]


@torch.no_grad()
def assert_turns_match_transformers(parts, engine, bound=1e-4, **options):
    groups, seen = play(parts, engine, **options)
    oracle = Oracle(parts.pretrained.name, parts.device)
    for group in groups:
        row = parts.config.data.train[group.problem.row]
        for episode in group.episodes:
            expected = oracle_logprobs(oracle, row, episode, seen[episode], parts.config.rollout.temperature)
            assert np.abs(episode.logprobs - expected.cpu().numpy()).max() < bound
    return groups
