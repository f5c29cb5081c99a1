"""HTTP/1.1 on a blocking socket. What could wait long for the peer is left to the server, as `Steps`."""

from __future__ import annotations

import io
import itertools
import re
import select
import socket
from collections.abc import Generator, Iterable
from contextvars import Context
from http import HTTPStatus
from typing import Any

from . import relaying

Headers = list[tuple[str, str]]
# Work that yields what it needs in order to go on.
Steps = Generator[int, None, None]
READABLE, WRITABLE, OWN_THREAD = select.POLLIN, select.POLLOUT, 0

MAX_HEAD = 1 << 20
MAX_READ_AHEAD = 1 << 20
STATUS_LINES = {status.value: f"{status.value} {status.phrase}" for status in HTTPStatus}
_has_line_break = re.compile("[\r\n]").search


class BadRequest(OSError):
    """The peer does not speak HTTP, or hung up in mid-request."""


class Connection:
    """A socket and the bytes that were read ahead."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.buffer = b""
        self.may_be_slow = False  # False while only a quick step is left: reading a head, or a last write.

    def read_ahead(self) -> None:
        more = self.socket.recv(65536)
        if not more:
            raise BadRequest("the request is cut off")
        self.buffer += more

    def write_some(self, data: bytes | memoryview) -> int:
        try:
            return self.socket.send(data, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return 0

    def write(self, data: bytes | memoryview) -> Steps:
        rest = memoryview(data)
        while rest := rest[self.write_some(rest) :]:
            yield WRITABLE

    def wait_until_writable(self, seconds: float | None = None) -> bool:
        poll = select.poll()
        poll.register(self.socket, WRITABLE)
        return bool(poll.poll(seconds and seconds * 1000))

    def read_until(self, end: bytes) -> bytes:
        while (found := self.buffer.find(end)) < 0:
            if len(self.buffer) > MAX_HEAD:
                raise BadRequest("a line of the request is too long")
            self.read_ahead()
        data, self.buffer = self.buffer[:found], self.buffer[found + len(end) :]
        return data

    def read_some(self, limit: int) -> bytes:
        if self.buffer:
            data, self.buffer = self.buffer[:limit], self.buffer[limit:]
            return data
        data = self.socket.recv(min(limit, 1 << 18))
        if not data:
            raise BadRequest("the request is cut off")
        return data


def _size(text: str, base: int) -> int:
    try:
        if (size := int(text, base)) >= 0:
            return size
    except ValueError:
        pass
    raise BadRequest(f"{text!r} is not a length")


class Body(io.RawIOBase):
    """A request body, read as it arrives. A length of None means that it is chunked."""

    def __init__(self, connection: Connection, length: int | None) -> None:
        self._connection = connection
        self._left = length or 0
        self._more_chunks = length is None

    def readable(self) -> bool:
        return True

    def has_arrived(self) -> bool:
        """All of it, or as much as is read ahead. A chunk that looks like the end only makes this early."""
        buffer = self._connection.buffer
        if self._more_chunks:
            return len(buffer) >= MAX_READ_AHEAD or buffer.startswith(b"0\r\n") or b"\r\n0\r\n" in buffer
        return len(buffer) >= min(self._left, MAX_READ_AHEAD)

    def readinto(self, target: Any) -> int:
        data = self.take(len(target)) if len(target) else b""
        target[: len(data)] = data
        return len(data)

    def take(self, limit: int) -> bytes:
        connection = self._connection
        if not self._left and self._more_chunks:
            self._left = _size(connection.read_until(b"\r\n").partition(b";")[0].decode("latin-1"), 16)
            self._more_chunks = self._left > 0
            while not self._more_chunks and connection.read_until(b"\r\n"):
                pass  # Trailers.
        if not self._left:
            return b""
        data = connection.read_some(min(limit, self._left))
        self._left -= len(data)
        if not self._left and self._more_chunks:
            connection.read_until(b"\r\n")
        return data


class Exchange:
    """One request, and the way to answer it. Header names are in lower case."""

    rest: Steps | None = None  # What is left of the answer when the handler returns.
    context: Context | None = None  # The call's, in which the rest runs too.

    def __init__(self, connection: Connection) -> None:
        first, *lines = connection.read_until(b"\r\n\r\n").decode("latin-1").split("\r\n")
        connection.may_be_slow = True
        parts = first.split()
        if len(parts) != 3:
            raise BadRequest("bad request line")
        self.method, self.target, self.version = parts
        headers: dict[str, str] = {}
        for line in lines:
            name, _, value = line.partition(":")
            name, value = name.lower(), value.strip(" \t")
            if name in headers:
                value = headers[name] + ("; " if name == "cookie" else ",") + value
            headers[name] = value
        self.connection = connection
        self.headers = headers
        self.answered = False
        self.keep_alive = self.version == "HTTP/1.1" and "close" not in headers.get("connection", "").lower()
        self.body: Body | None = None
        if "transfer-encoding" in headers:
            self.body = Body(connection, None)
        elif headers.get("content-length", "0") != "0":
            self.body = Body(connection, _size(headers["content-length"], 10))
        if self.body and headers.get("expect", "").lower() == "100-continue":
            connection.socket.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")

    def discard_body(self) -> None:
        while self.body and self.body.take(1 << 18):
            pass

    def send(self, status: str, headers: Headers, body: bytes | Iterable[bytes | str]) -> None:
        """Sends bytes in one write, and anything else piece by piece as it is produced. Closes the body."""
        if isinstance(body, bytes):
            data = self._head(status, headers, body, len(body))[0]
            if self._has_content(status):
                data += body
            self.connection.may_be_slow = len(body) > 1 << 14
            if (sent := self.connection.write_some(data)) < len(data):
                self.rest = self.connection.write(memoryview(data)[sent:])
        else:
            self.rest = self._stream(status, headers, body)

    def _has_content(self, status: str) -> bool:
        return self.method != "HEAD" and status[:3] not in ("204", "304")

    def _head(
        self, status: str, headers: Headers, start: bytes, size: int | None
    ) -> tuple[bytes, str | None]:
        """Also gives the length that it declares."""
        head = [f"HTTP/1.1 {status}"]
        length = None
        for name, value in headers:
            lower = name.lower()
            if lower == "content-length":
                length = value
            elif lower in relaying.SUSPECT and (corrected := relaying.corrected(headers, start)) != headers:
                return self._head(status, corrected, start, size)
            else:
                head.append(f"{name}: {value}")
        no_content = status[:3] in ("204", "304")
        head_only = no_content or self.method == "HEAD"
        if size is not None and not (head_only and length):
            length = str(size)
        if length is None and self.version == "HTTP/1.1" and not head_only:
            head.append("Transfer-Encoding: chunked")
        elif length is not None and not no_content:
            head.append(f"Content-Length: {length}")
        if not self.keep_alive:
            head.append("Connection: close")
        if _has_line_break("".join(head)):
            raise ValueError("a response header holds a line break")
        data = ("\r\n".join(head) + "\r\n\r\n").encode("latin-1")
        self.answered = True
        return data, length

    def _stream(self, status: str, headers: Headers, body: Iterable[bytes | str]) -> Steps:
        write = self.connection.write
        try:
            pieces = (piece.encode() if isinstance(piece, str) else piece for piece in body)
            has_content = self._has_content(status)
            start = next(filter(None, pieces), b"") if has_content and relaying.coding_of(headers) else b""
            head, length = self._head(status, headers, start, None)
            yield from write(head)
            if not has_content:
                return
            chunked = length is None and self.version == "HTTP/1.1"
            sent = 0
            for data in itertools.chain([start], pieces):
                if data:
                    yield from write(b"%x\r\n%b\r\n" % (len(data), data) if chunked else data)
                    sent += len(data)
                yield WRITABLE  # Other calls get their turn.
            if chunked:
                yield from write(b"0\r\n\r\n")
            elif str(sent) != length:
                self.keep_alive = False
        finally:
            if hasattr(body, "close"):
                body.close()

    def send_text(self, status: int, text: str, headers: Iterable[tuple[str, str]] = ()) -> None:
        self.discard_body()
        all_headers = [("Content-Type", "text/plain; charset=utf-8"), *headers]
        self.send(STATUS_LINES[status], all_headers, text.encode(errors="replace"))
