"""The `tapetum` command."""

import argparse
import importlib
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tapetum import api
from tapetum.config.load import load_config, parse_overrides, require_known
from tapetum.errors import UserError, printable
from tapetum.run.folder import open_run
from tapetum.utils.imports import quick_imports
from tapetum.utils.log import show_log, silence
from tapetum.utils.threads import share_the_cores
from tapetum.utils.user_code import forget_user_code

_CONFIGURED = "[CONFIG.yaml] [key=value ...]"
_TRAINED = "[CONFIG.yaml | RUN [step=N|best]] [key=value ...]"
_COMMANDS = {
    "demo": ("[agent] [key=value ...]", "a real model learns a drawn task; with `agent`, one of two turns"),
    "train": (_CONFIGURED, "train; the same command again resumes the run in `output`"),
    "sft": (_CONFIGURED, "train on the replies in data.train; resumes likewise"),
    "dpo": (_CONFIGURED, "train on the chosen and rejected replies in data.train; resumes likewise"),
    "eval": (_TRAINED, "score a model, or a run's checkpoint, on data.eval"),
    "predict": (_TRAINED, "answer the rows, images or PDFs in data.eval; a JSON line each"),
    "serve": (_TRAINED, "offer a model, or a run's checkpoint, as an OpenAI-compatible endpoint"),
    "check": (_CONFIGURED, "vet config, rows and reward without loading weights"),
    "score": ("RESPONSES.jsonl [key=value ...]", "add a reward to rows with `response` and `answer`"),
    "report": ("RUN [RUN ...]", "write RUN/report.html, or compare several runs"),
    "export": ("RUN DIR [step=N|best]", "write a checkpoint as a Hugging Face folder; by default the newest"),
}
_TRAINING = ("demo", "train", "sft", "dpo")
_USING = ("eval", "predict", "serve")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:  # type: ignore[override]
        print(f"tapetum {version('tapetum')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tapetum", description="Post-training for vision-language models.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (usage, summary) in _COMMANDS.items():
        command = commands.add_parser(name, usage=f"tapetum {name} {usage}", help=summary, description=summary)
        for word in usage.split("[")[0].split():
            command.add_argument(word.split(".")[0].lower(), metavar=word)
        if name == "report":
            command.add_argument("others", nargs="*", metavar="RUN")
        if "=" in usage:
            command.add_argument("settings", nargs="*", metavar="key=value", help="such as rollout.group=16")
    return parser


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a StringIO has none
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def _complain(text: str) -> None:
    with suppress(OSError):  # the terminal may have gone
        print(f"tapetum: {printable(text)}", file=sys.stderr)


def _train(command: str, file: str | Path | None, keys: dict[str, Any]) -> None:
    run = {"sft": api.sft, "dpo": api.dpo}.get(command, api.train)(config=file, **keys)
    if os.environ.get("RANK", "0") != "0":  # under torchrun, the first rank speaks for all
        return
    for metric in ("loss", "accuracy", "reward"):
        if len(values := [line[metric] for line in run.evaluations if metric in line]) > 1:
            _show(f"Held-out {metric}: {values[0]:.3f} before, {values[-1]:.3f} after")
    _show(f"Model:  {run.path / 'final'}\nReport: {run.path / 'report.html'}")


def _run(arguments: argparse.Namespace) -> None:
    command = arguments.command
    words = getattr(arguments, "settings", [])
    has_file = "CONFIG" in _COMMANDS[command][0] and words and ("=" not in words[0] or os.path.exists(words[0]))
    agent = command == "demo" and words[:1] == ["agent"]
    file = words[0] if has_file else None
    keys = parse_overrides(words[1:] if has_file or agent else words)
    if keys.get("reward", True) is None:  # which the API would take for not given, and keep the file's
        keys["reward"] = []
    step = keys.pop("step", None) if command in (*_USING, "export") else None
    if command in _USING and file and os.path.isdir(file):
        keys["model.path"] = str(open_run(file))
        file = None
    # Before the slow imports, so that a typo shows at once. A demo's or a run's own file is read later.
    if command == "demo" or (command in _USING and file is None):
        require_known(keys)
    elif command not in ("report", "export"):
        config = load_config(file, keys)
    if command in (*_TRAINING, *_USING, "check") and "torch" not in sys.modules:
        with quick_imports():
            importlib.import_module("tapetum.launch.run")
    if command == "demo":
        task = importlib.import_module("tapetum.demo.agent" if agent else "tapetum.demo")
        keys.setdefault("output", "runs/agent" if agent else "runs/demo")
        _train(command, task.write_task(Path(keys["output"]).expanduser() / "task"), keys)
    elif command in _TRAINING:
        _train(command, file, keys)
    elif command == "eval":
        _show(json.dumps(api.evaluate(config=file, step=step, **keys)))
    elif command == "predict":
        from tapetum.commands.predict import as_json, predictions

        with closing(predictions(*api.trained_model(None, None, file, step, keys))) as lines:
            for line in lines:
                print(as_json(line), flush=True)
    elif command == "serve":
        from tapetum.commands.serve import serve

        serve(*api.trained_model(None, None, file, step, keys))
    elif command == "report":
        _show(str(api.report(arguments.run, *arguments.others)))
    elif command == "export":
        if keys:
            raise UserError(f"export takes only step=N or step=best, not {next(iter(keys))}")
        _show(str(api.export(arguments.run, arguments.dir, step)))
    elif command == "check":
        from tapetum.commands.check import check

        check(config, _show)
    else:
        from tapetum.commands.score import score

        score(arguments.responses, load_config(None, {"reward": "math", **keys}), _show)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    show_log()
    share_the_cores()
    forget_user_code()
    try:
        _run(arguments)
    except BrokenPipeError:  # the reader has what it wanted, as in `| head`; but a run is not finished
        silence(1)
        return 128 + signal.SIGPIPE if arguments.command in _TRAINING else 0
    except (UserError, OSError) as error:
        _complain(str(error))
        return 2
    except KeyboardInterrupt as stop:
        resumes = " The same command resumes." if arguments.command in _TRAINING else ""
        _complain(f"stopped.{resumes}")
        return 128 + getattr(stop, "number", 2)
    return 0
