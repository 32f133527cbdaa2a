"""The pages of a PDF as images."""

import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import IO, Any

from PIL import Image

DPI = 144
MAX_PAGE_PIXELS = 2**22  # a poster, or a scan that gives its pixels as points, is drawn smaller
_LOCK = threading.Lock()  # PDFium may be called by one thread at a time


def is_pdf(file: IO[bytes]) -> bool:
    """Viewers allow a few stray bytes before the mark."""
    start = file.read(1024)
    file.seek(0)
    return b"%PDF-" in start and not start.startswith((b"\x89PNG", b"\xff\xd8"))


@contextmanager
def _document(file: IO[bytes]) -> Iterator[Any]:
    import pypdfium2  # here, since it takes time and most runs have no PDF

    with _LOCK, closing(pypdfium2.PdfDocument(file)) as document:
        yield document


def count_pages(file: IO[bytes]) -> int:
    with _document(file) as document:
        return len(document)


def render_page(file: IO[bytes], number: int | None, max_pixels: int) -> Image.Image:
    """With what is filled into its forms. Without a `number`, it must have one page."""
    with _document(file) as document:
        if number is None and len(document) > 1:
            raise ValueError("it has several pages, which are read only from a file whose name ends in .pdf")
        document.init_forms()
        page = document[number or 0]
        width, height = page.get_size()
        most = min(MAX_PAGE_PIXELS, max_pixels)
        # Each side is rounded up.
        scale = min(DPI / 72, math.sqrt(most / (width * height)) - 1 / min(width, height))
        return page.render(scale=scale).to_pil().convert("RGB")
