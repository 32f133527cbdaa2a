"""The Python API. Heavy imports wait until a function needs them, so that commands and reward processes start fast."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tapetum.errors import UserError
from tapetum.utils.log import show_log

if TYPE_CHECKING:
    from tapetum.config.schema import Config


@dataclass(frozen=True)
class Run:
    """A finished run: its folder, and the lines of its `metrics.jsonl` and `eval.jsonl`."""

    path: Path
    metrics: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]


def _configure(path: str | Path | None, keys: dict[str, Any], shorthands: dict[str, Any]) -> "Config":
    from tapetum.config.load import load_config

    show_log()
    for key, value in shorthands.items():
        whole_section = isinstance(value, Mapping) and type(value).__name__ != "DatasetDict"
        if value is not None:
            keys[key.partition(".")[0] if whole_section else key] = value
    return load_config(path, keys)


def train(
    model: Any = None, data: Any = None, reward: Any = None, *, config: str | Path | None = None, **keys: Any
) -> Run:
    """Train, or resume the run in `output`.

    `model` is a folder or hub name. `data` is a path, a hub name, a `Dataset` or a list of rows. Either can also be
    a dict of its config section. `reward` is a function, a built-in name, `file.py:function`, or a dict of those to
    weights. `config` names a YAML file, and other keywords override it: `steps=50, rollout={"group": 16}`.
    """
    settings = _configure(config, keys, {"model.path": model, "data.train": data, "reward": reward})
    from tapetum.launch.run import run_rank
    from tapetum.parallel.world import World
    from tapetum.run.folder import read_lines

    if settings.parallel.ray:
        from tapetum.launch.ray import train_on_ray

        train_on_ray(settings)
    else:
        run_rank(settings, World.from_torchrun())
    path = Path(settings.output)
    return Run(path, read_lines(path / "metrics.jsonl"), read_lines(path / "eval.jsonl"))


def evaluate(
    model: Any = None, data: Any = None, reward: Any = None, *, config: str | Path | None = None, **keys: Any
) -> dict[str, Any]:
    """Score a model on `data`, or on the config's `data.eval`. The arguments are those of `train`."""
    settings = _configure(config, keys, {"model.path": model, "data.eval": data, "reward": reward})
    from tapetum.trainer.evaluation import evaluate_model

    return evaluate_model(settings)


def export(run: str | Path, folder: str | Path) -> Path:
    """Write a run's newest checkpoint as a Hugging Face folder, with LoRA merged."""
    from tapetum.run.folder import open_run

    run = open_run(run)
    folder = Path(folder).absolute()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder, and an export replaces what is there")
    from tapetum.trainer.export import export_run

    show_log()
    export_run(run, folder)
    return folder


def report(run: str | Path) -> Path:
    """Write `report.html` in a run folder, finished or not."""
    from tapetum.run.folder import open_run
    from tapetum.run.report import write_report

    return write_report(open_run(run))
