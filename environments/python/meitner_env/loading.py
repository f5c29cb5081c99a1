"""Specialization: finds the function, imports it, and explains a failure."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import re
import sys
import traceback
from collections.abc import Callable, Collection
from importlib.machinery import PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from . import aliases, dependencies
from .wire import Exchange

Function = Callable[..., Any]

_indented_imports = re.compile(rb"\n[ \t]+(?:from|import) +(\w+)").findall
_OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))) + "/python"


def add_libraries() -> None:
    """Puts the libraries that were installed on demand, perhaps since we started, on the path."""
    folder = os.environ.get("MEITNER_LIBRARIES")
    if folder and folder not in sys.path and os.path.isdir(folder):
        sys.path.insert(after_standard_library(), folder)


def after_standard_library() -> int:
    libraries = os.environ.get("MEITNER_LIBRARIES")
    found = (i for i, folder in enumerate(sys.path) if folder.endswith("-packages") or folder == libraries)
    return next(found, len(sys.path))


def hide_own_folders() -> None:
    """Keeps `import server` from finding us instead of the function's own module."""
    sys.path[:] = [folder for folder in sys.path if not os.path.exists(os.path.join(folder, "libraries.txt"))]


def add_package(path: str) -> None:
    """Vendored packages come before preinstalled ones, but after the standard library."""
    position = after_standard_library()
    if (inner := dependencies.folder_of(path)) != path:
        dependencies.expose(inner, position)
    sys.path.insert(position, path)
    sys.path_importer_cache.pop(path, None)


def brings_any(path: str, libraries: set[str]) -> bool:
    return os.path.isdir(path) and not libraries.isdisjoint(os.listdir(dependencies.folder_of(path)))


def load(path: str, entry_point: str, preinstalled: Collection[str]) -> Function:
    module_name, _, name = entry_point.rpartition(".")
    name = name or "main"
    aliases.tell_children(path)
    if os.path.isdir(path):
        add_package(path)
        module = _import_entry(path, module_name.replace("/", ".") or "main", preinstalled)
    else:
        module = _import_file(path)
    function: Function | None = getattr(module, name, None)
    if not callable(function):
        offered = [key for key, value in vars(module).items() if type(value) is type(load)]
        raise LookupError(
            f"{module.__file__} has no function {name!r} (it has: {', '.join(offered) or 'none'}); "
            "set the entry point to MODULE.FUNCTION"
        )
    _import_deferred(module, preinstalled)
    return function


def _import_entry(folder: str, name: str, preinstalled: Collection[str]) -> ModuleType:
    """The entry module is the package's, whatever else has its name."""
    top = name.partition(".")[0]
    if _is_shadowed(folder, top):
        aliases.add_finder()
        name = f"{aliases.PACKAGE}.{name}"
    if top in preinstalled and os.path.isfile(file := os.path.join(folder, f"{top}.py")):
        with open(file, "rb") as source:
            if re.search(rb"(?m)^\s*(from|import) +%b\b" % top.encode(), source.read()):
                raise ImportError(f"{top}.py hides the library {top!r} that it imports; rename the file")
        aliases.add_finder()
        name = f"{aliases.PACKAGE}.{top}"
    try:
        return importlib.import_module(name)
    except (ImportError, AttributeError) as error:
        wanted = error.name if isinstance(error, ImportError) else _module_of(error)
        if wanted and _is_shadowed(folder, taken := wanted.partition(".")[0]):
            raise ImportError(
                f"`import {taken}` gives Python's or a library's module, not the package's; "
                f"rename the package's {taken!r}"
            ) from error
        raise


def _module_of(error: AttributeError) -> str | None:
    owner = getattr(error, "obj", None)
    return owner.__name__ if type(owner) is ModuleType else None


def _is_shadowed(folder: str, name: str) -> bool:
    """Whether the folder has a module of this name, and an import would give another."""
    own = PathFinder.find_spec(name, [folder])
    if not own:
        return False
    found = (
        getattr(sys.modules[name], "__spec__", None)
        if name in sys.modules
        else importlib.util.find_spec(name)
    )
    return not found or found.origin != own.origin


def _import_file(path: str) -> ModuleType:
    loader = SourceFileLoader(aliases.FILE, path)
    module = sys.modules[aliases.FILE] = ModuleType(aliases.FILE)
    module.__file__, module.__loader__ = path, loader
    module.__spec__ = importlib.util.spec_from_file_location(aliases.FILE, path, loader=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))
    return module


def _import_deferred(module: ModuleType, preinstalled: Collection[str]) -> None:
    """A library that is imported inside a function must be missed now, while it can still be installed."""
    if module.__file__:
        with open(module.__file__, "rb") as source:
            for name in map(bytes.decode, _indented_imports(source.read())):
                if name in preinstalled and name not in sys.modules and not importlib.util.find_spec(name):
                    raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def specialize(
    exchange: Exchange, install: Callable[[str, str], None], preinstalled: Collection[str]
) -> None:
    """Answers a request that comes before a function is loaded, calling install(path, entry point)."""
    route = (exchange.method, exchange.target.partition("?")[0])
    if route == ("POST", "/specialize"):
        path, entry_point = "/userfunc/user", ""
    elif route == ("POST", "/v2/specialize"):
        try:
            spec = json.loads(exchange.body.readall() if exchange.body else b"")
            path, entry_point = os.fspath(spec["filepath"]), spec.get("functionName") or ""
        except (ValueError, LookupError, TypeError) as error:
            return exchange.send_text(400, f"bad specialize request: {error!r}\n")
    elif route[1] == "/healthz":
        return exchange.send_text(200, "")
    else:
        return exchange.send_text(500, "no function is loaded yet\n")
    try:
        add_libraries()
        install(path, entry_point)
    except BaseException as error:  # Also sys.exit() at import time.
        cause = describe(error)
        sys.stderr.write(cause)
        missing = _missing_module(error)
        return exchange.send_text(
            500, cause, [("X-Meitner-Missing-Library", missing)] if missing in preinstalled else []
        )
    return exchange.send_text(200, "")


def _missing_module(error: BaseException) -> str:
    causes = (error, error.__cause__, error.__context__)
    return next((cause.name or "" for cause in causes if isinstance(cause, ModuleNotFoundError)), "")


def describe(error: BaseException) -> str:
    """The traceback, without our own frames."""
    report = traceback.TracebackException.from_exception(error)
    hidden = (_OWN_FOLDER, "<frozen importlib", os.path.dirname(importlib.__file__))
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(hidden)]
    return "".join(report.format())
