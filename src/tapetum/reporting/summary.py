"""What the page says of a run as a whole."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any
from zlib import crc32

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


def _row_rewards(run: Path, evaluations: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each evaluation's greedy reward by row, with None for a skipped row. A failure counts as it did there."""
    found = []
    for line in evaluations:
        groups = read_lines(run / f"evaluations/step-{line['step']:06}.jsonl")
        by_set: dict[str, dict[int, float]] = defaultdict(dict)
        for group in groups:
            reward = group["completions"][0].get("reward")
            by_set[group.get("set", "")][group["row"]] = line.get("lowest_reward", 0) if reward is None else reward
        if "reward" in line and groups:
            # Without a digest of the rows, their own text has to tell.
            held_out = line.get("held_out") or crc32(ascii([(one["prompt"], one["answer"]) for one in groups]).encode())
            rows = {name: [own.get(row) for row in range(max(own) + 1)] for name, own in by_set.items()}
            found.append({"step": line["step"], "held_out": held_out, "rows": rows})
    return found


def run_summary(run: Path) -> dict[str, Any]:
    metrics = read_lines(run / "metrics.jsonl")
    evaluations = read_lines(run / "eval.jsonl")
    defaults = _as_text(flatten(Config().model_dump(mode="json")))
    saved = _as_text(saved_settings(run))
    return {
        "metrics": metrics,
        "evaluations": evaluations,
        "rewards": _row_rewards(run, evaluations),
        "finished": bool(metrics) and final_step(run) == metrics[-1]["step"],
        "settings": defaults | saved if saved else {},  # a key that the run's release lacked counts as its default
        "chosen": [key for key, value in saved.items() if value != defaults.get(key)],
        "changes": [
            f"After step {line['step']}, {text}"
            for line in read_lines(run / "changes.jsonl")
            for text in describe_changes(line["changes"])
        ],
    }
