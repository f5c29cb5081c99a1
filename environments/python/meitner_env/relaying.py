"""Headers that a function copied from another server's response, and that are not true of its own."""

from __future__ import annotations

Headers = list[tuple[str, str]]

HOP_BY_HOP = {"connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade"}
SUSPECT = HOP_BY_HOP | {"content-encoding"}
_MAGIC = {"gzip": b"\x1f\x8b", "x-gzip": b"\x1f\x8b", "zstd": b"\x28\xb5\x2f\xfd"}


def coding_of(headers: Headers) -> str:
    return next((value.lower() for name, value in headers if name.lower() == "content-encoding"), "")


def corrected(headers: Headers, start: bytes) -> Headers:
    """HTTP clients decode a body, but leave its coding and length in the headers. `start` begins the body."""
    connection = ",".join(value for name, value in headers if name.lower() == "connection")
    dropped = HOP_BY_HOP | {name.strip() for name in connection.lower().split(",")}
    if start and not _may_be_encoded(coding_of(headers), bytes(start[:512])):
        dropped |= {"content-encoding", "content-length"}
    return [(name, value) for name, value in headers if name.lower() not in dropped]


def _may_be_encoded(coding: str, start: bytes) -> bool:
    if magic := _MAGIC.get(coding):
        return magic.startswith(start[: len(magic)])
    if coding not in ("deflate", "br") or len(start) <= 4:
        return True
    # These have no magic number, but neither passes for text. The last character may be cut off.
    text = start.decode(errors="replace").removesuffix("\ufffd")
    return any(letter == "\ufffd" or (letter < " " and letter not in "\t\r\n") for letter in text)
