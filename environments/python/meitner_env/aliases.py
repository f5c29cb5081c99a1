"""Module names for a function's code where it cannot have its own, here and in `multiprocessing` children.

A child that is not forked runs its parent's main file, and then imports what it is to call by name. This
file stands in for the server as that main file, so it imports nothing of ours.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any

FILE = "mod"  # A function that is one file, as in Fission.
PACKAGE = "_function"  # The function's folder, for an entry module whose name is taken.
_PATH_VARIABLE = "MEITNER_FUNCTION_PATH"


class Finder:
    @staticmethod
    def find_spec(name: str, *_: Any) -> ModuleSpec | None:
        path = os.environ.get(_PATH_VARIABLE, "")
        if name == FILE and os.path.isfile(path):
            return importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, path))
        if name == PACKAGE and os.path.isdir(path):
            spec = ModuleSpec(name, None)
            spec.submodule_search_locations = [path]
            return spec
        return None


def add_finder() -> None:
    if Finder not in sys.meta_path:
        sys.meta_path.insert(0, Finder)


def tell_children(path: str) -> None:
    os.environ[_PATH_VARIABLE] = os.path.abspath(path)
    sys.modules["__main__"].__file__ = __file__


if __name__ == "__mp_main__":
    add_finder()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
