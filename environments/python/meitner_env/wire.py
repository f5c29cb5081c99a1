"""HTTP/1.1 on a blocking socket."""

from __future__ import annotations

import io
import re
import socket
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any

Headers = list[tuple[str, str]]

MAX_HEAD = 1 << 20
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

    def read_until(self, end: bytes) -> bytes:
        while (found := self.buffer.find(end)) < 0:
            if self.buffer:
                self.may_be_slow = True
            more = self.socket.recv(65536)
            if not more or len(self.buffer) > MAX_HEAD:
                raise BadRequest("the request is cut off or its head is too long")
            self.buffer += more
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
        """Sends bytes in one write, and anything else piece by piece as it is produced."""
        head = [f"HTTP/1.1 {status}"]
        length = None
        for name, value in headers:
            lower = name.lower()
            if lower == "content-length":
                length = value
            elif lower not in ("connection", "transfer-encoding"):
                head.append(f"{name}: {value}")
        no_content = status[:3] in ("204", "304")
        head_only = no_content or self.method == "HEAD"
        if isinstance(body, bytes) and not (head_only and length):
            length = str(len(body))
        chunked = length is None and self.version == "HTTP/1.1" and not head_only
        if chunked:
            head.append("Transfer-Encoding: chunked")
        elif length is not None and not no_content:
            head.append(f"Content-Length: {length}")
        if not self.keep_alive:
            head.append("Connection: close")
        if _has_line_break("".join(head)):
            raise ValueError("a response header holds a line break")
        start = ("\r\n".join(head) + "\r\n\r\n").encode("latin-1")
        self.answered = True
        if head_only:
            self.connection.socket.sendall(start)
        elif isinstance(body, bytes):
            self.connection.may_be_slow = len(body) > 1 << 14
            self.connection.socket.sendall(start + body)
        else:
            self._stream(start, body, chunked, length)

    def _stream(self, start: bytes, body: Iterable[bytes | str], chunked: bool, length: str | None) -> None:
        write = self.connection.socket.sendall
        write(start)
        sent = 0
        for piece in body:
            if data := piece.encode() if isinstance(piece, str) else piece:
                write(b"%x\r\n%b\r\n" % (len(data), data) if chunked else data)
                sent += len(data)
        if chunked:
            write(b"0\r\n\r\n")
        elif str(sent) != length:
            self.keep_alive = False

    def send_text(self, status: int, text: str, headers: Iterable[tuple[str, str]] = ()) -> None:
        self.discard_body()
        all_headers = [("Content-Type", "text/plain; charset=utf-8"), *headers]
        self.send(STATUS_LINES[status], all_headers, text.encode(errors="replace"))
