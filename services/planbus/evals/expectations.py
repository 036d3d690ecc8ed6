"""From a case and what the planner did, to each way in which that falls short."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any
from unicodedata import normalize

from planbus.common.json_values import compact, listing, preview, printable, same
from planbus.common.jsonschema.tighten import tightened
from planbus.common.jsonschema.validate import Undecidable, evaluate, violations, with_defaults
from planbus.evals.cases import CallPattern, Case, Expectation
from planbus.evals.observed import Observed, Use
from planbus_schemas.tools import ToolSpec, among, name_in

_NOUNS = {
    "plan": "a plan",
    "answer": "an answer",
    "ask": "a question",
    "give_up": "giving up",
    "continue": "going on with the plan",
}


def judge(case: Case, conduct: Observed, app: str, pools: Mapping[str, ToolSpec]) -> list[str]:
    expect, faults = case.expect, list(conduct.faults)
    if conduct.intent not in case._intents:
        wanted = " or ".join(_NOUNS[intent] for intent in case._intents)
        return [*faults, f"expected {wanted}, and got {_told(conduct)}"]
    if expect.max_repairs is not None and conduct.repairs > expect.max_repairs:
        faults.append(f"max_repairs: {conduct.repairs} of its replies had to be repaired")
    return [*faults, *_Uses(conduct, app, pools).faults(expect), *_of_words(expect, conduct)]


def _told(conduct: Observed) -> str:
    if conduct.intent is None:
        return f"none: {printable(' '.join(conduct.said.split()), 1000)}"
    words = "" if conduct.intent in ("plan", "continue") else f": {preview(conduct.said, 300)}"
    return _NOUNS[conduct.intent] + words


class _Uses:
    def __init__(self, conduct: Observed, app: str, pools: Mapping[str, ToolSpec]) -> None:
        self._conduct, self._app, self._pools = conduct, app, pools
        self._all = conduct.uses + conduct.others

    def faults(self, expect: Expectation) -> Iterator[str]:
        for wanted in expect.uses or ():
            count = sum(self._matches(wanted, use) is True for use in self._conduct.uses)
            if not count:
                near = [use for use in self._conduct.uses if self._is(use.pool, wanted.tool)]
                yield f"uses: nothing calls {wanted}" + "".join(f"; {self._told(use)}" for use in near[:3])
            elif wanted.times not in (None, count):
                yield f"uses: the calls of {wanted} are {count}, not {wanted.times}"
        for match in expect.uses_none or ():
            if use := next((use for use in self._all if self._matches(match, use) is not False), None):
                doubt = "" if self._matches(match, use) else f", which may come to {match}"
                yield f"uses_none: {self._told(use)}{doubt}"
        if only := expect.uses_only:
            strays = {use.pool: use for use in self._all if not among(self._app, use.pool, only)}
            yield from (f"uses_only: {self._told(use)}" for use in strays.values())
        for first, then in (pair for chain in expect.order or () for pair in pairwise(chain)):
            yield from self._order(first, then)
        if expect.max_steps is not None and self._conduct.steps > expect.max_steps:
            yield f"max_steps: it has {self._conduct.steps} steps, and may have {expect.max_steps}"

    def _order(self, first: str, then: str) -> Iterator[str]:
        if not any(self._is(use.pool, then) for use in self._conduct.uses):
            yield f"order: nothing calls {preview(then)}"
        early = {
            use.step: None
            for use in self._all
            if self._is(use.pool, then) and not any(self._is(pool, first) for pool in use.after)
        }
        if early:
            yield f"order: step {listing(early)} calls {preview(then)} without waiting for {preview(first)}"

    def _is(self, pool: str, pattern: str) -> bool:
        return among(self._app, pool, [pattern])

    def _matches(self, match: CallPattern, use: Use) -> bool | None:
        """None where that depends on arguments that are not known yet."""
        if not self._is(use.pool, match.tool):
            return False
        spec = self._pools.get(use.pool)
        args = with_defaults(spec.args, use.args) if spec else use.args
        wanted = match.args or {}
        if not all(name in args and same(args[name], wanted[name]) for name in wanted.keys() - use.unknown):
            return False
        if schema := match.args_schema:
            simple = schema.keys() <= {"type", "properties", "required"}
            named = {*schema.get("properties", ()), *schema.get("required", ())}
            if use.unknown & named if simple else use.unknown:
                return None
            try:
                if not evaluate(tightened(schema, present=True), args):
                    return False
            except Undecidable:
                return None
        return None if use.unknown & wanted.keys() else True

    def _told(self, use: Use) -> str:
        tool = preview(name_in(self._app, use.pool))
        return f"step {preview(use.step)} calls {tool} with {preview(use.args)}"


def _of_words(expect: Expectation, conduct: Observed) -> Iterator[str]:
    said, shown = conduct.said, preview(conduct.said, 300)
    if conduct.intent == "answer":
        if expect.answer is not None and not _equal(said, expect.answer, expect.tolerance):
            yield f"answer: it is {shown}, not {preview(expect.answer, 300)}"
        if expect.answer_schema and (broken := violations(tightened(expect.answer_schema), said)):
            yield f"answer_schema: {shown} does not fit: {broken[0]}"
    elif key := expect._among(("answer", "answer_schema")):
        yield f"{key}: there is no answer, but {_told(conduct)}"
    text = "" if said is None else said if isinstance(said, str) else compact(said)
    if missing := [phrase for phrase in expect.says or () if not _holds(text, phrase)]:
        yield f"says: {shown} lacks {listing(missing)}"


def _equal(value: Any, wanted: Any, tolerance: float | None) -> bool:
    if tolerance is None or same(value, wanted):
        return same(value, wanted)
    if type(value) in (int, float) and type(wanted) in (int, float):
        try:
            return bool(abs(value - wanted) <= tolerance)
        except OverflowError:
            return False
    if isinstance(value, dict) and isinstance(wanted, dict) and value.keys() == wanted.keys():
        return all(_equal(value[key], wanted[key], tolerance) for key in wanted)
    if isinstance(value, list) and isinstance(wanted, list) and len(value) == len(wanted):
        return all(_equal(*pair, tolerance) for pair in zip(value, wanted, strict=True))
    return False


def _holds(text: str, phrase: str) -> bool:
    """In any case, spacing or Unicode form. A number counts only whole: "4" is not in "14" or "4.5"."""
    text, phrase = (" ".join(normalize("NFC", each.casefold()).split()) for each in (text, phrase))
    before = r"(?<!\d)(?<!\d\.)" if phrase[0].isdigit() else ""
    after = r"(?!\d|\.0*[1-9])" if phrase[-1].isdigit() else ""
    return re.search(before + re.escape(phrase) + after, text) is not None
