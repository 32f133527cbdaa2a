"""`report.html` in Chromium."""

import json
import shutil
from itertools import pairwise

import pytest
from playwright.sync_api import sync_playwright
from support import encoded, noise, write_lines

import tapetum
from tapetum.cli import main
from tapetum.reporting import write

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
HOSTILE = '</script><script>document.title="x"</script><img src=x onerror="document.title=1"><!-- \u2028 &amp;'
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")


def group(row, *completions, **more):
    filled = [
        {"ids": [1], "text": text, "reward": reward, "advantage": 0, "truncated": "cut" in text, "error": None}
        for text, reward in completions
    ]
    return {"row": row, "prompt": HOSTILE, "answer": HOSTILE, "images": ["images/a.jpg"], "completions": filled, **more}


def write_run(folder, steps, settings="", **metrics):
    """Row 3 is never right, and row 4 only at step 1."""
    (folder / "rollouts/images").mkdir(parents=True)
    (folder / "rollouts/images/a.jpg").write_bytes(encoded(noise(0), "JPEG"))
    (folder / "run.json").write_text('{"format": 1}')
    (folder / "config.yaml").write_text(f"steps: {steps + 5}\n{settings}")
    gaps = [None if step % 4 == 0 else 0.01 * step for step in range(steps + 1)]
    write_lines(
        folder / "metrics.jsonl",
        [
            {"step": s, "reward": s / steps, "loss": None, "logprob_gap": gaps[s], HOSTILE: 1, **metrics}
            for s in range(1, steps + 1)
        ],
    )
    for step in range(1, steps + 1):
        groups = [
            group(0, ("low", 0), (HOSTILE, 1), ("lost", None)),
            group(1, (f"same {step}", 1), (f"same {step}", 1)),
            group(2, ("cut " * 200, 0), ("Whole (1+1)", 1)),
            group(3, ("no", 0), ("nor this", 0)),
            group(4, ("once", int(step == 1)), ("never", 0.25)),
        ]
        write_lines(folder / f"rollouts/step-{step:06}.jsonl", groups)
    return tapetum.report(folder)


def listed(page):
    return [
        text.split(",")[1].strip() for text in page.locator("article > div > .soft:first-child").all_text_contents()
    ]


def figure(page, title):
    return page.locator("figure").filter(has=page.get_by_text(title, exact=True))


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=CHROMIUM).new_page(offline=True), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
        yield page
        assert not problems


def test_groups_are_ranked_filtered_and_only_ever_text(page, tmp_path):
    page.goto(write_run(tmp_path / "run", 3, f"data: {{system_prompt: {json.dumps(HOSTILE)}}}").as_uri())
    page.click("#more summary")
    assert page.title() == "run · tapetum" and page.locator("img").count() == 5
    assert page.evaluate("document.images[0].naturalWidth") == 64
    assert page.locator("article").first.locator("pre").all_text_contents() == [HOSTILE, HOSTILE, "low", "lost"]
    assert page.locator("#other-charts b").first.text_content() == HOSTILE
    assert HOSTILE in page.locator("#settings > table td").all_text_contents()
    assert "Unfinished: 3 of 8 steps" in page.text_content("#status")
    shown = dict(unscored=[0], truncated=[2], right=[1], wrong=[3, 4], never=[3], mixed=[0, 2], tied=[1, 3])
    for choice, rows in shown.items():
        page.select_option("#filter", choice)
        assert listed(page) == [f"row {row}" for row in rows], choice
    page.select_option("#filter", "right")
    page.fill("#step", "0")
    assert "same 1" in page.text_content("article") and "2 times" in page.text_content("article")
    page.check("#every")
    assert page.locator("article").count() == 3
    page.fill("#pass", "0.2")
    assert listed(page) == ["row 1", "row 1", "row 1", "row 4"]


