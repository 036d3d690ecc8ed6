"""What a list shows and searches of a run beyond its entry in the index. It is read from the submission."""

import re
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

from planbus.common.json_values import compact
from planbus.console.run_cache import Masks
from planbus.gateways.reach import origin_of
from planbus.triggers.firings import trigger_of
from planbus_bus.bus import Bus
from planbus_schemas.messages import Post, Submit
from planbus_schemas.outcomes import Summary

_MAX_CACHED, _MAX_WORDS = 20_000, 20
# How many characters are searched of a goal, and of an input.
_SEARCHED = 1000
# A shorter word turns up by chance in many of the ids that planbus makes.
_LEAST_OF_ID = 4
_BEFORE_MATCH, _EXCERPT = 20, 100


class Details(NamedTuple):
    forked_from: str | None = None
    thread: str | None = None
    trigger: str | None = None
    #: The start of each. They are not masked.
    goal: str = ""
    input: str = ""


class Match(NamedTuple):
    #: The text around a word that is only in the input, or past the part of the goal that a list has.
    excerpt: str | None = None


def words_in(text: str) -> list[str]:
    if len(words := list(dict.fromkeys(text.casefold().split()))) > _MAX_WORDS:
        # A pasted goal is still found, and the work stays bounded.
        return [" ".join(text.casefold().split())]
    return words


class RunSearch:
    """A submission never changes, so each is read once."""

    def __init__(self, bus: Bus, masks: Masks) -> None:
        self._bus, self._masks = bus, masks
        # By start time too, since a purged run's id may be used again.
        self._cache: OrderedDict[tuple[str, float | None], Details] = OrderedDict()

    async def details(self, run: Summary) -> Details:
        if known := self._cache.get(key := (run.run_id, run.started_at)):
            return known
        if (origin := await origin_of(self._bus, run.run_id)) is None:
            return Details(goal=run.goal or "")
        details = _details_of(run, origin)
        if run.started_at is not None:
            self._cache[key] = details
            if len(self._cache) > _MAX_CACHED:
                self._cache.popitem(last=False)
        return details

    async def match(self, run: Summary, words: list[str], *, any_secrets: bool) -> Match | None:
        """None unless the run has every word."""
        if not (words := [word for word in words if not _names(run, word)]):
            return Match()
        details = await self.details(run)
        found = _match(words, details.goal, details.input, len(run.goal or ""))
        if not (found and any_secrets and (mask := await self._masks.of(run.run_id))):
            return found
        # A search must not confirm a secret, or a part of one. So values are masked before they are cut.
        if (origin := await origin_of(self._bus, run.run_id)) is None:
            return None
        goal, input = _start(mask.text(_goal_of(origin))), _flat(mask.value(origin.input))
        return _match(words, goal, input, len(run.goal or ""))


def _details_of(run: Summary, origin: Submit | Post) -> Details:
    goal, input = _start(_goal_of(origin)), _flat(origin.input)
    if isinstance(origin, Post):
        return Details(goal=goal, input=input)
    source = origin.fork.run_id if origin.fork else None
    thread = origin.thread.id if origin.thread else None
    return Details(source, thread, trigger_of(run.run_id, run.trace_id, origin), goal, input)


def _goal_of(origin: Submit | Post) -> str:
    return origin.text if isinstance(origin, Post) else origin.goal or ""


def _start(text: str) -> str:
    return " ".join(text[:_SEARCHED].split())


def _flat(value: Any) -> str:
    """Its names and values as plain text, so that a search meets none of JSON's quotes and escapes."""
    text = ""
    for piece in _pieces(value):
        if len(text := f"{text}{piece[:_SEARCHED]} ") > _SEARCHED:
            break
    return _start(text)


def _pieces(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for name, member in value.items():
            yield f"{name}:"
            yield from _pieces(member)
    elif isinstance(value, list):
        for member in value:
            yield from _pieces(member)
    else:
        yield value if isinstance(value, str) else compact(value)


def _names(run: Summary, word: str) -> bool:
    """No list shows a trace id, so only the whole of one counts."""
    run_id = run.run_id.casefold()
    in_id = word in run_id if len(word) >= _LEAST_OF_ID else word in (run_id, *re.split(r"[\W_]", run_id))
    return in_id or word in run.app.casefold() or word == run.trace_id.casefold()


def _match(words: list[str], goal: str, input: str, listed: int) -> Match | None:
    excerpt, folded = None, (goal.casefold(), input.casefold())
    for word in words:
        if word in folded[0][:listed]:
            continue
        places = (
            (text, at) for text, it in zip((goal, input), folded, strict=True) if (at := it.find(word)) >= 0
        )
        if (place := next(places, None)) is None:
            return None
        start = max(place[1] - _BEFORE_MATCH, 0)
        excerpt = excerpt or "…" * (start > 0) + place[0][start : start + _EXCERPT]
    return Match(excerpt)
