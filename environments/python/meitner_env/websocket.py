"""WebSockets (RFC 6455) with the methods of gevent-websocket, which Fission's functions are given."""

from __future__ import annotations

import base64
import contextlib
import struct
import threading

from .wire import BadRequest, Exchange

TEXT, BINARY, CLOSE, PING, PONG = 1, 2, 8, 9, 10
MAX_MESSAGE = 100 << 20


class WebSocket:
    def __init__(self, exchange: Exchange) -> None:
        import hashlib  # Loads OpenSSL, which most functions never need.

        key = exchange.headers.get("sec-websocket-key", "") + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode(), usedforsecurity=False).digest())
        self.closed = False
        self.path = exchange.target.partition("?")[0]
        self._connection = exchange.connection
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
        if self.closed:
            raise ConnectionError("the WebSocket is closed")
        if isinstance(message, (bytes, bytearray)):
            self._write_frame(TEXT if binary is False else BINARY, bytes(message))
        else:
            self._write_frame(BINARY if binary else TEXT, str(message).encode())

    def close(self, code: int = 1000, message: str | bytes = b"") -> None:
        if not self.closed:
            self.closed = True
            reason = message.encode() if isinstance(message, str) else message
            with contextlib.suppress(OSError):
                self._write_frame(CLOSE, struct.pack("!H", code) + reason[:123])

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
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
        with self._writing:
            self._connection.socket.sendall(head + payload)
