"""The teacher's side of distillation: whether it can teach this student, and how it is shown an episode."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tapetum.data.dataset import PromptDataset
from tapetum.data.prompts import PromptBuilder
from tapetum.errors import RowError, UserError
from tapetum.learn.learner import Learner
from tapetum.model.files.pretrained import Pretrained
from tapetum.rollout.rendering import Shown, after_row, render_observation
from tapetum.types import Group, Sample, Segment, Window


def require_same_tokens(student: Pretrained, teacher: Pretrained) -> None:
    """The teacher scores the student's ids, so each one that can be sampled has to mean the same to it."""
    ours, theirs = (
        {index: token for token, index in model.tokenizer.get_vocab().items()} for model in (student, teacher)
    )
    for index in teacher.banned:
        theirs.pop(index, None)
    differing = sorted(index for index in ours.keys() - set(student.banned) if ours[index] != theirs.get(index))
    if differing:
        examples = "; ".join(f"id {i} is {ours[i]!r} to the student and {theirs.get(i)!r} to it" for i in differing[:3])
        raise UserError(f"teacher.path: {len(differing)} of the student's tokens differ from the teacher's: {examples}")
    ends = [
        f"{model.tokenizer.eos_token} (stops on {', '.join(str(ours.get(i, i)) for i in sorted(model.stops))})"
        for model in (student, teacher)
    ]
    if ends[0] != ends[1]:
        raise UserError(
            f"teacher.path: the student's end token is {ends[0]}, and the teacher's is {ends[1]}. The student would be "
            "punished for stopping. Give both the same eos_token and generation_config.json."
        )


async def teacher_samples(rows: PromptDataset, group: Group, numbers: list[int]) -> dict[int, Sample]:
    """Those episodes as the teacher's template and processor show them. The sampled ids stay as they are."""
    prompts: dict[int, Segment] = {}
    samples = {}
    try:
        for number in numbers:
            episode = group.episodes[number]
            opening, *observations = episode.transcript.shown if episode.transcript else [None]
            if id(opening) not in prompts:
                prompts[id(opening)] = await _prompt(rows, group.problem.row, opening)
            segments = list(episode.segments)
            for place, shown in zip(range(1, len(segments), 2), observations, strict=True):
                found = await rows.preprocess(render_observation, shown, int(segments[place - 1].ids[-1]), math.inf)
                assert found is not None
                segments[place] = found[1]
            samples[number] = Sample.of(Window(prompts[id(opening)], tuple(segments)))
    except RowError as error:
        raise UserError(f"teacher.path: it cannot be shown {rows.where(group.problem.row)}: {error}") from None
    return samples


async def _prompt(rows: PromptDataset, row: int, opening: Shown | None) -> Segment:
    if opening is not None:
        return await rows.preprocess(_render_opening, after_row(rows.row(row), opening))
    if isinstance(built := await rows.build(row), RowError):
        raise UserError(f"teacher.path: it cannot be shown {built}")
    return built.prompt


def _render_opening(builder: PromptBuilder, opening: Shown) -> Segment:
    builder.vet_media(opening.media)
    text = builder.template.with_variables(opening.variables).render(opening.messages, opening.tools)
    return builder.tokenize(builder.with_media(text, opening.media, math.inf))


def with_teacher_logprobs(groups: Sequence[Group], shown: Sequence[dict[int, Sample]], learner: Learner) -> list[Group]:
    """Equal episodes run once."""
    distinct = {(id(sample.prompt), sample.tokens.content): sample for own in shown for sample in own.values()}
    scores = dict(zip(distinct, learner.logprobs(list(distinct.values()), "teacher") if distinct else (), strict=True))
    result = []
    for group, own in zip(groups, shown, strict=True):
        found = {number: scores[id(sample.prompt), sample.tokens.content] for number, sample in own.items()}
        result.append(replace(group, teacher_logprobs=list(map(found.get, range(len(group.episodes))))))
    return result
