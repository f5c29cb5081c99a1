"""The app of the python-fastapi environment, made from whichever copy of FastAPI is on the path."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from typing import Any

from . import forwarded, hang_ups, relaying

_SUSPECT = {name.encode() for name in relaying.SUSPECT}
# The socket whose handler is running.
_handled: ContextVar[Any] = ContextVar("handled", default=None)


class Clients(list[Any]):
    """The accepted sockets. A loop over them misses none when another leaves meanwhile."""

    def __iter__(self) -> Iterator[Any]:
        return (it for it in self.copy() if it.client_state.name == it.application_state.name == "CONNECTED")


def create(get_function: Callable[[], Any]) -> Any:
    from fastapi import FastAPI, Request, Response, WebSocket
    from fastapi.encoders import jsonable_encoder
    from fastapi.responses import JSONResponse

    clients = Clients()
    request_class, socket_class = (
        _with_callers_url(Request),
        _listed_in(clients, _with_callers_url(WebSocket)),
    )

    @functools.cache
    def bound_function() -> Any:
        function = get_function()
        takes_clients = "clients" in inspect.signature(function).parameters
        return functools.partial(function, clients=clients) if takes_clients else function

    async def invoke(connection: Any) -> Any:
        result = bound_function()(connection)
        return await result if inspect.isawaitable(result) else result

    async def call(scope: Any, receive: Any, send: Any) -> None:
        _describe_caller(scope)
        if scope["type"] == "http":
            result = await hang_ups.follow(scope, invoke(request_class(scope, receive, send)))
            response = result if isinstance(result, Response) else JSONResponse(jsonable_encoder(result))
            if response is result:
                await _correct_headers(response, scope["method"])
            await response(scope, receive, send)
        else:
            socket = socket_class(scope, receive, send)
            _handled.set(socket)
            try:
                await invoke(socket)
            finally:
                # By identity: sockets compare as mappings in some versions.
                clients[:] = [it for it in clients.copy() if it is not socket]

    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.router.default = call
    app.middleware_stack = app.build_middleware_stack()
    return app


def _describe_caller(scope: Any) -> None:
    headers = {
        name.decode(): value.decode("latin-1")
        for name, value in scope["headers"]
        if name in (b"x-forwarded-proto", b"x-forwarded-prefix")
    }
    if forwarded.is_secure(headers):
        scope["scheme"] = "https" if scope["type"] == "http" else "wss"
    # `base_url` reads this one. `root_path` would claim that the path begins with the prefix.
    scope["app_root_path"] = forwarded.prefix(headers)


def _with_callers_url(base: Any) -> Any:
    from fastapi.datastructures import URL

    class CallersURL(URL):  # type: ignore[misc]
        """Its `path` alone lacks the prefix, as functions route by it."""

        own_path: str | None = None

        @property
        def path(self) -> Any:
            return self.own_path or super().path

    class Connection(base):  # type: ignore[misc]
        @functools.cached_property
        def url(self) -> Any:
            own = super().url
            if "x-forwarded-prefix" not in self.headers:
                return own
            target = forwarded.target(self.headers) or forwarded.prefix(self.headers) + own.path
            url = CallersURL(str(own.replace(path=target.partition("?")[0])))
            url.own_path = own.path
            return url

    Connection.__name__ = base.__name__
    return Connection


def _listed_in(clients: Clients, base: Any) -> Any:
    from fastapi import WebSocketDisconnect

    class WebSocket(base):  # type: ignore[misc]
        async def accept(self, *args: Any, **kwargs: Any) -> None:
            await super().accept(*args, **kwargs)
            clients.append(self)

        async def send(self, message: Any) -> None:
            try:
                await super().send(message)
            except (WebSocketDisconnect, RuntimeError):
                # One client's leaving must not end another's broadcast.
                if (sender := _handled.get()) is None or sender is self:
                    raise

    return WebSocket


async def _correct_headers(response: Any, method: str) -> None:
    body = getattr(response, "body", None)
    if any(name in _SUSPECT for name, _ in response.raw_headers):
        headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in response.raw_headers]
        is_stream = hasattr(response, "body_iterator")
        start = await _peek(response) if is_stream and relaying.coding_of(headers) else body or b""
        response.raw_headers[:] = [
            (name.encode("latin-1"), value.encode("latin-1"))
            for name, value in relaying.corrected(headers, start)
        ]
    if body is not None and method != "HEAD" and response.status_code not in (204, 304):
        response.headers["content-length"] = str(len(body))


async def _peek(response: Any) -> bytes:
    pieces = response.body_iterator.__aiter__()
    first: Any = b""
    async for first in pieces:
        if first:
            break

    async def again() -> AsyncIterator[Any]:
        yield first
        async for piece in pieces:
            yield piece

    response.body_iterator = again()
    return first.encode() if isinstance(first, str) else bytes(first)
