"""Calls the function: plainly, or inside Flask from the moment its code imports Flask."""

from __future__ import annotations

import builtins
import contextlib
import contextvars
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from types import CoroutineType
from typing import Any

from . import flask_app, loading, overlap, results, serving, websocket
from .wire import OWN_THREAD, Exchange, Steps

FLASK_PACKAGES = {"flask", "werkzeug", "jinja2", "markupsafe", "itsdangerous", "click", "blinker"}
PREINSTALLED = FLASK_PACKAGES | {
    *("requests", "urllib3", "certifi", "idna", "charset_normalizer", "chardet", "httplib2", "pyparsing"),
    *("redis", "hiredis", "dateutil", "six", "gevent", "greenlet", "sentry_sdk"),
}

_real_import = builtins.__import__


def _prefer_vendored_flask(path: str) -> None:
    """Forgets all of the preloaded Flask if the package has any part of it, so that versions never mix."""
    if loading.brings_any(path, FLASK_PACKAGES):
        flask_app.spares.clear()
        for name in [name for name in sys.modules if name.partition(".")[0] in FLASK_PACKAGES]:
            del sys.modules[name]


def _is_imported(name: str) -> bool:
    module = sys.modules.get(name)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


def _takes_arguments(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return bool(code is None or code.co_argcount or code.co_flags & 0x04)  # *args


def _names_socket_and_clients(function: Any) -> bool:
    code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
    return code is not None and code.co_argcount >= 2


def _set_up_logging() -> None:
    """Libraries log credentials at DEBUG. A handler would disable the function's own `basicConfig`."""
    logging = sys.modules["logging"]
    level = logging.getLevelName(os.environ.get("LOG_LEVEL", "").upper())
    logging.root.setLevel(level if isinstance(level, int) else logging.INFO)
    logging.lastResort.setLevel(logging.INFO)


class _Call:
    """The exchange while users' code runs outside Flask, and the request context that it got late."""

    def __init__(self, exchange: Exchange | None) -> None:
        self.exchange = exchange
        self.context: Any = None

    def leave_flask(self) -> None:
        context, self.exchange, self.context = self.context, None, None
        if context:
            context.pop()


_call: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("call", default=None)


class Environment:
    def __init__(self) -> None:
        self._function: loading.Function | None = None
        self.is_claimed = False  # Also by a function that then failed to load.
        self._app: Any = None
        self._imported_context = contextvars.Context()
        self._may_overlap: bool | None = None
        self._awaits_logging = False
        self._greenlet: Any = None
        self._clients = websocket.Clients()
        builtins.__import__ = self._import

    def may_overlap(self) -> bool:
        if self._may_overlap is None and self._function:
            self._may_overlap = overlap.is_declared() or overlap.shares_nothing(self._function)
        return bool(self._may_overlap)

    def handle(self, exchange: Exchange) -> None:
        if self._function is None:
            return loading.specialize(exchange, lambda *args: self._install(exchange, *args), PREINSTALLED)
        # Streams take turns on one thread, and each may keep Flask's request.
        exchange.context = self._imported_context.copy()
        try:
            if "upgrade" in exchange.headers and self._wants_socket(exchange):
                exchange.rest = self._socket_steps(exchange)
            elif self._app:
                exchange.context.run(flask_app.send, self._app, exchange, self._invoke)
            else:
                exchange.context.run(self._call_plainly, exchange)
        except BaseException as error:  # Also sys.exit(), which must not end the other requests.
            serving.fail(exchange, error)

    def _install(self, exchange: Exchange, path: str, entry_point: str) -> None:
        self.is_claimed = True
        self._awaits_logging = "logging" not in sys.modules
        if not self._awaits_logging:
            _set_up_logging()
        _prefer_vendored_flask(path)
        with self._flask_on_demand(exchange):
            function = loading.load(path, entry_point, PREINSTALLED)
        if (
            _names_socket_and_clients(function)
            and not overlap.is_declared()
            and overlap.holds_sqlite_connection()
        ):
            self._greenlet = importlib.import_module("greenlet")
        self._imported_context = contextvars.copy_context()
        self._function = function

    def _invoke(self, *args: Any) -> Any:
        assert self._function
        result = self._function(*args)
        if type(result) is CoroutineType:
            return importlib.import_module("asyncio").run(result)
        return result

    def _call_plainly(self, exchange: Exchange) -> None:
        call = _Call(exchange)
        _call.set(call)
        try:
            result = self._invoke()
        except Exception as error:
            if not self._app:
                raise
            result = error
        finally:
            call.leave_flask()
        if not self._app:
            exchange.discard_body()
            return results.send(exchange, result)

        def replay() -> Any:
            if isinstance(result, Exception):
                raise result
            return result

        return flask_app.send(self._app, exchange, replay)

    def _wants_socket(self, exchange: Exchange) -> bool:
        return _takes_arguments(self._function) and exchange.headers["upgrade"].lower() == "websocket"

    def _socket_steps(self, exchange: Exchange) -> Steps:
        """A handler blocks, so it needs a thread, unless SQLite binds it to ours. Then it is a greenlet."""
        if not self._greenlet:
            yield OWN_THREAD
            return self._serve_socket(exchange, None)

        def yield_for(need: int) -> None:
            if self._greenlet.getcurrent() is handler:
                handler.parent.switch(need)

        handler = self._greenlet.greenlet(lambda: self._serve_socket(exchange, yield_for))
        handler.gr_context = contextvars.copy_context()
        while (need := handler.switch()) is not None:
            yield need

    def _serve_socket(self, exchange: Exchange, yield_for: Callable[[int], None] | None) -> None:
        client = websocket.WebSocket(exchange, yield_for)
        websocket.handled.set(client)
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
        if self._awaits_logging and _is_imported("logging"):
            self._awaits_logging = False
            _set_up_logging()
        call = _call.get()
        if (
            call
            and call.exchange
            and (self._app or (not level and name.partition(".")[0] in ("flask", "werkzeug")))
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
        call = _Call(exchange)
        _call.set(call)
        try:
            yield
        finally:
            call.leave_flask()

    def _enter_flask(self) -> None:
        if (call := _call.get()) and (exchange := call.exchange):
            call.exchange = None
            self._app = self._app or next(iter(flask_app.spares), None) or flask_app.create()
            context = self._app.request_context(flask_app.wsgi_environ(exchange))
            context.push()
            call.context = context
