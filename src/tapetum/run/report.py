"""`report.html`: one offline file with the curves and a browser of groups."""

import base64
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tapetum.run.folder import read_lines, write_atomically

MAX_BYTES = 24 * 2**20  # of groups and images; a longer run shows evenly spread steps
_SHOWN = ("text", "reward", "advantage", "truncated", "error")


def _spread(count: int) -> Iterator[int]:
    """Every index once, so that any first few are evenly spread: the last, the first, the middle, the quarters."""
    yield from range(count)[-1:]
    yield from sorted(range(count - 1), key=lambda index: -(index & -index or count))


def _island(name: str, value: Any) -> str:
    """Data that the page parses when it needs it. Without `<`, no text can end the element."""
    text = json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script type="application/json" id="{name}">{text}</script>\n'


def _groups(file: Path) -> list[dict[str, Any]]:
    return [
        {
            **{key: group[key] for key in ("row", "prompt", "answer", "images")},
            "completions": [
                {
                    **{key: c[key] for key in _SHOWN},
                    "tokens": sum(c.get("mask", ())) or len(c["ids"]),
                    "turns": c.get("turns"),
                }
                for c in group["completions"]
            ],
        }
        for group in read_lines(file)
    ]


def write_report(run: Path) -> Path:
    files = sorted((run / "rollouts").glob("step-*.jsonl"))
    islands: dict[str, str] = {}
    steps = list[int]()
    size = 0
    for index in _spread(len(files)):
        groups = _groups(files[index])
        step = int(files[index].stem.removeprefix("step-"))
        new = {f"step-{step}": _island(f"step-{step}", groups)}
        turns = [turn for group in groups for c in group["completions"] for turn in c["turns"] or ()]
        for name in {name for shown in (*groups, *turns) for name in shown["images"]} - islands.keys():
            if re.fullmatch(r"images/\w+\.jpg", name) and (path := run / "rollouts" / name).exists():
                new[name] = _island(name, base64.b64encode(path.read_bytes()).decode())
        size += sum(map(len, new.values()))
        if steps and size > MAX_BYTES:
            break
        islands |= new
        steps.append(step)
    summary = {
        "name": run.absolute().name,
        "metrics": read_lines(run / "metrics.jsonl"),
        "evaluations": read_lines(run / "eval.jsonl"),
        "steps": sorted(steps),
        "recorded": len(files),
    }
    page = Path(__file__).with_name("report.html").read_text("utf-8")
    write_atomically(
        run / "report.html", page.replace("<!-- data -->", _island("run", summary) + "".join(islands.values())).encode()
    )
    return run / "report.html"
