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
from tapetum.utils.secrets import redacted

_folders: list[str] = []  # of the files loaded so far
_loaded: dict[str, ModuleType] = {}  # those files, and the neighbours that they imported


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


def forget_user_code() -> None:
    """Each run reads the user's files anew, since they may have been edited after an earlier run in this process."""
    while _loaded:
        sys.modules.pop(_loaded.popitem()[0], None)
    importlib.invalidate_caches()


def load_file(path: Path) -> ModuleType:
    """It can import its neighbours and its own package. An installed library wins over a neighbour of its name."""
    path = path.absolute()
    if known := next((module for module in _loaded.values() if module.__file__ == str(path)), None):
        return known
    package = path.parent
    while (package.parent / "__init__.py").exists():
        package = package.parent
    _search_beside(path.parent, package.parent)
    before = set(sys.modules)
    # Python tells a cached file from an edited one by its size and its second, which a quick edit may both keep.
    usual, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return _import(path, package)
    finally:
        sys.dont_write_bytecode = usual
        for name in sys.modules.keys() - before:
            file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "/")
            is_library = name.startswith("tapetum") or "site-packages" in file.parts
            if file == path or (file.is_relative_to(package) and not is_library):
                _loaded[name] = sys.modules[name]


def _import(path: Path, package: Path) -> ModuleType:
    name = _importable_name(path.stem, path)
    if re.search(rb"^\s*from \.", path.read_bytes(), re.M):
        top = _importable_name(package.name, package / "__init__.py")
        name = ".".join([top, *path.parent.relative_to(package).parts, path.stem.replace(".", "_")])
        if top not in sys.modules:
            _import_package(top, package)
    try:
        return _execute(name, path)
    except (ImportError, AttributeError) as error:  # the file may have meant its neighbour after all
        hidden = getattr(getattr(error, "obj", None), "__name__", None) or error.name or ""
        if not (path.parent / f"{hidden}.py").exists() or hidden not in sys.modules:
            raise
        _execute(hidden, path.parent / f"{hidden}.py")
        return _execute(name, path)


def _importable_name(name: str, file: Path) -> str:
    """Its own name, so that its own process pool can import it, unless another module has that."""
    spec = importlib.util.find_spec(name) if name.isidentifier() and name not in sys.modules else None
    return name if spec and spec.origin == str(file) else f"_tapetum_user_{zlib.crc32(bytes(file))}"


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
    """Another file's neighbours make way for those of this one that have the same names."""
    for name, module in _loaded.items():
        if "." not in name and Path(str(module.__file__)).parent != folder and (folder / f"{name}.py").exists():
            sys.modules.pop(name, None)
    _folders[:] = dict.fromkeys([str(folder), *_folders])
    ours = dict.fromkeys([*_folders, str(above), str(Path.cwd())])
    sys.path[:] = [entry for entry in sys.path if str(Path(entry).absolute()) not in _folders]
    sys.path += [entry for entry in ours if entry not in sys.path]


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
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def describe_error(error: BaseException) -> str:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not re.search(
            r"^<frozen|/tapetum/(utils|rewards|envs|algorithm|workers)/|/asyncio/|/site-packages/openai/",
            frame.filename,
        )
    ]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {brief(redacted(str(error)), 400)}{place}"
