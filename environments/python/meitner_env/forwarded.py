"""What the router says of the URL that the caller used."""

from __future__ import annotations

from collections.abc import Mapping


def is_secure(headers: Mapping[str, str]) -> bool:
    return headers.get("x-forwarded-proto", "").lower().startswith(("https", "wss"))


def prefix(headers: Mapping[str, str]) -> str:
    """The part of the path that the function does not see."""
    return headers.get("x-forwarded-prefix", "").rstrip("/")


def target(headers: Mapping[str, str]) -> str | None:
    """The caller's path and query, if a prefix is hidden. Prefix plus path would add a slash to `/a`."""
    return headers.get("x-fission-full-url") if "x-forwarded-prefix" in headers else None
