"""WebSockets (RFC 6455) with the methods of gevent-websocket, which Fission's functions are given."""

from __future__ import annotations

import base64
import contextlib
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from .wire import READABLE, WRITABLE, BadRequest, Exchange

TEXT, BINARY, CLOSE, PING, PONG = 1, 2, 8, 9, 10
MAX_MESSAGE = 100 << 20
STALL_SECONDS = 5

# The socket whose handler is running.
handled: ContextVar[WebSocket | None] = ContextVar("handled", default=None)


class Clients(list["WebSocket"]):
    """A loop over these misses no socket when another leaves meanwhile."""

    def __iter__(self) -> Iterator[WebSocket]:
        return (client for client in self.copy() if not client.closed)


class WebSocket:
    def __init__(self, exchange: Exchange, yield_for: Callable[[int], None] | None) -> None:
        """With `yield_for`, the handler shares its thread, and calls it with the event that it waits for."""
        import hashlib  # Loads OpenSSL, which most functions never need.

        key = exchange.headers.get("sec-websocket-key", "") + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode(), usedforsecurity=False).digest())
        self.closed = False
        self.path = exchange.target.partition("?")[0]
        self._connection = exchange.connection
        self._yield_for = yield_for
        self._writing = threading.Lock()
        exchange.answered, exchange.keep_alive = True, False
        self._connection.socket.sendall(
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Accept: %b\r\n\r\n" % accept
        )

    def receive(self) -> str | bytearray | None:
        """The next message, or None once the socket is closed."""
        message, is_text = bytearray(), False
        try:
            while not self.closed:
                is_last, opcode, payload = self._read_frame(MAX_MESSAGE - len(message))
                if opcode == CLOSE:
                    self.close()
                elif opcode == PING:
                    self._write_frame(PONG, payload)
                elif opcode != PONG:
                    message += payload
                    is_text = is_text or opcode == TEXT
                    if is_last:
                        return message.decode() if is_text else message
        except (OSError, UnicodeError):
            self.close(1002)
        return None

    def send(self, message: object, binary: bool | None = None) -> None:
        if isinstance(message, (bytes, bytearray)):
            opcode, payload = TEXT if binary is False else BINARY, bytes(message)
        else:
            opcode, payload = BINARY if binary else TEXT, str(message).encode()
        try:
            if self.closed:
                raise ConnectionError("the WebSocket is closed")
            self._write_frame(opcode, payload)
        except OSError:
            if handled.get() in (self, None):  # One client's leaving must not end another's broadcast.
                raise
        if self._yield_for:
            self._yield_for(WRITABLE)  # A handler may never read.

    def close(self, code: int = 1000, message: str | bytes = b"") -> None:
        if not self.closed:
            self.closed = True
            reason = message.encode() if isinstance(message, str) else message
            with contextlib.suppress(OSError):
                self._write_frame(CLOSE, struct.pack("!H", code) + reason[:123])

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if self._yield_for and not self._connection.buffer:
                self._yield_for(READABLE)
            data += self._connection.read_some(size - len(data))
        return bytes(data)

    def _read_frame(self, limit: int) -> tuple[bool, int, bytes]:
        first, second = self._read(2)
        size = second & 0x7F
        if size >= 126:
            size = int.from_bytes(self._read(2 if size == 126 else 8), "big")
        if size > limit or not second & 0x80:
            raise BadRequest("the frame is too long or not masked")
        mask = int.from_bytes((self._read(4) * (size // 4 + 1))[:size], "big")
        payload = (int.from_bytes(self._read(size), "big") ^ mask).to_bytes(size, "big")
        return bool(first & 0x80), first & 0x0F, payload

    def _write_frame(self, opcode: int, payload: bytes) -> None:
        size = len(payload)
        if size < 126:
            head = struct.pack("!BB", 0x80 | opcode, size)
        elif size < 1 << 16:
            head = struct.pack("!BBH", 0x80 | opcode, 126, size)
        else:
            head = struct.pack("!BBQ", 0x80 | opcode, 127, size)
        # A client that does not read may hold up its own handler, but nobody else for long.
        timeout = None if handled.get() is self and not self._yield_for else STALL_SECONDS
        if not self._writing.acquire(timeout=timeout or -1):
            raise self._drop()
        try:
            for _ in self._connection.write(head + payload):
                if not self._connection.wait_until_writable(timeout):
                    raise self._drop()
        finally:
            self._writing.release()

    def _drop(self) -> ConnectionError:
        self.closed = True
        self._connection.socket.shutdown(socket.SHUT_RDWR)
        return ConnectionError(f"the WebSocket's client read nothing for {STALL_SECONDS} s")
