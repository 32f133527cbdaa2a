"""Files for the images that are stored inside a row. A reward worker writes them, on whichever machine it is."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from tapetum.types import RowImage, Task

_folders: list[tempfile.TemporaryDirectory[str]] = []  # in a worker, those of the call under way


class _FileToBe:
    """It is unpickled as the path of a new file."""

    def __init__(self, image: RowImage) -> None:
        self.image = image

    def __reduce__(self) -> tuple[Any, ...]:
        return _written, (self.image.stored or self.image.open,)


def _written(image: Any) -> str:
    """From a file's bytes, or a function that gives a PIL image."""
    _folders.append(tempfile.TemporaryDirectory(prefix="tapetum-"))
    path = Path(_folders[-1].name, "image.png")
    if isinstance(image, bytes):
        path = path.with_suffix(".jpg" if image.startswith(b"\xff\xd8") else ".png")
        path.write_bytes(image)
    else:
        image().save(path, compress_level=0)
    return str(path)


def with_image_files(task: Task) -> Task:
    """For sending to a worker, in which each image's `stored` is then a path."""
    stored: list[Any] = [image.stored if isinstance(image.stored, str) else _FileToBe(image) for image in task.images]
    return replace(
        task, images=tuple(replace(image, stored=file) for image, file in zip(task.images, stored, strict=True))
    )


def remove_image_files() -> None:
    while _folders:
        _folders.pop().cleanup()
