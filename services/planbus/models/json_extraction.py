"""Finding the JSON object in a model's reply, among code fences, prose and thinking aloud."""

import json
import re
from collections.abc import Callable
from typing import Any

from planbus.common.json_values import check_json, preview
from planbus.models.chat import Reply

_LONGEST = 4 << 20
_DEEPEST = 100
_THOUGHT = re.compile(r"\s*<(think|thinking)>.*?(?:</\1>|\Z)", re.DOTALL)
_START = re.compile(r'\{\s*"')
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|[{}]', re.DOTALL)
_CUT = "the reply was cut short, so none of it was used. Write a shorter one, with fewer steps or for_each."


class Unreadable(Exception):
    """The message tells the model what to mend."""


def extract(reply: Reply, wanted: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
    """The one object that is wanted. Nothing is taken from inside another, or from a reply that was cut."""
    if reply.cut or len(reply.text) > _LONGEST:
        raise Unreadable(_CUT)
    text = reply.text
    at = thought.end() if (thought := _THOUGHT.match(text)) else 0
    found: list[dict[str, Any]] = []
    fault = "the reply holds no JSON object of the form that was asked for."
    while start := _START.search(text, at):
        at = _end(text, start.start())
        try:
            value = _decode(text[start.start() : at])
        except Unreadable as error:
            # Prose may hold a sketch such as {"a": ...}, but a broken reply must not give way to a draft.
            if re.search(r'"(reply|intent|steps)"\s*:', text[start.start() : at]):
                raise
            fault = str(error)
            continue
        if wanted(value) and value not in found:
            found.append(value)
        if len(found) > 1:
            raise Unreadable("the reply holds several JSON objects. Give one, and write no results yourself.")
    if not found:
        raise Unreadable(fault)
    return found[0]


def _end(text: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if not depth:
            return token.end()
    raise Unreadable("the reply was cut short, or its braces or quotes do not match. None of it was used.")


def _decode(text: str) -> dict[str, Any]:
    try:
        # Not strict: a line break inside a string has only one meaning.
        value: dict[str, Any] = json.loads(text, object_pairs_hook=_distinct, strict=False)
    except json.JSONDecodeError as error:
        near = preview(text[max(error.pos - 30, 0) : error.pos + 30])
        raise Unreadable(
            f"the reply is not valid JSON: {error.msg.removesuffix(' at')} near {near}."
        ) from None
    except (ValueError, RecursionError):
        raise Unreadable("the reply is nested too deeply, or holds a number that is too long.") from None
    if flaw := check_json(value, nesting=_DEEPEST):
        raise Unreadable(f"the reply is not valid JSON: {flaw}.")
    return value


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members and members[key] != value:
            raise Unreadable(f"the reply gives {preview(key)} twice in one object. Keep one.")
        members[key] = value
    return members
