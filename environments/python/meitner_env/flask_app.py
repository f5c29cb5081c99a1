"""Runs a call inside the real Flask, whichever copy of it the function imports."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

from . import forwarded
from .wire import Exchange, Headers

spares: list[Any] = []  # An app that was made ahead of the function's first call.


def _unquote(path: str) -> str:
    from urllib.parse import unquote  # Like logging, slow to load, and needed only with Flask.

    return unquote(path, "latin-1")


def wsgi_environ(exchange: Exchange) -> dict[str, Any]:
    path, _, query = exchange.target.partition("?")
    prefix = forwarded.prefix(exchange.headers)
    environ: dict[str, Any] = {
        "REQUEST_METHOD": exchange.method,
        "SCRIPT_NAME": _unquote(prefix) if "%" in prefix else prefix,
        "PATH_INFO": _unquote(path) if "%" in path else path,
        "QUERY_STRING": query,
        "SERVER_NAME": "localhost",
        "SERVER_PORT": "8888",
        "SERVER_PROTOCOL": exchange.version,
        "REMOTE_ADDR": "127.0.0.1",
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": "https" if forwarded.is_secure(exchange.headers) else "http",
        "wsgi.input": io.BufferedReader(exchange.body, 1 << 16) if exchange.body else io.BytesIO(),
        "wsgi.input_terminated": True,
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": True,
        "wsgi.multiprocess": False,
        "wsgi.run_once": False,
    }
    for name, value in exchange.headers.items():
        # X_Fission_Foo would pass for X-Fission-Foo, which the router vouches for.
        if "_" in name and name.replace("_", "-").startswith(("x-fission-", "x-forwarded-", "content-")):
            continue
        key = name.upper().replace("-", "_")
        environ[key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else "HTTP_" + key] = value
    return environ


def _with_callers_url(base: Any) -> Any:
    uri_to_iri = sys.modules["werkzeug.urls"].uri_to_iri

    class Request(base):  # type: ignore[misc]
        @cached_property
        def url(self) -> Any:
            target = forwarded.target(self.headers)
            return uri_to_iri(self.host_url.rstrip("/") + target) if target else super().url

        @cached_property
        def base_url(self) -> Any:
            return self.url.partition("?")[0]

    return Request


def create() -> Any:
    import logging

    flask = sys.modules["flask"]
    app = flask.Flask("function", static_folder=None, root_path=".", instance_path="/userfunc/instance")
    app.request_class = _with_callers_url(app.request_class)
    app.url_map.merge_slashes = False
    for rule in ("/", "/<path:path>"):
        app.url_map.add(app.url_rule_class(rule, endpoint="function"))
    app.dispatch_request = lambda *_: flask.request.environ["meitner.view"]()
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(asctime)s - %(levelname)s - %(message)s"))
    logging.getLogger(app.name).handlers = [handler]
    app.logger.setLevel(logging.DEBUG)
    app.logger.propagate = False
    return app


def send(app: Any, exchange: Exchange, view: Callable[[], Any]) -> None:
    started: list[tuple[str, Headers]] = []
    environ = wsgi_environ(exchange)
    environ["meitner.view"] = view
    body = app(environ, lambda status, headers, exc_info=None: started.append((status, headers)))
    status, headers = started[-1]
    length = next((value for name, value in headers if name == "Content-Length"), "")
    if not length.isdigit() or int(length) > 1 << 20:
        return exchange.send(status, headers, body)
    try:
        whole = b"".join(body)
        exchange.discard_body()
        exchange.send(status, headers, whole)
    finally:
        if hasattr(body, "close"):
            body.close()
