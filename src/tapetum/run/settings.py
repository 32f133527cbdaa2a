"""`config.yaml`, and how a resumed run's settings differ from it."""

from pathlib import Path
from typing import Any

from tapetum.config.base import describe
from tapetum.config.data import RewardTerm
from tapetum.config.load import flatten, read_file
from tapetum.config.schema import Config
from tapetum.config.syntax import dump_yaml
from tapetum.errors import UserError, brief
from tapetum.utils.secrets import masked

Changes = dict[str, dict[str, Any]]  # for each key, what it `was` and is `now`
# These say where and how fast a run goes, and what it logs, but not what it learns.
_OPERATIONAL = (
    "device", "callbacks", "checkpoint.", "eval.", "log.", "data.eval", "data.max_bad_rows", "parallel.",
    "scoring.workers", "scoring.timeout", "rollout.env_", "rollout.engine", "rollout.url", "rollout.device",
    "rollout.cache_gib", "rollout.max_batch", "rollout.speculate", "rollout.vllm.", "optim.tokens_per_microbatch",
    "optim.offload", "optim.activation_checkpointing", "serve.",
    # What these name is compared by its content.
    "model.path", "model.lora.path", "data.media_root",
)  # fmt: skip


def public_settings(config: Config) -> dict[str, Any]:
    """All that may be written of a config. Secrets are masked, and Python objects appear by name."""
    return masked(config.model_dump(mode="json", fallback=describe))


def saved_settings(run: Path) -> dict[str, Any]:
    try:
        return masked(read_file(run / "config.yaml"))  # which earlier releases did not do
    except UserError:  # it is only a record, and is written anew
        return {}


def changed_settings(run: Path, config: Config) -> Changes:
    """A key that the run's release did not have counts as its default."""
    saved = saved_settings(run)
    if not saved:
        return {}
    before = flatten(public_settings(Config())) | saved
    if isinstance(before["reward"], list):
        usual = RewardTerm(function="").model_dump()
        before["reward"] = [usual | term if isinstance(term, dict) else term for term in before["reward"]]
    now = flatten(public_settings(config))
    keys = [key for key in now | before if key != "output" and before.get(key) != now.get(key)]
    return {key: {"was": before.get(key), "now": now.get(key)} for key in keys}


def affecting_training(changes: Changes) -> Changes:
    """The rows are compared by their content too, so only the keys of a set count here."""
    moved = "data.train" in changes and all(isinstance(value, str) for value in changes["data.train"].values())
    harmless = (*_OPERATIONAL, "data.train") if moved else _OPERATIONAL
    return {key: pair for key, pair in changes.items() if not key.startswith(harmless)}


def describe_changes(changes: Changes) -> list[str]:
    return [
        "{}: was {}, now {}".format(key, *(brief(repr(masked(pair[when], key)), 200) for when in ("was", "now")))
        for key, pair in changes.items()
    ]


def config_text(config: Config, history: list[dict[str, Any]]) -> str:
    """`history` is the lines of `changes.jsonl`, which head the file as comments."""
    notes = [f"# After step {line['step']}, {text}\n" for line in history for text in describe_changes(line["changes"])]
    return "".join(notes) + dump_yaml(public_settings(config))
