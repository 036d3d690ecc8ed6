"""Seeded random types, nested in each other: each value arrives equal, or is refused."""

import dataclasses
import math
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv6Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pydantic
import pytest
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    AwareDatetime,
    Base64Bytes,
    Base64Str,
    ConfigDict,
    Field,
    HttpUrl,
    Json,
    Secret,
    SecretBytes,
    SecretStr,
    create_model,
)
from typing_extensions import TypedDict

from planbus_schemas.messages import Failed
from support.values import (
    MORNING,
    OSLO,
    PNG,
    Colour,
    Pair,
    Rights,
    Size,
    Summer,
    essence,
)


class Kind(NamedTuple):
    annotation: Any
    make: Callable[[random.Random], Any]
    #: Every value has to arrive. Others may be refused.
    sure: bool = True
    hashable: bool = True


def among(annotation, *values, sure=True):
    return Kind(annotation, lambda rng: rng.choice(values), sure)


TEXT = among(str, "", "1", "null", "${a}", "größe\x00😀", '{"base64": ""}', "2026-03-28T09:00+01:00[CET]")
ZONED = among(
    datetime,
    MORNING,
    datetime(2026, 10, 25, 2, 30, tzinfo=OSLO),
    datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=OSLO),
    datetime(2026, 3, 29, 2, 30, tzinfo=OSLO),
    datetime(1880, 1, 1, tzinfo=ZoneInfo("America/New_York")),
    datetime(2026, 1, 1, 0, 0, 0, 1, tzinfo=ZoneInfo("Europe/London")),
    datetime(2026, 1, 1, tzinfo=ZoneInfo("UTC")),
    datetime(2026, 1, 1, tzinfo=timezone(timedelta(hours=-3, minutes=-30))),
)
KEYS = [
    TEXT,
    ZONED,
    among(int, 0, -1, 2**53 + 1, -(10**40), np.int64(3), np.uint8(255)),
    among(bool, True, False, np.bool_(True)),
    among(float, 0.1, -0.0, 1e308, 5e-324, 2.0, np.float32(0.1), np.float64(2.5)),
    among(Decimal, Decimal("1.10"), Decimal("1E+30"), Decimal("0." + "3" * 40)),
    among(date, date.min, date(2026, 2, 28)),
    among(UUID, UUID(int=7)),
    among(Size, Size.S),
    among(Path, Path("a/b"), Path("/")),
]
LEAVES = [
    *KEYS,
    among(None, None),
    among(bytes, b"", b"ab", PNG, "ü".encode(), b'{"base64": "AA=="}'),
    among(Annotated[bytes, Field(max_length=5)], b"ab", PNG),
    among(Base64Bytes, PNG, b"abcd", b"", sure=False),
    among(Base64Str, "hello", "YWJj", sure=False),
    among(SecretStr, SecretStr("made-up"), SecretStr("")),
    among(SecretBytes, SecretBytes(b"made-up"), SecretBytes(PNG)),
    among(Secret[date], Secret[date](date(2026, 1, 2))),
    among(datetime, datetime(2026, 1, 1), datetime(2026, 1, 1, tzinfo=UTC)),
    among(AwareDatetime, MORNING),
    among(time, time(9), time(9, 1, 2, 3, tzinfo=UTC)),
    among(timedelta, timedelta(days=400, microseconds=1), timedelta(seconds=-1.5)),
    among(Colour, *Colour),
    among(Rights, Rights.READ),
    among(Literal["a", 1, None], "a", 1, None),
    among(Fraction, Fraction(1, 3)),
    among(Annotated[int, AfterValidator(lambda n: n * 2)], 0, 2, sure=False),
    among(complex, 1 + 2j),
    among(IPv6Address, IPv6Address("::1")),
    among(HttpUrl, HttpUrl("https://example.com/a?b=c")),
]
# These do not fit their annotations, or have no JSON form. In a union they might stand for another choice.
MISFITS = [
    among(float, math.nan, math.inf, np.float32("nan"), 2**53 + 1, sure=False),
    among(Decimal, Decimal("NaN"), Decimal("Infinity"), sure=False),
    among(int, 10**5000, np.timedelta64(1, "ns"), sure=False),
    among(str, "\ud800", sure=False),
    among(Rights, Rights.READ | Rights.WRITE, sure=False),
    among(date, datetime(2026, 1, 1, 12), sure=False),
    among(time, time(9, tzinfo=OSLO), sure=False),
    among(datetime, MORNING.replace(tzinfo=Summer()), sure=False),
    among(datetime, MORNING.replace(tzinfo=timezone(timedelta(seconds=61))), sure=False),
    among(Json[str], "a", '"a"', sure=False),
]


def several(rng, kind):
    return [kind.make(rng) for _ in range(rng.randint(0, 3))]


