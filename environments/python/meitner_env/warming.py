"""What an instance does while it waits in a pool, so that its first call need not."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import socket
import sys
from collections.abc import Callable
from typing import Any

from . import flask_app, loading, results, serving
from .wire import Exchange

REQUEST = b"POST /?a=b HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{}"


def prepare() -> None:
    loading.hide_own_folders()
    loading.add_libraries()
    gc.freeze()


def claim_wait_seconds() -> float:
    """How long a call that waits for this instance is given to claim it first.

    Such a call would wait for the import of Flask too, which takes far longer than all else, and which
    its function may not need.
    """
    return 0.01 if "flask" in sys.modules else 0.25


def load_flask() -> None:
    """Does nothing while Flask is not installed, and once it is loaded."""
    if "flask" in sys.modules:
        return
    loading.add_libraries()
    with contextlib.suppress(ImportError):
        importlib.import_module("flask")
        # An app that has served refuses new hooks, so the function gets a fresh one.
        flask_app.spares.append(flask_app.create())
        flask_app.spares[0].url_map.update()
        warm_up()


def warm_up() -> None:
    """Answers made-up requests. That fills caches and, after a fork, copies the pages that a call writes."""
    load_flask()
    _answer(lambda exchange: results.send(exchange, {"a": compile("0", "", "eval").co_name}))
    if flask := sys.modules.get("flask"):

        def view() -> Any:
            return [flask.request.args, flask.request.get_json(force=True)]

        _answer(lambda exchange: flask_app.send(_warm_up_app(), exchange, view))
    gc.freeze()


@functools.cache
def _warm_up_app() -> Any:
    return flask_app.create()


def _answer(handle: Callable[[Exchange], None]) -> None:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(REQUEST)
        serving.serve_once(ours, handle)
