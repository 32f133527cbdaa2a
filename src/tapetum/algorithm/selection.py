"""Scored groups into the samples of an update."""

from collections.abc import Sequence
from dataclasses import replace

from tapetum.config.schema import LOSSES, Config
from tapetum.types import Group, Minibatch, Sample


def counted(group: Group, config: Config) -> list[int]:
    """The numbers of its episodes that are in the loss's denominator."""
    masks = config.algorithm.mask_truncated
    pairs = enumerate(zip(group.episodes, group.verdicts, strict=True))
    return [
        number
        for number, (episode, verdict) in pairs
        if verdict.score is not None and not (masks and episode.truncated)
    ]


def minibatches(groups: Sequence[Group], config: Config) -> list[Minibatch]:
    """One for each of `algorithm.updates`. Where none has a gradient, one sample still runs, to check the sampler."""
    count = min(config.algorithm.updates, len(groups))
    shares = [groups[len(groups) * part // count : len(groups) * (part + 1) // count] for part in range(count)]
    result = [minibatch(share, config) for share in shares]
    if not any(samples for samples, _ in result):
        sample = Sample.of(groups[0].episodes[0].windows[0], weight=0.0)
        result[0] = Minibatch([replace(sample, teacher_logprobs=sample.logprobs)], 1)
    return result


def minibatch(groups: Sequence[Group], config: Config) -> Minibatch:
    """Episodes that are not run, such as a tied group's, count in the denominator too."""
    lengths = [group.episodes[number].length for group in groups for number in counted(group, config)]
    denominators = {"token": sum(lengths), "sequence": len(lengths), "constant": len(lengths) * config.longest_episode}
    samples = [sample for group in groups for sample in _samples(group, config)]
    return Minibatch(samples, denominators[config.algorithm.averaging])


def _samples(group: Group, config: Config) -> list[Sample]:
    """An episode without advantage has no gradient, unless another term gives it one, as a custom loss may.

    Equal samples have equal gradients, so one runs for all. A custom loss could tell them apart.
    """
    algorithm = config.algorithm
    custom = algorithm.loss not in LOSSES
    every = custom or algorithm.kl or algorithm.entropy or config.teacher.path
    merged: dict[object, Sample] = {}
    for number in counted(group, config):
        episode = group.episodes[number]
        weight = 1 / episode.length if algorithm.averaging == "sequence" else 1.0
        taught = group.teacher_logprobs[number] if group.teacher_logprobs else None
        advantages = group.token_advantages(number)
        for window in episode.windows:
            own = episode.places(window)
            if not every and not advantages[own].any():
                continue
            taught_here = None if taught is None else taught[own]
            sample = Sample.of(window, advantages[own], weight=weight, teacher_logprobs=taught_here)
            same = id(sample.prompt), sample.tokens.content, sample.mask.tobytes(), episode.sampled.versions.tobytes()
            key = sample if custom or len(episode.windows) > 1 else (*same, sample.advantages.tobytes())
            merged[key] = replace(merged[key], copies=merged[key].copies + 1) if key in merged else sample
    return list(merged.values())
