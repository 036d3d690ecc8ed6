"""Passes a value from one tool to another, and compares what arrives."""

import dataclasses
from collections import deque
from datetime import datetime, time, timedelta, tzinfo
from enum import Enum, IntFlag, StrEnum
from zoneinfo import ZoneInfo

import numpy as np
import pydantic
from pydantic import (
    BaseModel,
    Secret,
    SecretBytes,
    SecretStr,
)

from planbus_schemas.messages import Failed
from support.calls import invoke, tool_of

OSLO = ZoneInfo("Europe/Oslo")
MORNING = datetime(2026, 3, 28, 9, tzinfo=OSLO)
OFFSET = "2026-03-28T09:00:00+01:00"
PNG = b"\x89PNG\xff"
SECRETS = (SecretStr, SecretBytes, Secret)


class Colour(Enum):
    RED = "red"
    TWO = 2


class Size(StrEnum):
    S = "s"


class Rights(IntFlag):
    READ = 1
    WRITE = 2


class Summer(tzinfo):
    """A zone with rules and no name, like those of dateutil."""

    def utcoffset(self, when):
        return when and timedelta(hours=1 + (3 < when.month < 11))

    def dst(self, when):
        return None


def giver(annotation, value):
    def give() -> annotation:
        return value

    return tool_of(give)


class Pair:
    """Two tools with one annotation. Each method gives what the second receives, or the failure."""

    def __init__(self, annotation):
        def give() -> annotation:
            return self._value

        def take(x: annotation):
            self._value = x

        self._give, self._take = tool_of(give), tool_of(take)

    def receive(self, data):
        result = invoke(self._take, {"x": data})
        return result if isinstance(result, Failed) else self._value

    def carry(self, value):
        self._value = value
        result = invoke(self._give)
        return result if isinstance(result, Failed) else self.receive(result.value)


def receive(annotation, data):
    return Pair(annotation).receive(data)


def carry(annotation, value):
    return Pair(annotation).carry(value)


def essence(value):
    """All that a tool can see of a value. Written apart from the product's own comparison."""
    if isinstance(value, np.generic):
        return essence(value.item())
    if isinstance(value, SECRETS):
        return "secret", essence(value.get_secret_value())
    if isinstance(value, pydantic.RootModel):
        return type(value), essence(value.root)
    if isinstance(value, BaseModel):
        return type(value), essence(dict(value))
    if dataclasses.is_dataclass(value):
        return type(value), essence(vars(value))
    if isinstance(value, dict):
        return dict, frozenset((essence(key), essence(each)) for key, each in value.items())
    if isinstance(value, set | frozenset):
        return set, frozenset(map(essence, value))
    if isinstance(value, list | tuple | deque):
        return type(value), tuple(map(essence, value))
    if isinstance(value, datetime):
        # The same time of day, half a year on, shows the zone's rules.
        return value.isoformat(), (value + timedelta(days=183)).isoformat()
    if isinstance(value, time):
        return value.isoformat(), isinstance(value.tzinfo, ZoneInfo)
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        return "text or number", value
    return type(value), str(value)
