"""Calls the function: plainly, or inside Flask from the moment its code imports Flask."""

from __future__ import annotations

import builtins
import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from types import CoroutineType
from typing import Any

from . import flask_app, loading, results
from .websocket import WebSocket
from .wire import Exchange

FLASK_FAMILY = {"flask", "werkzeug", "jinja2", "markupsafe", "itsdangerous", "click", "blinker"}
PREINSTALLED = FLASK_FAMILY | {
    *("requests", "urllib3", "certifi", "idna", "charset_normalizer", "chardet", "httplib2", "pyparsing"),
    *("redis", "hiredis", "dateutil", "six", "gevent", "greenlet", "sentry_sdk"),
}

_real_import = builtins.__import__


def _prefer_vendored_flask(path: str) -> None:
    """Forgets all of the preloaded Flask if the package has any part of it, so that versions never mix."""
    if os.path.isdir(path) and not FLASK_FAMILY.isdisjoint(os.listdir(path)):
        flask_app.spares.clear()
        for name in [name for name in sys.modules if name.partition(".")[0] in FLASK_FAMILY]:
            del sys.modules[name]


def _is_imported(name: str) -> bool:
    module = sys.modules.get(name)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


class _Call(threading.local):
    """A thread's exchange while it runs users' code outside Flask, and the context that it got late."""

    exchange: Exchange | None = None
    context: Any = None


class Environment:
    def __init__(self) -> None:
        self._function: loading.Function | None = None
        self.is_claimed = False  # Also by a function that then failed to load.
        self._app: Any = None
        self._call = _Call()
        self._loading = threading.Lock()
        self._clients: list[WebSocket] = []
        builtins.__import__ = self._import

    def handle(self, exchange: Exchange) -> None:
        if self._function is None:
            with self._loading:
                if self._function is None:
                    return self._specialize(exchange)
        try:
            if "upgrade" in exchange.headers and self._wants_socket(exchange):
                self._serve_socket(exchange)
            elif self._app:
                flask_app.send(self._app, exchange, self._invoke)
            else:
                self._call_plainly(exchange)
        except BaseException as error:  # Also sys.exit(), which must not end the other requests.
            if exchange.answered and isinstance(error, ConnectionError):
                raise
            sys.stderr.write(loading.describe(error))
            if exchange.answered:
                exchange.keep_alive = False
            else:
                exchange.send_text(500, "Internal Server Error\n")

    def _specialize(self, exchange: Exchange) -> None:
        def install(path: str, entry_point: str) -> None:
            self.is_claimed = True
            _prefer_vendored_flask(path)
            with self._flask_on_demand(exchange):
                self._function = loading.load(path, entry_point, PREINSTALLED)

        loading.specialize(exchange, install, PREINSTALLED)

    def _invoke(self, *args: Any) -> Any:
        assert self._function
        result = self._function(*args)
        if type(result) is CoroutineType:
            return importlib.import_module("asyncio").run(result)
        return result

    def _call_plainly(self, exchange: Exchange) -> None:
        call = self._call
        call.exchange = exchange
        try:
            result = self._invoke()
        except Exception as error:
            if not self._app:
                raise
            result = error
        finally:
            self._leave_flask()
        if not self._app:
            exchange.discard_body()
            return results.send(exchange, result)

        def replay() -> Any:
            if isinstance(result, Exception):
                raise result
            return result

        return flask_app.send(self._app, exchange, replay)

    def _wants_socket(self, exchange: Exchange) -> bool:
        code = getattr(self._function, "__code__", None)
        takes_arguments = code is None or code.co_argcount or code.co_flags & 0x04  # *args
        return bool(takes_arguments) and exchange.headers["upgrade"].lower() == "websocket"

    def _serve_socket(self, exchange: Exchange) -> None:
        client = WebSocket(exchange)
        self._clients.append(client)
        try:
            with self._flask_on_demand(exchange):
                if self._app:
                    self._enter_flask()
                self._invoke(client, self._clients)
        finally:
            client.close()
            if client in self._clients:
                self._clients.remove(client)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        """Sees every import statement, also of a Flask that is preloaded and so never looked for."""
        module = _real_import(name, globals, locals, fromlist, level)
        if self._call.exchange and (
            self._app or (not level and name.partition(".")[0] in ("flask", "werkzeug"))
        ):
            if "flask" not in sys.modules and _is_imported("werkzeug"):
                # Only Flask knows what to do with its responses and exceptions.
                with contextlib.suppress(ImportError):
                    importlib.import_module("flask")
            if _is_imported("flask"):
                self._enter_flask()
        return module

    @contextlib.contextmanager
    def _flask_on_demand(self, exchange: Exchange) -> Iterator[None]:
        self._call.exchange = exchange
        try:
            yield
        finally:
            self._leave_flask()

    def _enter_flask(self) -> None:
        exchange, self._call.exchange = self._call.exchange, None
        if exchange:
            self._app = self._app or next(iter(flask_app.spares), None) or flask_app.create()
            context = self._app.request_context(flask_app.wsgi_environ(exchange))
            context.push()
            self._call.context = context

    def _leave_flask(self) -> None:
        call = self._call
        context, call.exchange, call.context = call.context, None, None
        if context:
            context.pop()
