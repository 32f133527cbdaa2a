"""A file of several pages is as many images."""

import re
from dataclasses import replace

from PIL import Image, ImageSequence

from tapetum.data.pdf import count_pages, is_pdf
from tapetum.data.references import MediaRef, open_cell
from tapetum.errors import RowError

MAX_PAGES = 1000
_PAGED_NAME = re.compile(r"(data:[^,]*,)?(SUkqA|TU0AK|JVBER).*|.*\.(tiff?|pdf)", re.I | re.S)
_PAGED_BYTES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"%PDF-")


def page_numbers(image: Image.Image) -> list[int]:
    """A TIFF may also hold smaller copies of a page, and masks. Its tag 254 marks those."""
    frames = ImageSequence.Iterator(image) if image.format == "TIFF" else ()
    return [frame.tell() for frame in frames if not frame.tag_v2.get(254, 0) & 0b101] or [0]  # type: ignore[attr-defined]


def pages_of(media: MediaRef) -> list[MediaRef]:
    """Only a file of a kind that has pages is opened. What cannot be read is reported when it is decoded."""
    cell = media.cell
    paged = cell.startswith(_PAGED_BYTES) if isinstance(cell, bytes) else _PAGED_NAME.fullmatch(str(cell))
    if media.kind != "image" or not paged:
        return [media]
    try:
        with open_cell(cell, media.folders) as file:
            numbers = range(count_pages(file)) if is_pdf(file) else page_numbers(Image.open(file))
    except Exception:  # each of Pillow's decoders raises its own kinds
        return [media]
    if len(numbers) > MAX_PAGES:
        raise RowError(f"a file has {len(numbers)} pages, and the most is {MAX_PAGES}")
    return [media] if list(numbers) in ([], [0]) else [replace(media, page=number) for number in numbers]
