"""The teacher's side of distillation: whether it can teach this student, and how it is shown an episode."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tapetum.config.schema import Config, LoraConfig
from tapetum.data.dataset import PromptDataset
from tapetum.errors import RowError, UserError
from tapetum.model.load import ModelLoader
from tapetum.model.pretrained import Pretrained
from tapetum.rollout.episode import Opening
from tapetum.types import Episode, Group, Problem, Window
from tapetum.utils.device import beside_gpu


def teacher_config(config: Config) -> Config:
    """The run's, with the teacher for its model. A prompt that the student could take is never too long."""
    model = {
        "path": config.teacher.path,
        "processor": config.teacher.processor,
        "lora": LoraConfig(),
        "train_vision": False,
        "implementation": "auto",
        "quantize": None,
    }
    return config.with_values(
        {**{f"model.{key}": value for key, value in model.items()}, "data.max_prompt_tokens": 2**31}
    )


def open_teacher(config: Config, student: Pretrained) -> ModelLoader | None:
    if not config.teacher.path:
        return None
    settings = teacher_config(config).model
    try:
        teacher = Pretrained(settings)
    except UserError as error:
        raise UserError(str(error).replace("model.p", "teacher.p")) from error
    _require_same_tokens(student, teacher)
    return ModelLoader(teacher, settings, config.seed, frozen=True)


def _require_same_tokens(student: Pretrained, teacher: Pretrained) -> None:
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


class TeacherViews:
    """Renders episodes by the teacher's template and processor. The sampled ids stay as they are."""

    def __init__(self, dataset: PromptDataset, threads: int) -> None:
        self.dataset = dataset
        self.builder = dataset.builder
        self.threads = max(1, threads)

    def add_to(self, groups: Sequence[Group]) -> None:
        with ThreadPoolExecutor(self.threads, initializer=beside_gpu()) as pool:
            list(pool.map(self._add_to, groups))

    def _add_to(self, group: Group) -> None:
        prompts: dict[int | None, Problem] = {}
        try:
            for episode in group.episodes:
                if episode.reward is not None:
                    opening = episode.transcript.shown[0] if episode.transcript else None
                    if id(opening) not in prompts:
                        prompts[id(opening)] = self._prompt(group.problem, opening)
                    episode.for_teacher = Window(prompts[id(opening)], self._turns(episode))
        except RowError as error:
            raise UserError(
                f"teacher.path: it cannot be shown {self.dataset.where(group.problem.row)}: {error}"
            ) from None

    def _prompt(self, problem: Problem, opening: Opening | None) -> Problem:
        builder = self.builder
        if opening is None:
            return replace(builder(problem.row, problem.source[0]), table=problem.table)
        builder.vet_media(opening.media)
        text = builder.template.render(opening.messages, opening.tools)
        return Problem(problem.row, builder.tokenize(builder.with_media(text, opening.media, math.inf)), problem.task)

    def _turns(self, episode: Episode) -> Episode:
        builder = self.builder
        segments = list(episode.segments)
        for number, (messages, media) in enumerate(episode.transcript.shown[1:] if episode.transcript else ()):
            builder.vet_media(media)
            text = builder.continuation(messages, segments[2 * number])
            segments[2 * number + 1] = builder.tokenize(builder.with_media(text, media, math.inf))
        return Episode(segments)
