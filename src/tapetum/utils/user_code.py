"""Load `file.py:name`, with the imports that the file expects."""

import importlib
import importlib.util
import logging
import re
import sys
import traceback
import zlib
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from tapetum.errors import UserError, brief

_folders: list[str] = []  # of the files loaded so far


def provide_module(name: str, **members: Any) -> None:
    """Stand in for the few names that users' files import from another trainer, unless that is installed."""
    top = name.partition(".")[0]
    if not getattr(sys.modules.get(top), "is_stand_in", False) and importlib.util.find_spec(top):
        return
    parts = name.split(".")
    for depth in range(1, len(parts) + 1):
        path = ".".join(parts[:depth])
        if path not in sys.modules:
            sys.modules[path] = importlib.util.module_from_spec(ModuleSpec(path, None, is_package=True))
            vars(sys.modules[path]).update(is_stand_in=True, get_logger=lambda: logging.getLogger(top))
            if depth > 1:
                setattr(sys.modules[path.rpartition(".")[0]], parts[depth - 1], sys.modules[path])
    vars(sys.modules[name]).update(members)


def load_file(path: Path) -> ModuleType:
    """It can import its neighbours and its own package. An installed library wins over a neighbour of its name."""
    path = path.absolute()
    package = path.parent
    while (package.parent / "__init__.py").exists():
        package = package.parent
    alias = f"_tapetum_user_{zlib.crc32(bytes(package))}"
    name = ".".join([alias, *path.parent.relative_to(package).parts, path.stem.replace(".", "_")])
    if name in sys.modules:
        return sys.modules[name]
    _search_beside(path.parent, package.parent)
    if re.search(rb"^\s*from \.", path.read_bytes(), re.M) and alias not in sys.modules:
        _import_package(alias, package)
    try:
        return _execute(name, path)
    except (ImportError, AttributeError) as error:  # the file may have meant its neighbour after all
        hidden = getattr(getattr(error, "obj", None), "__name__", None) or error.name or ""
        if not (path.parent / f"{hidden}.py").exists() or hidden not in sys.modules:
            raise
        _execute(hidden, path.parent / f"{hidden}.py")
        return _execute(name, path)


def load_function(function: str | Callable[..., Any], key: str) -> Callable[..., Any]:
    """For code that runs in this process. `key` is its config key."""
    if not isinstance(function, str):
        return function
    file, _, name = function.rpartition(":")
    if not Path(file).is_file():
        raise UserError(f"{key}: {function} must be file.py:function, and there is no such file")
    try:
        found = attrgetter(name)(load_file(Path(file)))
    except Exception as error:
        raise UserError(f"{key}: cannot load {function}. {describe_error(error)}") from error
    if not callable(found):
        raise UserError(f"{key}: {function} is not a function")
    return found


def _search_beside(folder: Path, above: Path) -> None:
    """Another file's neighbours are forgotten, since they may have the same names as this one's."""
    for name, module in list(sys.modules.items()):
        home = str(Path(getattr(module, "__file__", None) or "/").parent)
        if "." not in name and home in _folders and home != str(folder):
            del sys.modules[name]
    _folders.insert(0, str(folder))
    ours = [*_folders, str(above), str(Path.cwd())]
    sys.path[:] = [entry for entry in sys.path if str(Path(entry).absolute()) not in _folders] + ours


def _import_package(alias: str, folder: Path) -> None:
    if (folder / "__init__.py").exists():
        _execute(alias, folder / "__init__.py")
    else:
        sys.modules[alias] = importlib.util.module_from_spec(ModuleSpec(alias, None, is_package=True))
        sys.modules[alias].__path__ = [str(folder)]


def _execute(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def describe_error(error: BaseException) -> str:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not re.search(r"^<frozen|/tapetum/(utils|rewards|envs|algorithm)/|/asyncio/", frame.filename)
    ]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {brief(str(error), 400)}{place}"
