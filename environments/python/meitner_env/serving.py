"""The listening socket, and which thread serves a request.

The main thread serves whenever it is free. That is fastest, and functions rely on it: Fission has no
other thread, so they keep SQLite connections from import time and set alarms. Requests that arrive while
one is slow get a thread each.
"""

from __future__ import annotations

import os
import select
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable

from .wire import Connection, Exchange

SLOW_SECONDS = 0.002
ONCE = select.EPOLLIN | select.EPOLLONESHOT


def listen() -> socket.socket:
    """Listens where the contract says, and says so."""
    for number in (signal.SIGTERM, signal.SIGINT):
        # The default action also ends a busy process, but a container's first process has none.
        signal.signal(number, (lambda *_: os._exit(0)) if os.getpid() == 1 else signal.SIG_DFL)
    if path := os.environ.get("MEITNER_SOCKET"):
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(path)
        listener.listen(4096)
    else:
        both = socket.has_dualstack_ipv6()
        listener = socket.create_server(
            ("", int(os.environ.get("RUNTIME_PORT") or 8888)),
            family=socket.AF_INET6 if both else socket.AF_INET,
            dualstack_ipv6=both,
            backlog=4096,
        )
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Accepted sockets inherit it.
    if ready := os.environ.pop("MEITNER_READY_FD", None):
        os.write(int(ready), b"\n")
        os.close(int(ready))
    return listener


def serve(connection: Connection, handle: Callable[[Exchange], None]) -> bool:
    """Answers the requests that have arrived. Returns whether the connection can take more."""
    try:
        while True:
            exchange = Exchange(connection)
            handle(exchange)
            exchange.discard_body()
            if not exchange.keep_alive or not connection.buffer:
                return exchange.keep_alive
    except OSError:
        return False  # The peer went away.
    except Exception:
        traceback.print_exc()
        return False


class Server:
    def __init__(self, listener: socket.socket, handle: Callable[[Exchange], None]) -> None:
        self._listener = listener
        self._handle = handle
        self._connections: dict[int, Connection] = {}
        self._events = select.epoll()
        self._turn = 0  # Odd while the main thread serves.
        self._current = Connection(listener)
        self._active = threading.Event()
        listener.setblocking(False)
        self._events.register(listener, select.EPOLLIN)
        threading.Thread(target=self._stand_by, daemon=True).start()

    def serve_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self._serve_next(left)

    def run(self) -> None:
        while True:
            self._serve_next(-1)

    def _serve_next(self, timeout: float) -> None:
        if connection := self._next(timeout):
            self._current = connection
            self._turn += 1
            if not self._active.is_set():
                self._active.set()
            reusable = serve(connection, self._handle)
            self._turn += 1
            self._release(connection, reusable)

    def _next(self, timeout: float) -> Connection | None:
        for descriptor, _ in self._events.poll(timeout, 1):
            if connection := self._connections.get(descriptor):
                return connection
            try:
                sock, _ = self._listener.accept()
            except BlockingIOError:
                continue
            except OSError:
                traceback.print_exc()
                time.sleep(0.1)
                continue
            sock.setblocking(True)  # Whatever default timeout the function has set.
            self._connections[sock.fileno()] = Connection(sock)
            self._events.register(sock, ONCE)
        return None

    def _release(self, connection: Connection, reusable: bool) -> None:
        if reusable:
            connection.may_be_slow = False
            self._events.modify(connection.socket, ONCE)
        else:
            del self._connections[connection.socket.fileno()]
            self._events.unregister(connection.socket)
            connection.socket.close()

    def _stand_by(self) -> None:
        arrivals = select.poll()
        arrivals.register(self._events, select.POLLIN)
        while True:
            self._active.wait()
            turn = self._turn
            time.sleep(SLOW_SECONDS)
            if turn % 2:
                while self._turn == turn:
                    if not arrivals.poll(1000) or self._turn != turn:
                        continue
                    if not self._current.may_be_slow:  # A caller can have its answer before the turn ends.
                        time.sleep(SLOW_SECONDS)
                    elif connection := self._next(0):
                        self._serve_aside(connection)
            elif self._turn == turn:
                self._active.clear()
                if self._turn != turn:  # A request began just before the flag was cleared.
                    self._active.set()

    def _serve_aside(self, connection: Connection) -> None:
        def work() -> None:
            self._release(connection, serve(connection, self._handle))

        try:
            threading.Thread(target=work, daemon=True).start()
        except RuntimeError:
            traceback.print_exc()
            self._release(connection, False)
