"""`report.html` in Chromium."""

import json
import re
import shutil
from itertools import pairwise
from statistics import fmean

import pytest
from playwright.sync_api import sync_playwright
from scipy.stats import ttest_rel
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


def focused(page):
    return page.evaluate("document.activeElement.id || document.activeElement.textContent")


@pytest.mark.parametrize("again", ["go_back", "reload"])
def test_back_returns_to_the_same_place_among_the_added_cards(page, tmp_path, again):
    page.goto(write_run(tmp_path / "run", 20).as_uri() + "#every=1")
    page.click("#next")
    link = page.locator("article a").nth(50)
    link.scroll_into_view_if_needed()
    page.wait_for_function("() => history.state?.top === scrollY")
    place = link.bounding_box()["y"]
    if again == "go_back":
        link.click()
        assert set(listed(page)) == {"row 0"}
    getattr(page, again)()
    page.wait_for_function("() => !restoring")
    assert page.locator("article").count() == 64 and link.bounding_box()["y"] == pytest.approx(place, abs=1)


def test_a_click_on_the_second_runs_curve_opens_that_run_and_each_card_names_it(page, tmp_path):
    first, second = write_run(tmp_path / "short", 3).parent, write_run(tmp_path / "long", 6).parent
    page.goto(tapetum.report(first, second).as_uri())
    for number, name, step in ((1, "long", 5), (0, "short", 2), (1, "long", 2)):
        curve = figure(page, "reward").locator(".curve").nth(number)
        curve.scroll_into_view_if_needed()
        spot = curve.evaluate(
            """(path, step) => {
                const [x, y] = path.getAttribute("d").split(/[ML]/)[step].split(",");
                const spot = new DOMPoint(x, y).matrixTransform(path.getScreenCTM());
                return [spot.x, spot.y];
            }""",
            step,
        )
        page.mouse.click(*spot)
        heads = page.locator("article > div > .soft:first-child").all_text_contents()
        assert [head.split(",")[0] for head in heads] == [f"{name}: step {step}"] * 5
        assert page.locator("#notice").is_hidden()
    for key in ("ArrowUp", "Enter"):
        figure(page, "reward").locator("svg").press(key)
    assert page.input_value("#run") == "0"


def test_a_curve_opens_its_steps_groups_whatever_the_filters_were(page, tmp_path):
    page.goto(write_run(tmp_path / "run", 3).as_uri() + "#show=truncated&search=same+1&row=7")
    figure(page, "reward").locator("svg").click()
    assert len(listed(page)) == 5


def write_episodes(run, step, rewards, groups=1, size=8):
    def turns(own, seed):
        (run / f"rollouts/images/{seed}.jpg").write_bytes(encoded(noise(seed, (size, size)), "JPEG"))
        seen = {"role": "user", "text": "", "images": [f"images/{seed}.jpg"], "reward": None}
        return [turn for one in own for turn in (seen, {"role": "assistant", "text": "a", "images": [], "reward": one})]

    lines = [group(row, *(("a", sum(own)) for own in rewards)) for row in range(groups)]
    for row, line in enumerate(lines):
        for completion, own in zip(line["completions"], rewards, strict=True):
            completion["turns"] = turns(own, 1000 * step + row)
    write_lines(run / f"rollouts/step-{step:06}.jsonl", lines)


def test_a_partly_rewarded_episode_shows_its_share_and_each_turns_reward(page, tmp_path):
    run = write_run(tmp_path / "run", 1).parent
    write_episodes(run, 1, [[1, 1], [1, 0], [0, 0]])
    page.goto(tapetum.report(run).as_uri())
    partly = page.locator(".completion").nth(1)
    assert partly.locator(".said .soft").all_text_contents() == ["assistant, reward 1", "assistant, reward 0"]
    assert "50% of the best, 2" in partly.text_content() and "right" not in partly.text_content()
    assert "1 of 3 as good as the best" in page.text_content("article")


