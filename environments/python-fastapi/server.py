"""The python-fastapi environment: serves one function that takes a `fastapi.Request`.

The shared server answers until the function is loaded, which works without FastAPI and so can report that
it is missing. Then uvicorn takes over the listening socket.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import os
import select
import socket
import sys
from typing import Any

sys.path.insert(0, os.path.join(os.path.dirname(os.path.dirname(os.path.realpath(__file__))), "python"))

from meitner_env import fastapi_app, hang_ups, loading, serving
from meitner_env.wire import Exchange

PREINSTALLED = {"fastapi", "starlette", "pydantic", "uvicorn", "anyio", "click", "h11", "typing_extensions"}
FOREVER_SECONDS = 10**9


class Environment:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.function: loading.Function | None = None
        self.server: Any = None
        asyncio.set_event_loop(self.loop)

    def prepare(self) -> None:
        import uvicorn

        app = fastapi_app.create(lambda: self.function)
        config = uvicorn.Config(
            app, lifespan="off", access_log=False, log_level="warning", timeout_keep_alive=FOREVER_SECONDS
        )
        config.load()
        config.http_protocol_class = hang_ups.keeping_connections(config.http_protocol_class)
        self.server = uvicorn.Server(config)
        self.server.handle_exit = lambda *_: os._exit(0)

    def install(self, path: str, entry_point: str) -> None:
        if loading.brings_any(path, {"fastapi", "starlette", "pydantic"}):
            self._forget_libraries()
            loading.add_package(path)
        if not self.server:
            self.prepare()

        async def load() -> None:  # Code that runs at import time may need a running loop.
            self.function = loading.load(path, entry_point, PREINSTALLED)

        self.loop.run_until_complete(load())

    def _forget_libraries(self) -> None:
        """A vendored FastAPI brings its own dependencies, which must not mix with the preloaded ones."""
        self.server = None
        packages = (*PREINSTALLED, "pydantic_core", "annotated_types", "typing_inspection")
        for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
            del sys.modules[name]

    def wait_for_function(self, listener: socket.socket) -> None:
        def handle(exchange: Exchange) -> None:
            exchange.keep_alive = False  # This connection would not reach uvicorn.
            loading.specialize(exchange, self.install, PREINSTALLED)

        waiting = [listener]
        while not self.function:
            ready = select.select(waiting, [], [])[0][0]
            if ready is listener:
                waiting.append(listener.accept()[0])
            else:
                waiting.remove(ready)
                with ready:
                    serving.serve_once(ready, handle)
        for unused in waiting[1:]:
            unused.close()


def main() -> None:
    logging.basicConfig(level=os.environ.get("LOG_LEVEL", "INFO").upper(), stream=sys.stdout)
    loading.hide_own_folders()
    loading.add_libraries()
    environment = Environment()
    with contextlib.suppress(ImportError):  # Specializing reports it.
        environment.prepare()
    gc.freeze()
    listener = serving.listen()
    environment.wait_for_function(listener)
    environment.loop.run_until_complete(environment.server.serve([listener]))


if __name__ == "__main__":
    main()
