"""Put the page's files and the runs' data together."""

import base64
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tapetum.reporting.groups import Record, image_names, shown_group
from tapetum.reporting.summary import distinct_names, run_summary
from tapetum.run.folder import read_lines, write_atomically
from tapetum.run.settings import saved_settings

MAX_BYTES = 24 * 2**20  # of groups and images; a longer run shows evenly spread steps
_FEWEST_STEPS = 2  # of which only some groups are shown, if need be
_PAGE = Path(__file__).with_name("page")
_SCRIPTS = (
    "dom.js",
    "view.js",
    "chart.js",
    "curves.js",
    "overview.js",
    "gain.js",
    "cards.js",
    "browser.js",
    "start.js",
)
Islands = dict[str, str]


def write_report(run: Path, *others: Path) -> Path:
    runs = [run, *others]
    islands: Islands = {}
    summaries = []
    for number, (path, name) in enumerate(zip(runs, distinct_names(runs), strict=True)):
        prefix = f"run-{number}-" if number else ""
        full = MAX_BYTES * (number + 1) // len(runs)
        half_full = (_size(islands) + full) // 2
        groups = {
            "held-out": _add_steps(islands, path, "evaluations", f"{prefix}held-out-", half_full),
            "training": _add_steps(islands, path, "rollouts", f"{prefix}step-", full),
        }
        summaries.append({"name": name, **run_summary(path), "groups": groups})
    parts = {
        "style": f"<style>\n{_read('style.css')}</style>",
        "data": _island("runs", summaries) + "".join(islands.values()),
        "script": "<script>\n" + "\n".join(map(_read, _SCRIPTS)) + "</script>",
    }
    page = re.sub(r"<!-- (\w+) -->", lambda marker: parts[marker[1]], _read("index.html"))
    target = run / ("comparison.html" if others else "report.html")
    write_atomically(target, page.encode())
    return target


def _read(name: str) -> str:
    return (_PAGE / name).read_text("utf-8")


def _size(islands: Islands) -> int:
    return sum(map(len, islands.values()))


def _json(value: Any) -> str:
    """Without `<`, no text can end the element that holds it."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _island(name: str, value: Any) -> str:
    """Data that the page parses when it needs it."""
    return f'<script type="application/json" id="{name}">{_json(value)}</script>\n'


def _spread(count: int) -> Iterator[int]:
    """Every index once, so that any first few are evenly spread: the last, the first, the middle, the quarters."""
    yield from range(count)[-1:]
    yield from sorted(range(count - 1), key=lambda index: -(index & -index or count))


def _add_steps(islands: Islands, run: Path, folder: str, prefix: str, limit: int) -> dict[str, Any]:
    """Add a folder's steps until the islands reach `limit` bytes. Gives what the page needs to find them."""
    files = sorted((run / folder).glob("step-*.jsonl"))
    in_pixels = saved_settings(run).get("data.boxes") == "pixels"
    size = _size(islands)
    most = (limit - size) // max(1, min(len(files), _FEWEST_STEPS))  # for one step
    steps: list[int] = []
    cut = []
    best = 0.0
    for index in _spread(len(files)):
        groups = [shown_group(group, in_pixels) for group in read_lines(files[index])]
        step = int(files[index].stem.removeprefix("step-"))
        new, fitting = _step_islands(f"{prefix}{step}", groups, run, islands, most)
        if (size := size + _size(new)) > limit:
            break
        islands |= new
        steps.append(step)
        cut += [step] * (fitting < len(groups))
        best = max([best, *(one.get("reward") or 0 for own in groups for one in own["completions"] if "turns" in one)])
    found = {"steps": sorted(steps), "cut": cut, "recorded": len(files), "best_episode": best}
    return {"prefix": prefix, "folder": folder, **found}


def _step_islands(name: str, groups: list[Record], run: Path, known: Islands, most: int) -> tuple[Islands, int]:
    """Those of its groups that fit in `most` bytes, with their images, and how many those are."""
    new: Islands = {}
    fitting = []
    size = len(_island(name, []))
    for group in groups:
        images = {}
        for image in image_names([group]):
            is_new = image not in known and image not in new and re.fullmatch(r"images/\w+\.jpg", image)
            if is_new and (path := run / "rollouts" / image).exists():
                images[image] = _island(image, base64.b64encode(path.read_bytes()).decode())
        if size + (own := len(_json(group)) + 1 + _size(images)) <= most:
            size += own
            new |= images
            fitting.append(group)
    return {**new, name: _island(name, fitting)}, len(fitting)
