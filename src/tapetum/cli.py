"""The `tapetum` command."""

import argparse
import importlib
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tapetum import api
from tapetum.config.load import load_config, parse_overrides
from tapetum.errors import UserError, printable
from tapetum.utils.imports import quick_imports
from tapetum.utils.log import show_log, silence

_CONFIGURED = "[CONFIG.yaml] [key=value ...]"
_COMMANDS = {
    "demo": ("[agent] [key=value ...]", "a real model learns a drawn task; with `agent`, one of two turns"),
    "train": (_CONFIGURED, "train; the same command again resumes the run in `output`"),
    "eval": (_CONFIGURED, "score a model on data.eval"),
    "check": (_CONFIGURED, "vet config, rows and reward without loading weights"),
    "score": ("RESPONSES.jsonl [key=value ...]", "add a reward to rows with `response` and `answer`"),
    "report": ("RUN", "write RUN/report.html"),
    "export": ("RUN DIR", "write the newest checkpoint as a Hugging Face folder"),
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:  # type: ignore[override]
        print(f"tapetum {version('tapetum')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tapetum", description="Reinforcement learning (GRPO) for vision-language models.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (usage, summary) in _COMMANDS.items():
        command = commands.add_parser(name, usage=f"tapetum {name} {usage}", help=summary, description=summary)
        for word in usage.split("[")[0].split():
            command.add_argument(word.split(".")[0].lower(), metavar=word)
        if "key=value" in usage:
            command.add_argument("settings", nargs="*", metavar="key=value", help="such as rollout.group=16")
    return parser


def _show(text: str) -> None:
    print(printable(text).encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


def _complain(text: str) -> None:
    with suppress(OSError):  # the terminal may have gone
        print(f"tapetum: {printable(text)}", file=sys.stderr)


def _run(arguments: argparse.Namespace) -> None:
    command = arguments.command
    words = getattr(arguments, "settings", [])
    has_file = _COMMANDS[command][0] == _CONFIGURED and words and ("=" not in words[0] or os.path.isfile(words[0]))
    agent = command == "demo" and words[:1] == ["agent"]
    file = words[0] if has_file else None
    keys = parse_overrides(words[1:] if has_file or agent else words)
    if command not in ("report", "export"):
        # Before the slow imports, so that a typo shows at once.
        config = load_config(file, {"environment": "", **keys} if agent else keys)
    if command in ("demo", "train", "eval", "check") and "torch" not in sys.modules:
        with quick_imports():
            importlib.import_module("tapetum.launch.run")
    if command in ("demo", "train"):
        if command == "demo":
            task = importlib.import_module("tapetum.demo.agent" if agent else "tapetum.demo")
            keys.setdefault("output", "runs/agent" if agent else "runs/demo")
            file = task.write_task(Path(keys["output"]).expanduser() / "task")
        run = api.train(config=file, **keys)
        if os.environ.get("RANK", "0") != "0":  # under torchrun, the first rank speaks for all
            return
        if len(run.evaluations) > 1:
            _show(
                f"Held-out reward: {run.evaluations[0]['reward']:.3f} before, {run.evaluations[-1]['reward']:.3f} after"
            )
        _show(f"Model:  {run.path / 'final'}\nReport: {run.path / 'report.html'}")
    elif command == "eval":
        _show(json.dumps(api.evaluate(config=file, **keys)))
    elif command == "report":
        _show(str(api.report(arguments.run)))
    elif command == "export":
        _show(str(api.export(arguments.run, arguments.dir)))
    elif command == "check":
        from tapetum.trainer.check import check

        check(config, _show)
    else:
        from tapetum.trainer.score import score

        score(arguments.responses, load_config(None, {"reward": "math", **keys}), _show)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    show_log()
    try:
        _run(arguments)
    except BrokenPipeError:  # the reader has what it wanted, as in `| head`; but a run is not finished
        silence(1)
        return 128 + signal.SIGPIPE if arguments.command in ("demo", "train") else 0
    except (UserError, OSError) as error:
        _complain(str(error))
        return 2
    except KeyboardInterrupt as stop:
        resumes = " The same command resumes." if arguments.command in ("demo", "train") else ""
        _complain(f"stopped.{resumes}")
        return 128 + getattr(stop, "number", 2)
    return 0
