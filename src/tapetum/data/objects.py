"""ms-swift's grounding rows: `<bbox>` and `<ref-object>` in the text, with their values under `objects`."""

import json
import re
from collections.abc import Sequence
from typing import Any

from tapetum.data.cells import cell_named
from tapetum.errors import RowError, brief
from tapetum.types import RowImage

_MARKER = re.compile(r"<bbox>|<ref-object>")


class Objects:
    """Fills the markers in the order of the text. Boxes come out in the coordinates that the model's family writes."""

    def __init__(self, declared: dict[str, Any], images: Sequence[RowImage]) -> None:
        self.declared = declared
        self.images = images
        self._names = iter(declared.get("ref") or ())
        self._boxes = enumerate(declared["bbox"])

    def fill(self, text: str) -> str:
        try:
            return _MARKER.sub(lambda m: self._box(*next(self._boxes)) if m[0] == "<bbox>" else next(self._names), text)
        except (StopIteration, LookupError, TypeError, ValueError):
            raise RowError(
                f"its <bbox> and <ref-object> markers do not match its images and objects: {brief(self.declared)}"
            ) from None

    def _box(self, number: int, box: Sequence[float]) -> str:
        owners = self.declared.get("image_id")
        image = self.images[owners[number] if owners else 0]
        size = {"real": image.size, "norm1": (1, 1)}[self.declared.get("bbox_type") or "real"]
        return json.dumps([round(value * image.extent[axis % 2] / size[axis % 2]) for axis, value in enumerate(box)])


def declared_objects(columns: dict[str, Any], images: Sequence[RowImage]) -> Objects | None:
    cell = cell_named(columns, "objects")
    return Objects(cell, images) if isinstance(cell, dict) and isinstance(cell.get("bbox"), list) else None