def holding(make_class, build=lambda cls, value: cls(a=value), *, sure=True):
    def wrap(rng, inner):
        cls = make_class(inner.annotation)
        return Kind(cls, lambda rng: build(cls, inner.make(rng)), sure and inner.sure, hashable=False)

    return wrap


def model(field=..., *, sure=True, **config):
    def make_class(annotation):
        # With a default, a field that is not found would be silently reset.
        return create_model("Model", __config__=ConfigDict(**config), a=(annotation | None, field))

    def optional(annotation):
        return make_class(Annotated[annotation, None])

    return holding(optional, lambda cls, value: cls.model_construct(a=value), sure=sure)


def collection(annotate, build):
    def wrap(rng, inner):
        return Kind(annotate(inner.annotation), lambda rng: build(several(rng, inner)), inner.sure, False)

    return wrap


def as_set(rng, inner):
    cls = rng.choice([set, frozenset])
    return collection(lambda it: cls[it], cls)(rng, inner) if inner.hashable else inner


def as_mapping(rng, inner):
    key, cls = (
        rng.choice([*KEYS, *KEYS, *[kind_of(rng, 1, LEAVES)] * 5]),
        rng.choice([dict, dict, OrderedDict]),
    )
    if not key.hashable or "Secret" in str(key.annotation):
        return inner

    def make(rng):
        return cls({each: inner.make(rng) for each in several(rng, key)})

    return Kind(cls[key.annotation, inner.annotation], make, inner.sure and key in KEYS, hashable=False)


def as_pair(rng, inner):
    other = rng.choice(LEAVES)
    annotation = tuple[inner.annotation, other.annotation]
    sure = inner.sure and other.sure
    return Kind(annotation, lambda rng: (inner.make(rng), other.make(rng)), sure, inner.hashable)


def as_union(rng, inner):
    choices = rng.sample([inner, kind_of(rng, 1, LEAVES)], 2)
    annotation = Annotated[choices[0].annotation, None] | Annotated[choices[1].annotation, None]
    return Kind(
        annotation, lambda rng: rng.choice(choices).make(rng), False, all(c.hashable for c in choices)
    )


WRAPPERS = [
    as_set,
    as_mapping,
    as_mapping,
    as_pair,
    as_union,
    as_union,
    collection(lambda it: list[it], list),
    collection(lambda it: tuple[it, ...], tuple),
    collection(lambda it: deque[it], deque),
    collection(lambda it: Sequence[it], list),
    holding(lambda it: dataclasses.make_dataclass("Data", [("a", it)])),
    holding(lambda it: TypedDict("Typed", {"a": it})),
    holding(lambda it: NamedTuple("Named", [("a", it)])),
    holding(lambda it: pydantic.RootModel[it], lambda cls, value: cls.model_construct(value), sure=False),
    model(),
    model(strict=True),
    model(Field(None, alias="A")),
    model(Field(None, serialization_alias="A")),
    model(Field(serialization_alias="A"), extra="forbid"),
    model(Field(None, validation_alias="A"), extra="allow"),
    model(Field(None, validation_alias=AliasChoices("B", "C"), serialization_alias="C")),
    model(Field(None, validation_alias=AliasPath("b", 0))),
    model(Field(None), alias_generator=pydantic.AliasGenerator(serialization_alias=str.upper)),
    model(Field(None, exclude=True), sure=False),
    model(ser_json_bytes="base64", sure=False),
    model(ser_json_bytes="hex", val_json_bytes="hex", ser_json_timedelta="float", sure=False),
]


def kind_of(rng, depth, leaves=(*LEAVES, *MISFITS)):
    if depth == 0:
        return rng.choice(leaves)
    wrap = rng.choice(WRAPPERS)
    return wrap(rng, kind_of(rng, rng.randrange(depth), LEAVES if wrap is as_union else leaves))


def check(kind, rng, story, tries=3):
    pair = Pair(kind.annotation)
    for _ in range(tries):
        value = kind.make(rng)
        got = pair.carry(value)
        if isinstance(got, Failed):
            assert not kind.sure, f"{story}: {kind.annotation} was refused: {got.failure.message}"
            assert got.failure.code in ("invalid_result", "invalid_arguments"), story
            assert "cannot be read" not in got.failure.message, story
            assert "made-up" not in got.failure.message or got.failure.code == "invalid_arguments", story
        else:
            assert essence(got) == essence(value), (
                f"{story}: {value!r} arrived as {got!r} in {kind.annotation}"
            )


@pytest.mark.parametrize("batch", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 16))])
def test_any_value_arrives_equal_or_is_refused(batch):
    for seed in range(batch * 60, batch * 60 + 60):
        rng = random.Random(seed)
        check(kind_of(rng, 3), rng, f"seed {seed}")


def test_every_simple_type_arrives_equal_or_is_refused():
    for seed, kind in enumerate([*LEAVES, *MISFITS]):
        check(kind, random.Random(seed), f"seed {seed}", 8)
