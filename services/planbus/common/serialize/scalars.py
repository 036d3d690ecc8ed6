"""The JSON forms of values that pydantic would lose or refuse: binary data, zoned times, numpy's scalars."""

import base64
import sys
from collections import OrderedDict, deque
from datetime import datetime, time
from typing import Any
from zoneinfo import ZoneInfo

import pydantic
import pydantic_core

SECRETS = (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret)

#: The schema of what `encode_bytes` makes of data that is not UTF-8.
BINARY = {
    "type": "object",
    "properties": {"base64": {"type": "string"}},
    "required": ["base64"],
    "additionalProperties": False,
}


def encode_bytes(value: bytes | bytearray) -> str | dict[str, str]:
    """Base64 goes in an object, so that no text can be mistaken for it."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}


def decode_bytes(data: Any) -> bytes | None:
    """None if `data` is not in the form of binary data."""
    if isinstance(data, dict) and list(data) == ["base64"] and isinstance(data["base64"], str):
        return base64.b64decode(data["base64"], validate=True)
    return None


def zone_name(value: datetime | time) -> str | None:
    """The IANA name of a zone of zoneinfo or pytz. UTC needs none, since its offset is enough."""
    name = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)
    return None if name in ("UTC", "Etc/UTC") else name


def has_zone_rules(value: datetime | time) -> bool:
    """Whether the offset depends on the date. Only a fixed zone gives an offset without one."""
    return value.tzinfo is not None and value.tzinfo.utcoffset(None) is None


def encode_datetime(value: datetime) -> str:
    """RFC 9557, such as `2026-03-28T09:00:00+01:00[Europe/Oslo]`. Without a named zone, that is RFC 3339."""
    if name := zone_name(value):
        return f"{value.isoformat()}[{name}]"
    text: str = pydantic_core.to_jsonable_python(value)
    return text


def decode_datetime(data: Any) -> datetime | None:
    """None if `data` is not a time with a zone's name."""
    if not (isinstance(data, str) and data.endswith("]")):
        return None
    text, _, name = data[:-1].partition("[")
    given = datetime.fromisoformat(text)
    try:
        zone = ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError("its time zone is not known here. Use an IANA name, or install tzdata") from None
    if text.endswith("Z"):
        return given.astimezone(zone)
    # The offset tells apart the two readings of an hour that a clock change repeats or skips.
    for fold in (0, 1):
        local = given.replace(tzinfo=zone, fold=fold)
        if given.utcoffset() in (None, local.utcoffset()):
            return local
    raise ValueError("its offset is not that of its time zone at that time")


def from_numpy(value: Any) -> Any:
    """Converts numpy's booleans, numbers and text, and arrays of them. Any other value stays as it is."""
    numpy = sys.modules.get("numpy")
    is_numpy = numpy is not None and (isinstance(value, numpy.generic) or type(value) is numpy.ndarray)
    # Other kinds have no equivalent: a time in nanoseconds, for one, would become an integer.
    return value.tolist() if is_numpy and value.dtype.kind in "biufU" else value


def without_numpy(value: Any) -> Any:
    """`from_numpy` for all that the standard containers hold."""
    if "numpy" not in sys.modules:
        return value
    try:
        return _without_numpy(value)
    except RecursionError:
        return value


def _without_numpy(value: Any) -> Any:
    if (kind := type(value)) in (dict, OrderedDict):
        return kind([(_without_numpy(key), _without_numpy(member)) for key, member in value.items()])
    if kind in (list, tuple, set, frozenset, deque):
        return kind([_without_numpy(member) for member in value])
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return kind._make(map(_without_numpy, value))
    return from_numpy(value)
