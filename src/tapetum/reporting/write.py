"""Put the page's files and the runs' data together."""

import base64
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tapetum.reporting.groups import image_names, shown_group
from tapetum.reporting.summary import distinct_names, run_summary
from tapetum.run.folder import read_lines, write_atomically
from tapetum.run.settings import saved_settings

MAX_BYTES = 24 * 2**20  # of groups and images; a longer run shows evenly spread steps
_PAGE = Path(__file__).with_name("page")
_SCRIPTS = ("dom.js", "view.js", "chart.js", "curves.js", "overview.js", "cards.js", "browser.js", "start.js")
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


def _island(name: str, value: Any) -> str:
    """Data that the page parses when it needs it. Without `<`, no text can end the element."""
    text = json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script type="application/json" id="{name}">{text}</script>\n'


def _spread(count: int) -> Iterator[int]:
    """Every index once, so that any first few are evenly spread: the last, the first, the middle, the quarters."""
    yield from range(count)[-1:]
    yield from sorted(range(count - 1), key=lambda index: -(index & -index or count))


def _add_steps(islands: Islands, run: Path, folder: str, prefix: str, limit: int) -> dict[str, Any]:
    """Add a folder's steps until the islands reach `limit` bytes. Gives what the page needs to find them."""
    files = sorted((run / folder).glob("step-*.jsonl"))
    in_pixels = saved_settings(run).get("data.boxes") == "pixels"
    size = _size(islands)
    steps: list[int] = []
    for index in _spread(len(files)):
        groups = [shown_group(group, in_pixels) for group in read_lines(files[index])]
        step = int(files[index].stem.removeprefix("step-"))
        new = {f"{prefix}{step}": _island(f"{prefix}{step}", groups)}
        for name in image_names(groups) - islands.keys():
            if re.fullmatch(r"images/\w+\.jpg", name) and (path := run / "rollouts" / name).exists():
                new[name] = _island(name, base64.b64encode(path.read_bytes()).decode())
        size += _size(new)
        if steps and size > limit:
            break
        islands |= new
        steps.append(step)
    return {"prefix": prefix, "folder": folder, "steps": sorted(steps), "recorded": len(files)}
