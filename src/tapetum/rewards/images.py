"""Files for the images that are stored inside a row."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tapetum.types import Task


@contextmanager
def with_image_files(task: Task, wanted: bool, parent: str | None) -> Iterator[Task]:
    """Images that are stored inside the row get a file for as long as it is scored."""
    if not wanted or all(isinstance(image.stored, str) for image in task.images):
        yield task
        return
    with tempfile.TemporaryDirectory(prefix=".tapetum-", dir=parent) as folder:
        images = []
        for number, image in enumerate(task.images):
            path = Path(folder, f"{number}.png")
            if isinstance(image.stored, bytes):
                path = path.with_suffix(".jpg" if image.stored.startswith(b"\xff\xd8") else ".png")
                path.write_bytes(image.stored)
            elif image.stored is None:
                image.open().save(path, compress_level=0)
            images.append(image if isinstance(image.stored, str) else replace(image, stored=str(path)))
        yield replace(task, images=tuple(images))
