"""Episodes of several turns, played straight on an engine, with text and images between the turns."""

import numpy as np
import torch
from oracle import Oracle
from support import assemble, build_problems, noise, scored

from tapetum.rollout.engine import Request, SamplingParams
from tapetum.types import Episode, Group


class Observation:
    """Any rendered row will do as one: the engine sees only ids, positions and pixels."""

    def __init__(self, parts, row):
        self.row = row
        self.segment = build_problems(
            assemble(parts.pretrained.name, [row], **{"model.dtype": parts.config.model.dtype})
        )[0].prompt


def observations(parts):
    rows = [{"problem": "Go on, and on, with enough text to spill over into the next page of the cache."}]
    if parts.spec.family.tower:
        rows += [{"problem": "Look: <image>", "images": [noise(seed, (96, 64))]} for seed in (20, 21)]
    return [Observation(parts, row) for row in rows]


def play(parts, engine, limits=(3, 7, 1), turns=(3, 1, 2), between_steps=lambda: None):
    """One more row joins at every step. Gives the scored groups, and the observations that each episode saw."""
    available = observations(parts)
    params = SamplingParams(len(limits), max(limits), parts.config.rollout.temperature)
    unsent = [Request(problem, (0, problem.row), params, limits, multi_turn=True) for problem in build_problems(parts)]
    groups = {request.id: Group(request.problem, [Episode([]) for _ in limits]) for request in unsent}
    seen = {episode: [] for group in groups.values() for episode in group.episodes}
    while unsent or engine.busy:
        if unsent:
            engine.submit(unsent.pop(0))
        for turn in engine.step():
            group = groups[turn.sequence.request]
            episode = group.episodes[turn.sequence.number]
            episode.segments.append(turn.segment)
            episode.routes = turn.routes
            group.routes = turn.prompt_routes
            if len(seen[episode]) + 1 == turns[turn.sequence.number]:
                engine.release(turn.sequence)
                continue
            observation = available[(group.problem.row + turn.sequence.number + len(seen[episode])) % len(available)]
            seen[episode].append(observation.row)
            episode.segments.append(observation.segment)
            engine.extend(turn.sequence, observation.segment, limits[turn.sequence.number] + 1)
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