def test_a_view_has_an_address_that_reload_and_back_keep(page, tmp_path):
    def seen():
        values = [page.input_value(f"#{name}") for name in ("filter", "search", "row")]
        return page.text_content("#step-name"), *values, listed(page)

    page.goto(write_run(tmp_path / "run", 3).as_uri())
    page.fill("#step", "1")
    page.select_option("#filter", "mixed")
    page.locator("#search").press_sequentially("whole (1+")
    assert seen() == ("2", "mixed", "whole (1+", "", ["row 2"]) and page.text_content("mark") == "Whole (1+"
    page.reload()
    assert seen() == ("2", "mixed", "whole (1+", "", ["row 2"])
    page.go_back()
    assert seen() == ("2", "mixed", "", "", ["row 0", "row 2"])
    page.click("text=row 2")
    page.wait_for_selector("#history figure")
    assert seen() == ("", "all", "", "2", ["row 2"] * 3)
    page.go_back()
    assert seen() == ("2", "mixed", "", "", ["row 0", "row 2"])
    page.goto(page.url.partition("#")[0] + "#step=x&show=constructor&run=9&from=y&term=z&pass=-")
    assert seen()[:2] == ("3", "all") and len(listed(page)) == 5


def test_curves_leave_gaps_stack_the_time_and_work_without_a_mouse(page, tmp_path):
    seconds = dict(step_seconds=5, data_seconds=0.5, sample_seconds=2, reward_seconds=1, update_seconds=1.25)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(write_run(tmp_path / ("long_name" * 20), 14, **seconds, **{"x" * 200: 1}).as_uri())
    assert figure(page, "logprob_gap").locator(".curve").get_attribute("d").count("M") == 4
    times = figure(page, "seconds a step")
    assert times.locator(".band").count() == 5 and "update 1.25■ other 0.25" in times.text_content()
    figure(page, "logprob_gap").locator("svg").focus()
    for key in ("End", "ArrowLeft", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    assert "none at step 12" in figure(page, "logprob_gap").text_content() and page.text_content("#step-name") == "12"
    page.click("#more summary")
    page.click("#settings > summary")
    page.wait_for_selector("#other-charts figure")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.goto(write_run(tmp_path / "overlapped", 3, "rollout: {max_staleness: 2}", **seconds).as_uri())
    assert "update 1.25■ waiting for samples 3.75" in figure(page, "seconds a step").text_content()


def test_boxes_are_drawn_where_they_lie_and_an_image_enlarges(page, tmp_path):
    run = write_run(tmp_path / "run", 1, "data: {boxes: pixels}").parent
    sizes = dict(answer="[200, 100, 400, 300]", image_sizes=[[800, 400]], box_extents=[[1000, 1000]])
    write_lines(run / "rollouts/step-000001.jsonl", [group(0, ('{"bbox_2d": [250, 250, 1200, 500]}', 0.2), **sizes)])
    page.goto(tapetum.report(run).as_uri())
    page.click(".completion .picture")
    image = page.locator("dialog img").bounding_box()
    assert image["height"] > 600
    for kind, wanted in (("truth", [0.25, 0.25, 0.25, 0.5]), ("given", [0.25, 0.25, 0.75, 0.25])):
        box = page.locator(f"dialog .{kind}").bounding_box()
        shares = [(box["x"] - image["x"]) / image["width"], (box["y"] - image["y"]) / image["height"]]
        shares += [box["width"] / image["width"], box["height"] / image["height"]]
        assert shares == pytest.approx(wanted, abs=0.01)
    page.keyboard.press("Escape")
    assert page.locator("dialog").is_hidden()


def test_runs_are_laid_over_each_other_with_the_settings_that_differ(page, tmp_path):
    first = write_run(tmp_path / "a/run", 3, "optim: {lr: 0.001}\nseed: 1").parent
    second = write_run(tmp_path / "b/run", 6, "seed: 1\noptim.lr: 1e-6").parent
    own = (first / "report.html").read_bytes()
    assert main(["report", str(first), str(second)]) == 0 and (first / "report.html").read_bytes() == own
    page.goto((first / "comparison.html").as_uri())
    rows = page.locator("#settings > table tr").all_inner_texts()
    assert [row.split() for row in rows] == [["a/run", "b/run"], ["steps", "8", "11"], ["optim.lr", "0.001", "1e-06"]]
    assert figure(page, "reward").locator(".curve").count() == 2
    assert "a/run none■ b/run 1" in figure(page, "reward").text_content()
    page.select_option("#run", "1")
    assert "same 6" in page.text_content("#groups")


def test_real_runs_show_held_out_completions_reward_terms_and_replies(page, checkpoint, tmp_path):
    rows = [{"prompt": f"Say {n}", "images": [noise(n)], "answer": str(n), "response": f"It is {n}"} for n in range(4)]
    data = {"train": rows, "eval": {"near": rows[:2], "far": rows[2:]}}
    settings = dict(steps=2, eval={"every": 1, "samples": 2}, rollout=dict(prompts=2, group=2, max_new_tokens=4))
    model = checkpoint()
    run = tapetum.train(model, data, ["exact_match", "format"], output=tmp_path / "grpo", **settings)
    page.goto((run.path / "report.html").as_uri())
    assert page.text_content("#status").startswith("2 steps")
    assert "all 0■ near 0■ far 0" in figure(page, "held-out reward").text_content()
    figure(page, "held-out reward").locator("svg").press("Enter")
    page.select_option("#set", "far")
    page.select_option("#filter", "never")
    assert listed(page) == ["far row 0", "far row 1"] and page.locator("article img").count() == 2
    assert "greedy" in page.text_content(".completion") and "exact_match 0 · format 0" in page.text_content("article")

    run = tapetum.sft(model, data, output=tmp_path / "sft", steps=2, sft={"rows": 2})
    page.goto((run.path / "report.html").as_uri())
    assert "It is" in page.text_content(".completion") and "wrong" not in page.text_content("#groups")
    assert figure(page, "held-out loss").count() == 1 and page.locator("#rule").is_hidden()


def test_an_episode_is_shown_turn_by_turn_with_its_images(page, tmp_path):
    run = write_run(tmp_path / "run", 1).parent
    (run / "rollouts/images/b.jpg").write_bytes(encoded(noise(1, (48, 48)), "JPEG"))
    line = json.loads((run / "rollouts/step-000001.jsonl").read_text().splitlines()[0])
    turns = [("assistant", "left", [], 0.5), ("user", HOSTILE, ["images/b.jpg"], None), ("assistant", "7", [], 1)]
    turns = [dict(zip(("role", "text", "images", "reward"), turn, strict=True)) for turn in turns]
    line["completions"] = [{**line["completions"][0], "ids": [1, 2, 3], "mask": [1, 0, 1], "turns": turns}]
    write_lines(run / "rollouts/step-000001.jsonl", [line])
    page.goto(tapetum.report(run).as_uri())
    assert page.locator(".turn pre").all_text_contents() == ["left", HOSTILE, "7"]
    assert page.evaluate("document.querySelector('.turn img').naturalWidth") == 48
    assert all(text in page.text_content(".completion") for text in ("assistant, reward 0.5", "2 tokens"))


def test_a_long_run_stays_small_and_says_what_it_leaves_out(page, tmp_path, monkeypatch):
    monkeypatch.setattr(write, "MAX_BYTES", 300_000)
    path = write_run(tmp_path / "run", 1000)
    page.goto(path.as_uri())
    steps = json.loads(page.text_content("#runs"))[0]["groups"]["training"]["steps"]
    assert path.stat().st_size < 600_000 and (steps[0], steps[-1]) == (1, 1000)
    assert max(b - a for a, b in pairwise(steps)) <= 16
    assert f"holds {len(steps)} of 1000 steps" in page.text_content("#count")
    curve = figure(page, "reward")
    assert curve.locator(".faint").get_attribute("d").count(",") == 1000
    curve.locator("svg").click(position={"x": 150, "y": 40})
    pointed = int(curve.locator(".readout").text_content().split()[-1])
    opened = min(steps, key=lambda step: abs(step - pointed))
    assert opened != pointed and page.text_content("#step-name") == str(opened)
    assert f"step {pointed}. These are of step {opened}" in page.text_content("#notice")
    page.check("#every")
    assert page.locator("article").count() == 32
    page.click("#next")
    assert page.locator("article").count() == 64
