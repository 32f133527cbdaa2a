"""A line of `rollouts/` or `evaluations/`, cut down to what the page shows."""

import re
from typing import Any

from tapetum.rewards.graders.boxes import Box, given_boxes, true_boxes

Record = dict[str, Any]
_SHOWN = ("preference", "text", "reward", "scores", "advantage", "truncated", "error", "turns", "greedy")
_NAMES_A_BOX = re.compile(r"bbox|box_2d|box_start|<box>")
_MOST_BOXES = 100


def shown_group(group: Record, answer_in_pixels: bool) -> Record:
    shown: dict[str, Any] = {key: group[key] for key in ("row", "set", "prompt", "answer", "images") if key in group}
    shown["completions"] = [
        {
            **{key: completion[key] for key in _SHOWN if key in completion},
            "tokens": completion.get("tokens") or sum(completion.get("mask", ())) or len(completion.get("ids", ())),
        }
        for completion in group["completions"]
    ]
    if group["images"] and group.get("box_extents"):
        extent = group["box_extents"][0]
        truth = _answer_boxes(group["answer"])
        shown["boxes"] = _as_shares(truth, group["image_sizes"][0] if answer_in_pixels else extent)
        for completion in shown["completions"]:
            if truth or _NAMES_A_BOX.search(completion["text"]):
                completion["boxes"] = _as_shares(given_boxes(completion["text"], len(truth)), extent)
    return shown


def image_names(groups: list[Record]) -> set[str]:
    turns = [turn for group in groups for completion in group["completions"] for turn in completion.get("turns") or ()]
    return {name for shown in (*groups, *turns) for name in shown["images"]}


def _answer_boxes(answer: str | None) -> list[Box]:
    try:
        return [box for box in true_boxes(answer or "") if box[0] < box[2] and box[1] < box[3]]
    except ValueError:  # most answers are not boxes
        return []


def _as_shares(boxes: list[Box], size: list[int]) -> list[Box]:
    """Of the image's width and height. A box that runs off the image is cut at its edge."""
    return [
        [round(min(max(value / side, 0), 1), 4) for value, side in zip(box, size * 2, strict=True)]
        for box in boxes[:_MOST_BOXES]
    ]
