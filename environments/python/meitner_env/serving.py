"""The listening socket, and which thread serves a request.

The main thread serves whenever it is free. That is fastest, and functions rely on it (see `overlap`). While
a request is still arriving, and between the pieces of an answer, it serves others. If calls may overlap,
those that arrive while one is slow get a thread each.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextvars import Context

from . import loading
from .wire import MAX_HEAD, OWN_THREAD, READABLE, WRITABLE, Connection, Exchange, Steps

SLOW_SECONDS = 0.002
# Without cgroups, all of a stack counts against the memory limit. Python 3.13 overruns 1 MiB on deep JSON.
SOCKET_STACK_SIZE = 2 << 20
NO_THREAD = "this instance cannot start another thread: it has too many calls and WebSockets open\n"

Handler = Callable[[Exchange], None]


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


def serve_once(sock: socket.socket, handle: Handler) -> None:
    """Answers one request, on this thread."""
    with contextlib.suppress(OSError):  # The peer went away.
        exchange = Exchange(Connection(sock))
        handle(exchange)
        for _ in exchange.rest or ():
            exchange.connection.wait_until_writable()
        exchange.discard_body()


def _serve(connection: Connection, handle: Handler, may_overlap: Callable[[], bool]) -> Steps:
    """Answers a connection's requests. Starts once it is readable."""
    connection.read_ahead()
    while True:
        while b"\r\n\r\n" not in connection.buffer and len(connection.buffer) <= MAX_HEAD:
            connection.may_be_slow = False
            yield READABLE
            connection.read_ahead()
        exchange = Exchange(connection)
        while exchange.body and not exchange.body.has_arrived() and not may_overlap():
            yield READABLE
            connection.read_ahead()
        handle(exchange)
        if exchange.rest:
            yield from _finish(exchange, exchange.rest, may_overlap)
        exchange.discard_body()
        if not exchange.keep_alive:
            return
        del exchange  # An idle connection holds no call's data.


def _finish(exchange: Exchange, rest: Steps, may_overlap: Callable[[], bool]) -> Steps:
    run = (exchange.context or Context()).run
    try:
        while (need := run(next, rest, None)) is not None:
            if need == WRITABLE and may_overlap():
                exchange.connection.wait_until_writable()  # So that a generator stays on its thread.
            else:
                yield need
    except GeneratorExit:
        run(rest.close)
        raise
    except BaseException as error:  # Also sys.exit(), which must not end the other requests.
        fail(exchange, error)


def fail(exchange: Exchange, error: BaseException) -> None:
    if not (exchange.answered and isinstance(error, ConnectionError)):
        sys.stderr.write(loading.describe(error))
    if exchange.answered:
        exchange.keep_alive = False
    else:
        exchange.send_text(500, "Internal Server Error\n")


class Server:
    def __init__(self, listener: socket.socket, handle: Handler, may_overlap: Callable[[], bool]) -> None:
        self._listener = listener
        self._handle = handle
        self._may_overlap = may_overlap
        self._connections: dict[int, tuple[Connection, Steps]] = {}
        self._events = select.epoll()
        self._turn = 0  # Odd while the main thread serves.
        self._current = Connection(listener)
        self._active = threading.Event()
        self._starting = threading.Lock()
        listener.setblocking(False)
        self._events.register(listener, select.EPOLLIN)
        threading.Thread(target=self._watchdog, daemon=True).start()

    def serve_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self._serve_next(left)

    def run(self) -> None:
        while True:
            self._serve_next(-1)

    def _serve_next(self, timeout: float) -> None:
        if ready := self._next(timeout):
            self._current = ready[0]
            self._turn += 1
            if not self._active.is_set():
                self._active.set()
            self._advance(*ready)
            self._turn += 1

    def _next(self, timeout: float) -> tuple[Connection, Steps] | None:
        for descriptor, _ in self._events.poll(timeout, 1):
            if ready := self._connections.get(descriptor):
                return ready
            try:
                sock, _ = self._listener.accept()
            except BlockingIOError:
                continue
            except OSError:
                traceback.print_exc()
                time.sleep(0.1)
                continue
            sock.setblocking(True)  # Whatever default timeout the function has set.
            connection = Connection(sock)
            self._connections[sock.fileno()] = connection, _serve(connection, self._handle, self._may_overlap)
            self._events.register(sock, READABLE | select.EPOLLONESHOT)
        return None

    def _advance(self, connection: Connection, steps: Steps) -> None:
        try:
            need = next(steps, None)
        except OSError:
            need = None  # The peer went away.
        except Exception:
            traceback.print_exc()
            need = None
        if need is None:
            self._close(connection)
        elif need == OWN_THREAD:
            self._advance_on_thread(connection, steps, SOCKET_STACK_SIZE)
        else:
            self._events.modify(connection.socket, need | select.EPOLLONESHOT)

    def _close(self, connection: Connection) -> None:
        del self._connections[connection.socket.fileno()]
        self._events.unregister(connection.socket)
        with contextlib.suppress(OSError):
            connection.socket.shutdown(socket.SHUT_RDWR)  # A forked child may hold the socket too.
        connection.socket.close()

    def _watchdog(self) -> None:
        poller = select.poll()
        poller.register(self._events, select.POLLIN)
        while True:
            self._active.wait()
            turn = self._turn
            time.sleep(SLOW_SECONDS)
            if turn % 2:
                while self._turn == turn:
                    if not poller.poll(1000) or self._turn != turn:
                        continue
                    if not self._current.may_be_slow:  # A caller can have its answer before the turn ends.
                        time.sleep(SLOW_SECONDS)
                    elif not self._may_overlap():
                        time.sleep(10 * SLOW_SECONDS)
                    elif ready := self._next(0):
                        self._advance_on_thread(*ready)
            elif self._turn == turn:
                self._active.clear()
                if self._turn != turn:  # A request began just before the flag was cleared.
                    self._active.set()

    def _advance_on_thread(self, connection: Connection, steps: Steps, stack_size: int = 0) -> None:
        try:
            with self._starting:
                usual = threading.stack_size(stack_size)
                try:
                    threading.Thread(target=self._advance, args=(connection, steps), daemon=True).start()
                finally:
                    threading.stack_size(usual)
        except RuntimeError:
            sys.stderr.write(NO_THREAD)
            with contextlib.suppress(OSError):
                connection.write_some(f"HTTP/1.1 503 Busy\r\nConnection: close\r\n\r\n{NO_THREAD}".encode())
            steps.close()
            self._close(connection)
