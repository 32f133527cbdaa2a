"""`report.html` in Chromium."""

import json
import shutil
from itertools import pairwise

import pytest
from playwright.sync_api import sync_playwright
from support import encoded, noise, write_lines

import tapetum
from tapetum.run import report

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
HOSTILE = '</script><script>document.title="x"</script><img src=x onerror="document.title=1"><!-- \u2028 &amp;'
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")


def write_run(folder, steps):
    def group(row, *completions):
        filled = [
            {"ids": [1], "text": text, "reward": reward, "advantage": 0, "truncated": cut, "error": None}
            for text, reward, cut in completions
        ]
        return {"row": row, "prompt": HOSTILE, "answer": HOSTILE, "images": ["images/a.jpg"], "completions": filled}

    (folder / "rollouts/images").mkdir(parents=True)
    (folder / "rollouts/images/a.jpg").write_bytes(encoded(noise(0), "JPEG"))
    (folder / "run.json").write_text('{"format": 1}')
    write_lines(
        folder / "metrics.jsonl",
        [{"step": s, "reward": s / steps, "loss": None, HOSTILE: 1} for s in range(1, steps + 1)],
    )
    for step in range(1, steps + 1):
        groups = [
            group(0, ("low", 0, False), (HOSTILE, 1, False), ("lost", None, False)),
            group(1, (f"same {step}", 1, False), (f"same {step}", 1, False)),
            group(2, ("cut " * 200, 0, True), ("whole", 1, False)),
        ]
        write_lines(folder / f"rollouts/step-{step:06}.jsonl", groups)
    return tapetum.report(folder)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=CHROMIUM).new_page(offline=True), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
        yield page
        assert not problems


def test_groups_are_ranked_filtered_and_only_ever_text(page, tmp_path):
    page.goto(write_run(tmp_path / "run", 3).as_uri())
    page.click("summary")
    assert page.title() == "run · tapetum" and page.locator("img").count() == 3
    assert page.evaluate("document.images[0].naturalWidth") == 64
    assert page.locator("article").first.locator("pre").all_text_contents() == [HOSTILE, HOSTILE, "low", "lost"]
    assert page.locator("#other-charts b").first.text_content() == HOSTILE
    for choice, row in (("failed", 0), ("truncated", 2), ("tied", 1)):
        page.select_option("#filter", choice)
        assert page.locator("article").count() == 1 and f"step 3, row {row}" in page.text_content("article")
    page.fill("#step", "0")
    assert "same 1" in page.text_content("article") and "2 times" in page.text_content("article")
    page.check("#every")
    assert page.locator("article").count() == 3


def test_an_episode_is_shown_turn_by_turn_with_its_images(page, tmp_path):
    run = write_run(tmp_path / "run", 1).parent
    (run / "rollouts/images/b.jpg").write_bytes(encoded(noise(1, (48, 48)), "JPEG"))
    group = json.loads((run / "rollouts/step-000001.jsonl").read_text().splitlines()[0])
    turns = [("assistant", "left", [], 0.5), ("user", HOSTILE, ["images/b.jpg"], None), ("assistant", "7", [], 1)]
    turns = [dict(zip(("role", "text", "images", "reward"), turn, strict=True)) for turn in turns]
    group["completions"] = [{**group["completions"][0], "ids": [1, 2, 3], "mask": [1, 0, 1], "turns": turns}]
    write_lines(run / "rollouts/step-000001.jsonl", [group])
    page.goto(tapetum.report(run).as_uri())
    assert page.locator(".turn pre").all_text_contents() == ["left", HOSTILE, "7"]
    assert page.evaluate("document.querySelector('.turn img').naturalWidth") == 48
    assert all(text in page.text_content(".completion") for text in ("assistant, reward 0.5", "2 tokens"))


def test_a_long_run_stays_small_and_says_what_it_leaves_out(page, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_BYTES", 200_000)
    path = write_run(tmp_path / "run", 1000)
    page.goto(path.as_uri())
    steps = json.loads(page.text_content("#run"))["steps"]
    assert path.stat().st_size < 500_000 and (steps[0], steps[-1]) == (1, 1000)
    assert max(b - a for a, b in pairwise(steps)) <= 16
    assert f"holds {len(steps)} of 1000 steps" in page.text_content("#count")
    assert len(page.get_attribute("polyline", "points").split()) == 1000
    page.check("#every")
    assert page.locator("article").count() == 32
    page.click("#next")
    assert page.locator("article").count() == 64
