"""What the page says of a run as a whole."""

import json
from pathlib import Path
from typing import Any

from tapetum.config.load import flatten
from tapetum.config.schema import Config
from tapetum.run.folder import final_step, read_lines
from tapetum.run.settings import describe_changes, saved_settings


def distinct_names(runs: list[Path]) -> list[str]:
    """Each folder's name, with as many of its parents as tell the runs apart."""
    paths = [run.absolute().parts for run in runs]
    depth = 1
    while len({path[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [str(Path(*path[-depth:])) for path in paths]


def _as_text(values: dict[str, Any]) -> dict[str, str]:
    return {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        for key, value in values.items()
    }


def run_summary(run: Path) -> dict[str, Any]:
    metrics = read_lines(run / "metrics.jsonl")
    defaults = _as_text(flatten(Config().model_dump(mode="json")))
    saved = _as_text(saved_settings(run))
    return {
        "metrics": metrics,
        "evaluations": read_lines(run / "eval.jsonl"),
        "finished": bool(metrics) and final_step(run) == metrics[-1]["step"],
        "settings": defaults | saved if saved else {},  # a key that the run's release lacked counts as its default
        "chosen": [key for key, value in saved.items() if value != defaults.get(key)],
        "changes": [
            f"After step {line['step']}, {text}"
            for line in read_lines(run / "changes.jsonl")
            for text in describe_changes(line["changes"])
        ],
    }
