"""Whether a function's calls may overlap, each on a thread of its own.

Fission makes one call at a time, on the thread that imported the code. Functions rely on that without
knowing: they share a database connection, a counter or a file name between calls, or set an alarm. So calls
overlap only if the user says that they can, or if the code plainly has nothing to share.
"""

from __future__ import annotations

import gc
import os
import re
import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any

_SAFE_MODULES = {
    *("__future__", "asyncio", "base64", "collections", "datetime", "dateutil", "flask", "hashlib", "hmac"),
    *("html", "http", "itertools", "json", "logging", "math", "os", "re", "redis", "requests", "secrets"),
    *("socket", "string", "time", "typing", "urllib", "urllib3", "uuid", "werkzeug"),
}
# Ways to reach files, or the state of a process or thread, with those modules and the built-ins.
_SHARING_NAMES = {
    *("open", "save", "system", "popen", "chdir", "putenv", "get_event_loop", "current_app"),
    *("globals", "vars", "setattr", "exec", "eval", "__import__", "__dict__"),
}
_CONSTANTS = (type(None), int, float, str, bytes, re.Pattern)


def is_declared() -> bool:
    return os.environ.get("WSGI_MULTITHREAD", "").lower() in ("true", "1")


def holds_sqlite_connection() -> bool:
    """Such a connection refuses all threads but the one that opened it."""
    sqlite = sys.modules.get("sqlite3")
    # Before Python 3.10, the collector knows only what refers to one.
    return sqlite is not None and any(
        issubclass(type(it), sqlite.Connection) for it in gc.get_referents(*gc.get_objects())
    )


def shares_nothing(function: Any) -> bool:
    """Errs towards no."""
    if type(function) is not FunctionType:
        return False
    namespace = function.__globals__
    values = [value for name, value in namespace.copy().items() if not name.startswith("__")]
    return all(_is_stateless(value, namespace) for value in (function, *values))


def _is_stateless(value: Any, namespace: dict[str, Any]) -> bool:
    kind = type(value)  # `isinstance` would look behind Flask's proxies.
    if issubclass(kind, _CONSTANTS) or kind.__name__ in ("LocalProxy", "Logger", "RootLogger", "_Feature"):
        return True
    if kind in (tuple, frozenset):
        return all(_is_stateless(item, namespace) for item in value)
    if kind is ModuleType:
        return _is_safe(value.__name__)
    if kind is FunctionType and value.__globals__ is namespace:
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        holds_state = value.__closure__ or vars(value) or not _is_stateless(defaults, namespace)
        return not holds_state and _stores_nothing(value.__code__)
    is_definition = kind in (FunctionType, type(len)) or issubclass(kind, type)
    return is_definition and _is_safe(value.__module__ or "")


def _is_safe(module: str) -> bool:
    return module.partition(".")[0] in _SAFE_MODULES


def _stores_nothing(code: CodeType) -> bool:
    import dis  # Slow to load, and most instances never ask.

    for step in dis.get_instructions(code):
        if step.opname in ("STORE_GLOBAL", "STORE_ATTR"):
            return False
        if step.opname == "IMPORT_NAME" and not _is_safe(step.argval):
            return False
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return _SHARING_NAMES.isdisjoint(code.co_names) and all(map(_stores_nothing, inner))
