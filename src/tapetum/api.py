"""The Python API. Heavy imports wait until a function needs them, so that commands and reward processes start fast."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tapetum.errors import UserError
from tapetum.utils.log import show_log
from tapetum.utils.threads import share_the_cores
from tapetum.utils.user_code import forget_user_code

if TYPE_CHECKING:
    from tapetum.config.schema import Config
    from tapetum.run.checkpoints import Checkpoint


@dataclass(frozen=True)
class Run:
    """A finished run: its folder, and the lines of its `metrics.jsonl` and `eval.jsonl`."""

    path: Path
    metrics: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]


def _configure(path: str | Path | None, keys: dict[str, Any], shorthands: dict[str, Any]) -> "Config":
    from tapetum.config.load import load_config

    show_log()
    share_the_cores()
    forget_user_code()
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
    keys.setdefault("method", "grpo")
    return _run(_configure(config, keys, {"model.path": model, "data.train": data, "reward": reward}))


def sft(model: Any = None, data: Any = None, *, config: str | Path | None = None, **keys: Any) -> Run:
    """Train on the replies in `data`, or resume the run in `output`. The arguments are those of `train`."""
    return _run(_configure(config, {**keys, "method": "sft"}, {"model.path": model, "data.train": data}))


def dpo(model: Any = None, data: Any = None, *, config: str | Path | None = None, **keys: Any) -> Run:
    """Train on the chosen and rejected replies in `data`, or resume the run in `output`. See `train`."""
    return _run(_configure(config, {**keys, "method": "dpo"}, {"model.path": model, "data.train": data}))


def _run(settings: "Config") -> Run:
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
    model: Any = None,
    data: Any = None,
    reward: Any = None,
    *,
    config: str | Path | None = None,
    step: int | str | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Score a model on `data`, or on the config's `data.eval`. The arguments are those of `train`.

    `model` may be a run folder, whose settings then apply, and `step` one of its checkpoints or `best`. With `output`,
    the completions are kept there.
    """
    from tapetum.config.load import flatten

    output = Path(keys["output"]).expanduser() if keys.get("output") else None
    # A reward that is given here goes before those in the settings, but not before that of a set that is given here.
    if reward := keys.get("reward", reward):
        keys = {"reward": reward, "eval.reward": reward, **keys}
    given = flatten({**keys, "data.eval": data} if data is not None else keys)
    for_all_sets = "eval.reward" in given and not any(key.startswith("data.eval") for key in given)
    settings, checkpoint = trained_model(model, data, config, step, keys)
    from tapetum.commands.evaluate import evaluate_model

    return evaluate_model(settings, checkpoint, output, settings.eval.reward if for_all_sets else None)


def predict(
    model: Any = None, data: Any = None, *, config: str | Path | None = None, step: int | str | None = None, **keys: Any
) -> list[dict[str, Any]]:
    """The rows of `data`, each with the model's greedy `response`, or with an `error`.

    `data` may also be a folder of images or PDFs, and `data.template` is then the question. The arguments are those of
    `evaluate`.
    """
    settings, checkpoint = trained_model(model, data, config, step, keys)
    from tapetum.commands.predict import predictions

    return list(predictions(settings, checkpoint))


def trained_model(
    model: Any, data: Any, config: str | Path | None, step: int | str | None, keys: dict[str, Any]
) -> tuple["Config", "Checkpoint | None"]:
    """The settings for using a model, and its checkpoint if it is a run folder."""
    run = model or keys.get("model.path")
    if isinstance(run, str | Path) and (Path(run) / "run.json").exists():
        keys.pop("model.path", None)
        settings = _run_settings(Path(run), config, keys, {"data.eval": data})
        from tapetum.run.kept import chosen_checkpoint

        return settings, chosen_checkpoint(Path(run), step, settings.checkpoint.best)
    if step is not None:
        raise UserError("step picks a checkpoint, so the model has to be a run folder")
    return _configure(config, keys, {"model.path": model, "data.eval": data}), None


def _run_settings(run: Path, config: str | Path | None, keys: dict[str, Any], shorthands: dict[str, Any]) -> "Config":
    """A run's own, or its model under another file's."""
    from tapetum.config.load import read_file
    from tapetum.run.folder import open_run

    saved = read_file(open_run(run) / "config.yaml")
    own = {key: value for key, value in saved.items() if key.startswith("model.") or key == "checkpoint.best"}
    return _configure(config or run / "config.yaml", {**own, **keys}, shorthands)


def export(run: str | Path, folder: str | Path, step: int | str | None = None) -> Path:
    """Write a run's checkpoint as a Hugging Face folder, with LoRA merged. `step` is a number, or `best`."""
    from tapetum.run.folder import open_run

    run = open_run(run)
    folder = Path(folder).absolute()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder, and an export replaces what is there")
    from tapetum.commands.export import export_run

    show_log()
    export_run(run, folder, step)
    return folder


def report(run: str | Path, *others: str | Path) -> Path:
    """Write `report.html` in a run folder, finished or not. With `others`, write `comparison.html` there."""
    from tapetum.reporting.write import write_report
    from tapetum.run.folder import open_run

    return write_report(open_run(run), *map(open_run, others))