def test_a_match_deep_in_a_completion_is_in_view_and_the_page_says_where_it_looked(page, tmp_path):
    run = write_run(tmp_path / "run", 3).parent
    deep = ("line\n" * 200 + "a needle" + "\nline" * 200, 0)
    for step in (1, 3):
        write_lines(run / f"rollouts/step-{step:06}.jsonl", [group(0, *((f"{n}\n" * 30, 1) for n in range(8)), deep)])
    page.goto(tapetum.report(run).as_uri())
    page.fill("#search", "needle")
    mark, box = page.locator("mark").bounding_box(), page.locator(".completion pre").first.bounding_box()
    assert box["y"] <= mark["y"] <= box["y"] + box["height"] - mark["height"]
    assert "Searched step 3 only" in page.text_content("#count")
    page.click("text=Search all 3 steps")
    assert page.locator("mark").count() == 2 and "Searched 3 steps" in page.text_content("#count")


def test_the_focus_follows_the_view(page, tmp_path):
    page.goto(write_run(tmp_path / "run", 20).as_uri())
    figure(page, "reward").locator("svg").press("Enter")
    assert focused(page) == "completions"
    page.locator("article a").nth(2).press("Enter")
    assert focused(page) == "completions" and set(listed(page)) == {"row 2"}
    page.go_back()
    assert focused(page) == "row 2"
    page.locator("#every").press("Space")
    page.locator("#next").press("Enter")
    assert page.locator("article").nth(32).evaluate("card => card.contains(document.activeElement)")


def test_a_long_run_of_episodes_stays_within_the_stated_size(page, tmp_path):
    run = write_run(tmp_path / "run", 3).parent
    for step in (1, 2, 3):
        write_episodes(run, step, [[0, 1]], groups=50, size=900)
    assert sum(file.stat().st_size for file in run.glob("rollouts/images/*")) > 59 * 2**20
    path = tapetum.report(run)
    assert 20 * 2**20 < path.stat().st_size < 24.1 * 2**20
    page.goto(path.as_uri())
    assert "Some groups did not fit" in page.text_content("#count") and page.locator("article").count() > 10


def write_evaluations(run, held_out="same", **steps):
    lines = [{"step": int(step[1:]), "reward": 0, "rows": 0, "held_out": held_out} for step in steps]
    write_lines(run / "eval.jsonl", lines)
    (run / "evaluations").mkdir()
    for line, rewards in zip(lines, steps.values(), strict=True):
        groups = [group(row, ("a", reward), ("sampled", 9)) for row, reward in enumerate(rewards)]
        write_lines(run / f"evaluations/step-{line['step']:06}.jsonl", groups)
    return run


def test_the_paired_difference_is_scipys(page, tmp_path):
    before, middle, after = [0, 0, 1, 0, 0.5, None, 0, 1], [1, 0, 0, 0, 0.5, 0, 0, 1], [1, 1, 1, 0, 1, 1, 1, 1]

    def assert_shown(first, second):
        first = [value or 0 for value in first]
        gain, interval = fmean(second) - fmean(first), ttest_rel(second, first).confidence_interval()
        shown = re.search(r": (\S+), with a 95% interval from (\S+) to (\S+)\. ", page.text_content("#difference"))
        assert list(map(float, shown.groups())) == pytest.approx([gain, *interval], rel=5e-3)

    one = write_evaluations(write_run(tmp_path / "one", 2).parent, s0=before, s1=middle, s2=after)
    page.goto(tapetum.report(one).as_uri())
    assert_shown(before, after)
    assert "5 got better and 0 worse. The interval leaves out 0" in page.text_content("#difference")
    page.select_option("#after", label="step 1")
    assert_shown(before, middle)
    assert "may be chance" in page.text_content("#difference")
    two = write_evaluations(write_run(tmp_path / "two", 2).parent, s2=middle)
    page.goto(tapetum.report(one, two).as_uri())
    assert_shown(after, middle)
    other = write_evaluations(write_run(tmp_path / "other", 2).parent, "other rows", s2=middle)
    page.goto(tapetum.report(other, one).as_uri())
    assert "cannot be paired" in page.text_content("#difference")
