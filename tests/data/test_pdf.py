"""PDFs wherever images are."""

import base64

import numpy as np
import pytest
from PIL import Image
from support import assemble, build_problems, encoded, write_lines

from tapetum.data.images import load_image
from tapetum.data.pdf import MAX_PAGE_PIXELS
from tapetum.errors import RowError

COLOURS = [(255, 0, 0), (0, 0, 255)]
PAGES = [Image.new("RGB", (50, 40), colour) for colour in COLOURS]
PDF = encoded(PAGES[0], "PDF", save_all=True, append_images=PAGES[1:])


def one_page(page, catalog=""):
    return (
        f"%PDF-1.7\n1 0 obj<</Type/Catalog/Pages 2 0 R{catalog}>>endobj\n"
        "2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
        f"3 0 obj<</Type/Page/Parent 2 0 R{page}>>endobj\n"
        "4 0 obj<</Type/Annot/Subtype/Widget/FT/Tx/T(total)/V(1234.50)"
        "/Rect[10 10 190 40]/DA(/Helv 20 Tf 0 g)/F 4>>endobj\n"
        "trailer<</Root 1 0 R>>"
    ).encode()


def test_a_page_is_an_image_however_the_row_holds_the_file(checkpoint, tmp_path):
    (tmp_path / "Scan.PDF").write_bytes(PDF)
    text = base64.b64encode(PDF).decode()
    rows = [
        {"problem": "Read <image>.", "images": ["Scan.PDF"]},
        {"problem": "Read it.", "pdf": "Scan.PDF"},
        {"problem": "Read it.", "image": text},
        {"problem": "Read it.", "image": f"data:application/pdf;base64,{text}"},
    ]
    problems = build_problems(assemble(checkpoint(), write_lines(tmp_path / "rows.jsonl", rows)))
    problems += build_problems(assemble(checkpoint(), [{"problem": "Read it.", "image": {"bytes": PDF}}]))
    for problem in problems:
        pages = [image.open() for image in problem.task.images]
        assert [page.size for page in pages] == [(100, 80)] * 2 and len(problem.prompt.media) == 2
        np.testing.assert_allclose([page.getpixel((50, 40)) for page in pages], COLOURS, atol=2)


def test_a_page_is_drawn_as_a_viewer_shows_it():
    form = one_page("/MediaBox[0 0 200 50]/Annots[4 0 R]", "/AcroForm<</Fields[4 0 R]/NeedAppearances true>>")
    assert np.asarray(load_image(form, [], 10**6)).min() < 50
    turned = load_image(one_page("/MediaBox[0 0 200 50]/Rotate 90"), [], 10**6)
    assert turned.size == (100, 400) and np.asarray(turned).min() == 255


@pytest.mark.parametrize("most", [10**8, 10**4])
def test_a_huge_page_is_drawn_smaller(most):
    page = load_image(one_page("/MediaBox[0 0 14400 9000]"), [], most)
    assert 0.9 < page.width * page.height / min(most, MAX_PAGE_PIXELS) <= 1


def test_a_broken_file_is_a_bad_row_and_no_page_is_dropped_unsaid():
    with pytest.raises(RowError, match="Failed to load document"):
        load_image(PDF[:40], [], 10**6)
    with pytest.raises(RowError, match="several pages"):
        load_image(PDF, [], 10**6)


def test_a_column_that_only_names_a_rows_source_is_left_alone(checkpoint, tmp_path):
    (tmp_path / "there.pdf").write_bytes(PDF)
    PAGES[0].save(tmp_path / "page.png")
    rows = [
        {"problem": "What?", "source": "gone.pdf"},
        {"problem": "What?", "image": "page.png", "source": "there.pdf"},
    ]
    problems = build_problems(assemble(checkpoint(), write_lines(tmp_path / "rows.jsonl", rows)))
    assert [len(problem.prompt.media) for problem in problems] == [0, 1]
    with pytest.raises(AssertionError, match="the column source seems to hold media"):
        build_problems(
            assemble(checkpoint(), write_lines(tmp_path / "rows.jsonl", [{**rows[0], "source": "there.pdf"}]))
        )
