"""`config.yaml`, and how a resumed run's settings differ from it."""

from pathlib import Path
from typing import Any

import yaml

from tapetum.config.data import RewardTerm
from tapetum.config.load import flatten, read_file
from tapetum.config.schema import Config
from tapetum.errors import UserError, brief

Changes = dict[str, dict[str, Any]]  # for each key, what it `was` and is `now`


def _values(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json", fallback=repr)


def saved_settings(run: Path) -> dict[str, Any]:
    try:
        return read_file(run / "config.yaml")
    except UserError:  # it is only a record, and is written anew
        return {}


def changed_settings(run: Path, config: Config) -> Changes:
    """A key that the run's release did not have counts as its default."""
    saved = saved_settings(run)
    if not saved:
        return {}
    before = flatten(_values(Config())) | saved
    if isinstance(before["reward"], list):
        usual = RewardTerm(function="").model_dump()
        before["reward"] = [usual | term if isinstance(term, dict) else term for term in before["reward"]]
    now = flatten(_values(config))
    keys = [key for key in now | before if key != "output" and before.get(key) != now.get(key)]
    return {key: {"was": before.get(key), "now": now.get(key)} for key in keys}


def describe_changes(changes: Changes) -> list[str]:
    return [
        f"{key}: was {brief(repr(pair['was']), 200)}, now {brief(repr(pair['now']), 200)}"
        for key, pair in changes.items()
    ]


def config_text(config: Config, history: list[dict[str, Any]]) -> str:
    """`history` is the lines of `changes.jsonl`, which head the file as comments."""
    notes = [f"# After step {line['step']}, {text}\n" for line in history for text in describe_changes(line["changes"])]
    return "".join(notes) + yaml.safe_dump(_values(config), sort_keys=False, allow_unicode=True)
