"""Checks what a planner did against a case's expectations, and describes each one that is not met."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any
from unicodedata import normalize

from planbus.common.json_values import as_text, same
from planbus.common.jsonschema.tighten import tightened
from planbus.common.jsonschema.validate import Undecidable, evaluate, violations, with_defaults
from planbus.common.text import listing, preview, printable
from planbus.evals.cases import ANSWER_KEYS, CallPattern, Case, Expectation, expected_intents, first_given
from planbus.evals.observed import Observed, ToolUse
from planbus_schemas.tools import ToolSpec, among, name_in

_NOUNS = {
    "plan": "a plan",
    "answer": "an answer",
    "ask": "a question",
    "give_up": "giving up",
    "continue": "going on with the plan",
}


def unmet_expectations(case: Case, observed: Observed, app: str, pools: Mapping[str, ToolSpec]) -> list[str]:
    expect, faults = case.expect, list(observed.faults)
    if observed.intent not in expected_intents(case):
        wanted = " or ".join(_NOUNS[intent] for intent in expected_intents(case))
        return [*faults, f"expected {wanted}, and got {_describe_intent(observed)}"]
    if expect.max_repairs is not None and observed.repairs > expect.max_repairs:
        faults.append(f"max_repairs: {observed.repairs} of its replies had to be repaired")
    return [*faults, *_UseChecker(observed, app, pools).faults(expect), *_output_faults(expect, observed)]


def _describe_intent(observed: Observed) -> str:
    if observed.intent is None:
        return f"none: {printable(' '.join(observed.output.split()), 1000)}"
    detail = "" if observed.intent in ("plan", "continue") else f": {preview(observed.output, 300)}"
    return _NOUNS[observed.intent] + detail


class _UseChecker:
    def __init__(self, observed: Observed, app: str, pools: Mapping[str, ToolSpec]) -> None:
        self._observed, self._app, self._pools = observed, app, pools
        self._all = observed.uses + observed.others

    def faults(self, expect: Expectation) -> Iterator[str]:
        for wanted in expect.uses or ():
            count = sum(self._matches(wanted, use) is True for use in self._observed.uses)
            if not count:
                near = [use for use in self._observed.uses if self._is_tool(use.pool, wanted.tool)]
                yield "; ".join([f"uses: nothing calls {wanted}", *map(self._describe, near[:3])])
            elif wanted.times not in (None, count):
                yield f"uses: the calls of {wanted} are {count}, not {wanted.times}"
        for match in expect.uses_none or ():
            if use := next((use for use in self._all if self._matches(match, use) is not False), None):
                caveat = "" if self._matches(match, use) else f", which may come to {match}"
                yield f"uses_none: {self._describe(use)}{caveat}"
        if only := expect.uses_only:
            unlisted = {use.pool: use for use in self._all if not among(self._app, use.pool, only)}
            yield from (f"uses_only: {self._describe(use)}" for use in unlisted.values())
        for first, then in (pair for chain in expect.order or () for pair in pairwise(chain)):
            yield from self._order(first, then)
        if expect.max_steps is not None and self._observed.steps > expect.max_steps:
            yield f"max_steps: it has {self._observed.steps} steps, and may have {expect.max_steps}"

    def _order(self, first: str, then: str) -> Iterator[str]:
        if not any(self._is_tool(use.pool, then) for use in self._observed.uses):
            yield f"order: nothing calls {preview(then)}"
        early = {
            use.step: None
            for use in self._all
            if self._is_tool(use.pool, then) and not any(self._is_tool(pool, first) for pool in use.after)
        }
        if early:
            yield f"order: step {listing(early)} calls {preview(then)} without waiting for {preview(first)}"

    def _is_tool(self, pool: str, pattern: str) -> bool:
        return among(self._app, pool, [pattern])

    def _matches(self, match: CallPattern, use: ToolUse) -> bool | None:
        """None where that depends on arguments that are not known yet."""
        if not self._is_tool(use.pool, match.tool):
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

    def _describe(self, use: ToolUse) -> str:
        tool = preview(name_in(self._app, use.pool))
        return f"step {preview(use.step)} calls {tool} with {preview(use.args)}"


def _output_faults(expect: Expectation, observed: Observed) -> Iterator[str]:
    output, shown = observed.output, preview(observed.output, 300)
    if observed.intent == "answer":
        if expect.answer is not None and not _equal(output, expect.answer, expect.tolerance):
            yield f"answer: it is {shown}, not {preview(expect.answer, 300)}"
        if expect.answer_schema and (problems := violations(tightened(expect.answer_schema), output)):
            yield f"answer_schema: {shown} does not fit: {problems[0]}"
    elif key := first_given(expect, ANSWER_KEYS):
        yield f"{key}: there is no answer, but {_describe_intent(observed)}"
    text = "" if output is None else as_text(output)
    if missing := [phrase for phrase in expect.says or () if not _contains(text, phrase)]:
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


def _contains(text: str, phrase: str) -> bool:
    """Ignores case, spacing and Unicode form. A number must match whole: "4" is not in "14" or "4.5"."""
    text, phrase = (" ".join(normalize("NFC", each.casefold()).split()) for each in (text, phrase))
    before = r"(?<!\d)(?<!\d\.)" if phrase[0].isdigit() else ""
    after = r"(?!\d|\.0*[1-9])" if phrase[-1].isdigit() else ""
    return re.search(before + re.escape(phrase) + after, text) is not None
