"""Dependencies that the build installed inside an enclosing folder, which is itself imported as a package."""

from __future__ import annotations

import os
import re
import sys
from importlib.machinery import ModuleSpec
from typing import Any


def folder_of(path: str) -> str:
    """The build works inside enclosing folders, whatever the entry point is."""
    while len(names := os.listdir(path)) == 1:
        inner = os.path.join(path, names[0])
        if os.path.islink(inner) or not os.path.isdir(inner):
            break
        path = inner
    return path


def expose(folder: str, position: int) -> None:
    """Only what pip installed: `pkg/redis.py` is `pkg.redis`, and must not hide the library."""
    names: set[str] = set()
    for child in os.listdir(folder):
        if child.endswith(".dist-info") and os.path.isfile(record := os.path.join(folder, child, "RECORD")):
            with open(record, encoding="utf-8", errors="replace") as file:
                names.update(re.findall(r"(?m)^\w+", file.read()))
    if names:
        # Spelled with a slash, so that the package's own `__path__` keeps its ordinary finder.
        entry = os.path.join(folder, "")
        sys.path_importer_cache[entry] = _Finder(folder, names)
        sys.path.insert(position, entry)


class _Finder:
    def __init__(self, folder: str, names: set[str]) -> None:
        self._folder, self._names = folder, names

    def find_spec(self, name: str, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        import pkgutil  # Slow to load, and most instances never get here.

        finder = pkgutil.get_importer(self._folder)
        return finder.find_spec(name, target) if finder else None
