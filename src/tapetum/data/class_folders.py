"""Images that are labelled by the folders that they lie in."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from tapetum.data.splits import SPLIT_NAMES, choose_split
from tapetum.errors import UserError

_NO_CLASS = {"image", "images", "img", "imgs", "jpegimages"}  # as in the layouts of YOLO, VOC and Tiny ImageNet


def labelled_images(folder: Path, images: list[Path], split: str, key: str) -> tuple[Path, list[dict[str, Any]]]:
    """The folder of the classes, and its rows. Classes take turns, so that the first rows hold each in proportion."""
    folder, names = _in_split(folder, [image.relative_to(folder) for image in images], split, key)
    by_class: dict[str | None, list[Path]] = defaultdict(list)
    for name in names:
        labels = _named_folders(name)
        if len(labels) > 1:
            raise UserError(
                f"{key}: the class of {folder / name} could be {labels[0]} or {labels[-1]}. Name the folder whose own "
                "folders are the classes, or list the images in a JSONL file."
            )
        by_class[labels[0] if labels else None].append(name)
    placed = [
        ((number + 0.5) / len(own), {"image": name.as_posix(), "label": label})
        for label, own in by_class.items()
        for number, name in enumerate(own)
    ]
    return folder, [row for _, row in sorted(placed, key=lambda one: one[0])]


def _named_folders(name: Path) -> list[str]:
    return [part for part in name.parent.parts if part.lower() not in _NO_CLASS]


def _in_split(folder: Path, names: list[Path], split: str, key: str) -> tuple[Path, list[Path]]:
    """Go down into the split, and through the folders that an archive wraps around everything."""
    is_chosen = False
    while True:
        tops = {name.parts[0].lower(): name.parts[0] for name in names}
        is_flat = not any(_named_folders(Path(*name.parts[1:])) for name in names)
        is_wrapper = len(tops) == 1 and not is_flat
        if split:
            has_splits = split.lower() in tops or not is_wrapper
        else:  # beside bus and car, train is a class
            others = {name.parts[0].lower() for name in names if name.parent.parts} - SPLIT_NAMES
            is_a_class = is_flat and len(others) > 1 and len(tops.keys() & SPLIT_NAMES) == 1
            has_splits = bool(tops.keys() & SPLIT_NAMES) and not is_a_class
        if has_splits and not is_chosen:
            top = tops[choose_split(sorted(tops), split.lower(), str(folder), key)]
            is_chosen = True
        elif is_wrapper:
            (top,) = tops.values()
        else:
            return folder, names
        folder, names = folder / top, [name.relative_to(top) for name in names if name.parts[0] == top]
