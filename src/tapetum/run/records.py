"""Groups as the lines of `rollouts/` and `evaluations/`."""

from collections.abc import Callable
from typing import Any

from tapetum.errors import as_text, valid_text
from tapetum.types import Group, Sample, Window

WriteImage = Callable[[bytes], str]  # takes a thumbnail, and gives its name


def group_record(group: Group, write_image: WriteImage | None) -> dict[str, Any]:
    problem = group.problem
    task = problem.task
    return {
        "row": problem.row if task.set_row is None else task.set_row,
        **({} if task.set_name is None else {"set": task.set_name}),
        "prompt": problem.text,
        **({"in_thought": True} if problem.in_thought else {}),
        "answer": None if task.answer is None else valid_text(as_text(task.answer)),
        **({"answer_is_json": True} if isinstance(task.answer, dict | list) else {}),
        "images": list(map(write_image, problem.thumbnails)) if write_image else [],
        "image_sizes": [image.size for image in task.images],
        "box_extents": [image.extent for image in task.images],
        "prompt_ids": problem.prompt.ids.tolist(),
        "completions": [_episode_record(group, number, write_image) for number in range(len(group.episodes))],
    }


def evaluation_record(group: Group, write_image: WriteImage | None) -> dict[str, Any]:
    """The first completion is the greedy one. Ids are left out, since nothing is trained on them."""
    record = group_record(group, write_image)
    del record["prompt_ids"]
    for episode, completion in zip(group.episodes, record["completions"], strict=True):
        for key in ("ids", "logprobs", "mask", "prompt_ids", "advantage", "branches"):
            completion.pop(key, None)
        completion |= {"tokens": episode.length, "greedy": episode is group.episodes[0]}
    return record


def _episode_record(group: Group, number: int, write_image: WriteImage | None) -> dict[str, Any]:
    episode = group.episodes[number]
    record = {"ids": episode.ids.tolist(), "text": episode.text}
    if not group.verdicts:  # a reply from the data
        preference = {"preference": ("chosen", "rejected")[number]} if len(group.episodes) == 2 else {}
        return {**record, "mask": episode.mask.astype(int).tolist(), **preference}
    verdict = group.verdicts[number]
    record |= {
        "logprobs": episode.sampled.logprobs.tolist(),
        "reward": verdict.score,
        "scores": {valid_text(name): value for name, value in verdict.extras.items()},
        "advantage": group.advantages[number] if group.advantages else 0.0,
        "truncated": episode.truncated,
        "version": episode.version,
        "error": verdict.error and valid_text(verdict.error),
    }
    if episode.sampled.versions.max() > episode.version:
        record["versions"] = episode.sampled.versions.tolist()
    if group.teacher_logprobs and (taught := group.teacher_logprobs[number]) is not None:
        record["teacher_logprobs"] = taught.tolist()
    if episode.transcript is not None:
        record["mask"] = episode.mask.astype(int).tolist()
        record["turns"] = [
            {**turn, "images": list(map(write_image, turn["images"])) if write_image else []}
            for turn in episode.transcript.turns
        ]
        sampled = [turn for turn in record["turns"] if turn["role"] == "assistant"]
        for turn, advantage in zip(
            sampled, group.turn_advantages[number] if group.turn_advantages else (), strict=False
        ):
            turn["advantage"] = float(advantage)
        if any("branch" in turn for turn in sampled):
            record["branches"] = list(map(_window_record, episode.windows))
        if episode.windows and (own := episode.windows[0].prompt) is not group.problem.prompt:
            record["prompt_ids"] = own.ids.tolist()  # its reset differed from the others'
    return record


def _window_record(window: Window) -> dict[str, Any]:
    sample = Sample.of(window)
    return {
        "prompt_ids": window.prompt.ids.tolist(),
        "ids": sample.tokens.ids.tolist(),
        "mask": sample.mask.astype(int).tolist(),
        "logprobs": sample.logprobs.tolist(),
    }
