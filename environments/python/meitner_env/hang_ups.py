"""The router half-closes a connection when its caller leaves, and then waits to hear that the call has ended.

uvicorn closes its socket at once, which is how the function learns of the hang-up. So we keep a duplicate.
"""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Awaitable
from typing import Any

_ENDED = b"HTTP/1.1 499 Client Closed Request\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
# A function may never end, and we cannot see the router give up.
_MOST_KEPT = 256

# Both by the `id` of the call's scope.
_running: set[int] = set()
_kept: dict[int, socket.socket] = {}


def keeping_connections(base: Any) -> Any:
    """Extends one of uvicorn's HTTP protocols."""

    class Protocol(base):  # type: ignore[misc]
        def eof_received(self) -> Any:
            if self.cycle and (call := id(self.cycle.scope)) in _running:
                if len(_kept) >= _MOST_KEPT:
                    _kept.pop(next(iter(_kept))).close()
                with contextlib.suppress(OSError):
                    _kept[call] = self.transport.get_extra_info("socket").dup()
            return super().eof_received()

    return Protocol


async def follow(scope: Any, call: Awaitable[Any]) -> Any:
    _running.add(id(scope))
    try:
        return await call
    finally:
        _running.remove(id(scope))
        if connection := _kept.pop(id(scope), None):
            with connection, contextlib.suppress(OSError):
                connection.send(_ENDED)
