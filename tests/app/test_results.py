import asyncio
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import pytest
from pydantic import BaseModel, Field, field_serializer

from planbus import Context, Retry, SyncContext, ToolError
from support.calls import invoke, tool_of


@dataclass
class Point:
    x: float


class Stamp(BaseModel):
    day: date = Field(alias="on")

    @field_serializer("day")
    def ordinal(self, day):
        return day.toordinal()


def returning(annotation, value):
    def give() -> annotation:
        return value

    return give


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


CYCLE = []
CYCLE.append(CYCLE)
FIT = [
    (None, None, None),
    (int, 2.0, 2),
    (int, 10**40, 10**40),
    (float, 2, 2.0),
    (Point, Point(1), {"x": 1}),
    (Point, {"x": 1.5}, {"x": 1.5}),
    (list[int], (1, 2), [1, 2]),
    (Iterable[int], [1, 2], [1, 2]),
    (set[int], {1}, [1]),
    (bytes, b"ab", "ab"),
    (Stamp, Stamp(on=date(1, 1, 2)), {"on": 2}),
    (Any, {"p": Path("a"), "d": date(2026, 1, 2), "t": (1,)}, {"p": "a", "d": "2026-01-02", "t": [1]}),
    (dict[int, int], Counter([7, 7]), {"7": 2}),
    (Any, nested(64), nested(64)),
]
UNFIT = [
    (int, "5", "valid integer"),
    (int, True, "valid integer"),
    (str, None, "valid string"),
    (None, 1, "annotation"),
    (Point, Point("1"), "x: "),
    (float, math.nan, "nan"),
    (Any, {"a": [math.inf]}, "inf"),
    (Any, Point(math.nan), "nan"),
    (set[float], {math.nan}, "nan"),
    (Any, {1}, "set"),
    (list[int], {1}, "set"),
    (Any, [b"a"], "bytes"),
    (str, b"a", "bytes"),
    (Any, (n for n in [1]), "iterator"),
    (Any, object(), "object"),
    (Any, {1: "a", "1": "b"}, "a key of type int"),
    (Any, CYCLE, "itself"),
    (str, "\ud800", "surrogate"),
    (Any, {"\ud800": 1}, "valid text"),
    (int, 10**5000, "too long"),
    (Any, nested(65), "nested"),
    (Any, nested(5000), "nested"),
]


@pytest.mark.parametrize("case", range(len(FIT)))
def test_a_result_becomes_json(case):
    annotation, value, expected = FIT[case]
    assert invoke(returning(annotation, value)).value == expected


@pytest.mark.parametrize("case", range(len(UNFIT)))
def test_a_result_that_would_be_altered_fails_the_call_though_it_took_effect(case):
    annotation, value, word = UNFIT[case]
    result = invoke(returning(annotation, value))
    assert (result.failure.code, result.took_effect) == ("invalid_result", "yes")
    assert word in result.failure.message


def test_a_result_over_the_size_limit_names_the_limit():
    assert invoke(returning(str, "x" * 8), value_bytes=10).value == "x" * 8
    failure = invoke(returning(str, "x" * 9), value_bytes=10).failure
    assert failure.code == "too_large"
    assert "limits.value_bytes is 10" in failure.message


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("error", "code", "took_effect", "words"),
    [
        (ToolError("sold out \ud800"), "tool_error", "no", "sold out"),
        (Retry("busy"), "retry", "no", "busy"),
        (KeyError("k"), "crashed", "maybe", "KeyError: 'k' (test_results.py, line"),
        (SystemExit(3), "crashed", "maybe", "SystemExit: 3"),
        (StopIteration(), "crashed", "maybe", "StopIteration"),
        (asyncio.CancelledError(), "crashed", "maybe", "CancelledError"),
        (Unprintable(), "crashed", "maybe", "Unprintable"),
        (ExceptionGroup("", [ToolError("no"), OSError("disk")]), "crashed", "maybe", "OSError: disk"),
    ],
)
def test_what_a_tool_raises_says_whether_anything_happened(error, code, took_effect, words, is_async):
    def plain(ctx: SyncContext):
        ctx.spend(usd=0.5)
        raise error

    async def awaited(ctx: Context):
        await ctx.spend(usd=0.5)
        raise error

    result = invoke(awaited if is_async else plain)
    assert (result.failure.code, result.took_effect, result.cost.usd) == (code, took_effect, 0.5)
    assert words in result.failure.message


@pytest.mark.parametrize(
    ("after", "seconds"),
    [("2", 2), (timedelta(minutes=1), 60), (-1, 0), ("Wed, 21 Oct 2015 07:28:00 GMT", 0), ("soon", None)],
)
def test_retry_reads_any_form_of_delay(after, seconds):
    assert Retry("busy", after=after).after == seconds


def test_one_tasks_tool_error_does_not_cover_the_other_tasks():
    def grouped():
        raise ExceptionGroup("", [ToolError("no")])

    assert invoke(tool_of(grouped, effect="write")).took_effect == "maybe"
    assert invoke(tool_of(grouped, effect="read")).failure.code == "tool_error"


@pytest.mark.parametrize("sibling_fails", [False, True])
def test_a_question_in_a_task_group_is_asked_unless_another_task_failed(sibling_fails):
    async def sibling():
        if sibling_fails:
            raise OSError("disk")

    async def grouped(ctx: Context):
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.ask("which?"))
            group.create_task(sibling())

    result = invoke(grouped)
    assert "OSError: disk" in result.failure.message if sibling_fails else result.text == "which?"


def test_a_swallowed_question_is_still_asked():
    def greedy(ctx: SyncContext):
        try:
            return ctx.ask("which?")
        except BaseException:
            return "a guess"

    assert invoke(greedy).text == "which?"
