"""Installs, into the current folder, what its requirements.txt or else its pyproject.toml asks for."""

from __future__ import annotations

import importlib
import importlib.util
import os
import subprocess
import sys
from typing import Any


def pip_install(arguments: list[str]) -> None:
    if not importlib.util.find_spec("pip"):
        sys.exit(f"{sys.executable} has no pip; install it (on Debian and Ubuntu: python3-pip)")
    quiet = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_ROOT_USER_ACTION": "ignore", "PIP_NO_INPUT": "1"}
    # -I keeps the source's own modules from standing in for pip's.
    command = [
        sys.executable,
        "-Iu",
        "-m",
        "pip",
        "install",
        "--no-warn-conflicts",
        "--target",
        ".",
        *arguments,
    ]
    sys.exit(subprocess.call(command, env={**os.environ, **quiet}))


def read_project() -> dict[str, Any]:
    for parser in ("tomllib", "pip._vendor.tomli", "tomli"):
        try:
            toml = importlib.import_module(parser)
        except ImportError:
            continue
        with open("pyproject.toml", encoding="utf-8-sig") as file:
            try:
                return dict(toml.loads(file.read()))
            except ValueError as error:
                sys.exit(f"pyproject.toml is not valid: {error}")
    sys.exit("reading pyproject.toml needs Python 3.11 or a newer pip; or add a requirements.txt")


def main() -> None:
    names = {name.lower(): name for name in sorted(os.listdir())}
    if "requirements.txt" in names:
        pip_install(["--requirement", names["requirements.txt"]])
    elif "pyproject.toml" in names:
        settings = read_project()
        project = settings.get("project", {})
        if project.get("dependencies"):
            pip_install(["--", *project["dependencies"]])
        elif "dependencies" in project.get("dynamic", []) or "poetry" in settings.get("tool", {}):
            pip_install(["."])  # Only the project's build backend knows them.
    print(
        "No dependencies in requirements.txt or pyproject.toml at the top of the source: nothing to install"
    )


if __name__ == "__main__":
    main()
