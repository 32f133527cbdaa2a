"""Built-in rewards, in verl's convention."""

from collections.abc import Callable, Sequence
from typing import Any

from tapetum.chat.formats import GLM
from tapetum.chat.thoughts import with_think_tags
from tapetum.errors import brief
from tapetum.interop.cells import parse_structure
from tapetum.rewards.graders.answers import accepted_answers, final_answer, folded, last_boxed
from tapetum.rewards.graders.boxes import given_boxes, matched_iou, true_boxes
from tapetum.rewards.graders.choices import chosen_letter
from tapetum.rewards.graders.fields import matching_share, read_json
from tapetum.rewards.graders.maths import is_equal
from tapetum.types import Size


def math(solution_str: str, ground_truth: Any) -> float:
    """1 if the response's answer equals the row's."""
    return float(any(is_equal(solution_str, answer) for answer in accepted_answers(ground_truth)))


def exact_match(solution_str: str, ground_truth: Any) -> float:
    """1 if the final answer is the row's, apart from letter case, spacing and a closing full stop."""

    def normalised(text: str) -> str:
        return folded(final_answer(text).removesuffix(".").removesuffix("。"))

    if isinstance(ground_truth, dict | list) and read_json(solution_str) == ground_truth:
        return 1.0
    return float(normalised(solution_str) in map(normalised, accepted_answers(ground_truth)))


def multiple_choice(solution_str: str, ground_truth: Any) -> float:
    """1 if the response picks the row's letter, and that letter alone."""
    letters = [chosen_letter(answer) for answer in accepted_answers(ground_truth)]
    if None in letters:
        raise ValueError(f"the answer {brief(ground_truth)!r} is not an option's letter")
    return float(chosen_letter(solution_str) in letters)


def think_format(solution_str: str) -> float:
    """1 for thinking closed once by </think>, then a box. A chat template may have opened the tag already."""
    thinking, closed, rest = with_think_tags(solution_str).strip().removeprefix("<think>").partition("</think>")
    return float(
        bool(closed)
        and "<think>" not in thinking
        and "think>" not in rest
        and (last_boxed(rest) is not None or GLM.final_answer[1] in rest)
    )


def box_iou(
    solution_str: str,
    ground_truth: Any,
    image_sizes: Sequence[Size] = (),
    box_extents: Sequence[Size] = (),
    boxes: str = "model",
) -> float:
    """Intersection over union of the response's boxes with the row's, which may be in the first image's pixels."""
    truth = true_boxes(ground_truth)
    given = given_boxes(solution_str, len(truth))
    if boxes == "pixels" and image_sizes:
        whole = (1, 1) if max(map(max, truth)) <= 1 else image_sizes[0]  # such boxes are in fractions of the image
        scales = [size / extent for size, extent in zip(whole, box_extents[0], strict=True)] * 2
        given = [[value * scale for value, scale in zip(box, scales, strict=True)] for box in given]
    return matched_iou(given, truth)


def json_fields(solution_str: str, ground_truth: Any) -> float:
    """The share of fields that match. A missing or a spare one counts against it."""
    truth = parse_structure(ground_truth) if isinstance(ground_truth, str) else ground_truth
    truth = truth if isinstance(truth, dict | list) else read_json(str(ground_truth))
    if truth is None:
        raise ValueError(f"the answer {brief(ground_truth)!r} is not a JSON object or list")
    return matching_share(read_json(solution_str), truth)


WHOLE_ANSWERS = ("exact_match", "json_fields")  # several turns together are never such an answer
BUILT_IN: dict[str, Callable[..., float]] = {
    "math": math,
    "exact_match": exact_match,
    "multiple_choice": multiple_choice,
    "format": think_format,
    "box_iou": box_iou,
    "json_fields": json_fields,
}
