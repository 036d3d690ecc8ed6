"""Which runs a listing or a bulk action is about. Pure, but for reading the clock."""

import contextlib
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from enum import StrEnum
from typing import Any, TypedDict, TypeVar

from planbus.client.submission import json_mapping
from planbus.common.text import preview, suggest
from planbus_bus.stores.run_entries import Selection
from planbus_schemas.codes import Code, RunStatus
from planbus_schemas.errors import BadInput
from planbus_schemas.names import checked, principal_value
from planbus_schemas.outcomes import Question, Summary
from planbus_schemas.tools import pool_of

E = TypeVar("E", bound=StrEnum)

#: A time, how long ago, seconds since 1970, or text such as "12h" or "2027-01-05T18:00".
When = datetime | date | timedelta | float | str

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_AMOUNT = re.compile(r"(\d{1,12}(?:\.\d{1,9})?)([smhdw])")
_DAY = re.compile(r"(today|yesterday)(?:[ T](\d\d:\d\d(?::\d\d)?))?")
# A smaller number was probably meant as a duration, and would match every run.
_EARLIEST_NUMBER = 1e9
_LATEST = 1e11


class Filters(TypedDict, total=False):
    """The keywords that choose runs. One that is None is left out."""

    principal: Mapping[str, Any] | None
    app: str | None
    status: RunStatus | str | None
    since: When | None
    until: When | None
    tool: str | None
    error: Code | str | None


@dataclass(frozen=True, kw_only=True)
class RunFilter:
    """A run matches if it fits every field that is set. `run_filter` makes one from a user's input."""

    #: Entries that the run's principal must have, as `principal_value` gives them.
    principal: Mapping[str, str] = field(default_factory=dict)
    app: str | None = None
    status: RunStatus | None = None
    #: The run started, or in a selection of failures ended, at `since` or later and before `until`.
    since: float | None = None
    until: float | None = None
    #: `NAME` of any app, or `APP:NAME`.
    tool: str | None = None
    error: Code | None = None

    @property
    def selection(self) -> Selection:
        return Selection(self.principal.get("tenant"), self.app, self.status, self.error)

    def admits(self, run: Summary) -> bool:
        """By what is known when a run starts. A queued submission counts as starting now."""
        started_at = time.time() if run.started_at is None else run.started_at
        return (
            self.app in (None, run.app)
            and (self.since is None or started_at >= self.since or self.selection.of_failures)
            and (self.until is None or started_at < self.until)
            and all(principal_value(run.principal, key) == text for key, text in self.principal.items())
        )

    def spans(self, at: float) -> bool:
        return (self.since is None or at >= self.since) and (self.until is None or at < self.until)

    def names_tool(self, pool: str) -> bool:
        return self.tool in (None, pool, pool.partition(":")[2])

    def names_tools_of(self, question: Question, app: str) -> bool:
        """The approval of a plan covers all of its calls, so a tool's name matches only if all are to it."""
        tools = [call.tool for call in question.calls] or [question.tool or ""]
        return all(self.names_tool(pool_of(app, tool)) for tool in tools)


ALL_RUNS = RunFilter()


def run_filter(
    *,
    principal: Mapping[str, Any] | None = None,
    app: str | None = None,
    status: RunStatus | str | None = None,
    since: When | None = None,
    until: When | None = None,
    tool: str | None = None,
    error: Code | str | None = None,
) -> RunFilter:
    """Raises BadInput."""
    start = None if since is None else timestamp("since", since)
    end = None if until is None else timestamp("until", until)
    if start is not None and end is not None and start >= end:
        raise BadInput("`since` is not before `until`, so no run could match. Swap them.")
    return RunFilter(
        principal={} if principal is None else _principal(principal),
        app=None if app is None else checked("app name", app),
        status=None if status is None else _member(RunStatus, "a status", status),
        since=start,
        until=end,
        tool=None if tool is None else _tool(tool),
        error=None if error is None else _member(Code, "an error code", error),
    )


def _principal(principal: Mapping[str, Any]) -> dict[str, str]:
    """An empty value, as from an unset variable, must not widen the filter."""
    given = json_mapping("principal", principal)
    values = {key: principal_value(given, key) for key in given}
    if not values or not all(values.values()):
        raise BadInput(
            f"The principal {preview(given)} is empty or has an empty value. "
            'Give a value for each key, as in {"tenant": "acme"}, or leave the filter out.'
        )
    return values


def _member(kind: type[E], what: str, value: object) -> E:
    if value not in list(kind):
        fix = suggest(str(value)[:100], list(kind)) or f" Use one of: {', '.join(kind)}."
        raise BadInput(f"{value!r:.100} is not {what}.{fix}")
    return kind(str(value))


def _tool(tool: str) -> str:
    app, colon, name = str(tool).rpartition(":")
    if colon:
        checked("app name", app)
    checked("tool name", name)
    return str(tool)


def timestamp(what: str, when: When) -> float:
    """Seconds since 1970. A time with no zone is local, and a day stands for its first moment."""
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if (seconds := _seconds(when)) is not None and seconds < _LATEST:
            return seconds
    raise BadInput(
        f"`{what}` is {when!r:.100}, which is not a time. Give how long ago, as in 90m, 12h or 7d, "
        'or a time, as in 2027-01-05, 2027-01-05T18:00, 2027-01-05T18:00Z or "yesterday 18:00".'
    )


def _seconds(when: object) -> float | None:
    match when:
        case datetime():
            return when.timestamp()
        case date():
            return datetime(when.year, when.month, when.day).timestamp()
        case timedelta():
            return time.time() - when.total_seconds() if when >= timedelta() else None
        case int() | float():
            return float(when) if when >= _EARLIEST_NUMBER else None
        case str() if 0 < len(text := when.strip()) <= 100:
            if not _AMOUNT.sub("", text):
                return time.time() - sum(float(n) * _UNITS[unit] for n, unit in _AMOUNT.findall(text))
            if found := _DAY.fullmatch(text):
                day = date.today() - timedelta(days=found[1] == "yesterday")
                text = f"{day}T{found[2] or '00:00'}"
            elif re.fullmatch(r"\d{10}(\.\d+)?", text):
                return _seconds(float(text))
            return datetime.fromisoformat(text).timestamp()
    return None
