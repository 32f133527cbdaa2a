"""Groups as the lines of `rollouts/` and `evaluations/`."""

from collections.abc import Callable
from typing import Any

from tapetum.types import Episode, Group

WriteImage = Callable[[bytes], str]  # takes a thumbnail, and gives its name


def unicode(text: Any) -> str | None:
    """JSON in UTF-8 cannot hold half of a surrogate pair."""
    return None if text is None else str(text).encode(errors="replace").decode()


def group_record(group: Group, write_image: WriteImage | None) -> dict[str, Any]:
    problem = group.problem
    task = problem.task
    return {
        "row": problem.row if task.set_row is None else task.set_row,
        **({} if task.set_name is None else {"set": task.set_name}),
        "prompt": problem.text,
        "answer": unicode(task.answer),
        "images": list(map(write_image, problem.thumbnails)) if write_image else [],
        "image_sizes": [image.size for image in task.images],
        "box_extents": [image.extent for image in task.images],
        "prompt_ids": problem.prompt.ids.tolist(),
        "completions": [_episode_record(episode, write_image) for episode in group.episodes],
    }


def evaluation_record(group: Group, write_image: WriteImage | None) -> dict[str, Any]:
    """The first completion is the greedy one. Ids are left out, since nothing is trained on them."""
    record = group_record(group, write_image)
    del record["prompt_ids"]
    for episode, completion in zip(group.episodes, record["completions"], strict=True):
        for key in ("ids", "logprobs", "mask", "prompt_ids", "advantage"):
            completion.pop(key, None)
        completion |= {"tokens": episode.length, "greedy": episode is group.episodes[0]}
    return record


def _episode_record(episode: Episode, write_image: WriteImage | None) -> dict[str, Any]:
    record = {"ids": episode.ids.tolist(), "text": episode.text}
    if episode.version < 0:  # a reply from the data
        return {**record, "mask": episode.mask.astype(int).tolist()}
    record |= {
        "logprobs": episode.logprobs.tolist(),
        "reward": episode.reward,
        "scores": {unicode(name): value for name, value in episode.scores.items()},
        "advantage": episode.advantage,
        "truncated": episode.truncated,
        "version": episode.version,
        "error": unicode(episode.error),
    }
    if episode.versions.max() > episode.version:
        record["versions"] = episode.versions.tolist()
    if episode.teacher_logprobs is not None:
        record["teacher_logprobs"] = episode.teacher_logprobs.tolist()
    if episode.transcript is not None:
        record["mask"] = episode.mask.astype(int).tolist()
        record["turns"] = [
            {**turn, "images": list(map(write_image, turn["images"])) if write_image else []}
            for turn in episode.transcript.turns
        ]
        if episode.windows and (own := episode.windows[0].problem) is not None:  # its reset differed from the others'
            record["prompt_ids"] = own.prompt.ids.tolist()
    return record
