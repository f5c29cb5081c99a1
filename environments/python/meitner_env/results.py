"""Flask's rules for a view's return value, for functions that do not import Flask."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from .wire import STATUS_LINES, Exchange, Headers

_HTML = ("Content-Type", "text/html; charset=utf-8")
_JSON = ("Content-Type", "application/json")


def _encodable(value: Any) -> Any:
    # Imported here because few functions need them and they are slow to load.
    import dataclasses
    import datetime
    import decimal
    import email.utils
    import uuid

    if isinstance(value, datetime.date):
        moment = value if isinstance(value, datetime.datetime) else datetime.datetime(*value.timetuple()[:3])
        moment = moment.replace(tzinfo=moment.tzinfo or datetime.timezone.utc)
        return email.utils.format_datetime(moment.astimezone(datetime.timezone.utc), usegmt=True)
    if isinstance(value, (decimal.Decimal, uuid.UUID)):
        return str(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")


_to_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=_encodable).encode


def send(exchange: Exchange, result: Any) -> None:
    status: Any = 200
    given: Any = None
    if isinstance(result, tuple):
        if len(result) == 3:
            result, status, given = result
        elif len(result) == 2 and isinstance(result[1], (dict, list, tuple)):
            result, given = result
        elif len(result) == 2:
            result, status = result
        else:
            raise TypeError("a tuple must be (body, status), (body, headers) or (body, status, headers)")
    content_type = _HTML
    if isinstance(result, str):
        result = result.encode()
    elif isinstance(result, (dict, list)):
        result, content_type = (_to_json(result) + "\n").encode(), _JSON
    elif isinstance(result, bytearray):
        result = bytes(result)
    elif not isinstance(result, (bytes, Iterator)):
        raise TypeError(
            f"the function returned {type(result).__name__}; return str, bytes, dict, list or a generator"
        )
    headers = _header_list(given) if given else []
    if not any(name.lower() == "content-type" for name, _ in headers):
        headers.append(content_type)
    exchange.send(STATUS_LINES.get(status) or _status_line(status), headers, result)


def _status_line(status: Any) -> str:
    code, _, reason = str(status or 200).strip().partition(" ")
    if not 200 <= int(code) <= 999:
        raise ValueError(f"{status!r} is not the status of a response")
    return f"{code} {reason}" if reason else STATUS_LINES.get(int(code), f"{code} UNKNOWN")


def _header_list(given: Any) -> Headers:
    return [
        (name, str(value))
        for name, values in (given.items() if hasattr(given, "items") else given)
        for value in (values if isinstance(values, (list, tuple)) else [values])
    ]
