"""Decodes the JSON that a model wrote, and finds it among code fences, prose and reasoning."""

import json
import re
from collections.abc import Callable
from typing import Any

from planbus.common.json_values import check_json
from planbus.common.text import preview
from planbus.models.chat import InvalidReply, Reply

_MAX_LENGTH = 4 << 20
_MAX_DEPTH = 100
_THINKING = re.compile(r"\s*<(think|thinking)>.*?(?:</\1>|\Z)", re.DOTALL)
_START = re.compile(r'\{\s*"')
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|[{}]', re.DOTALL)
_TRAILING_COMMA = re.compile(r'("(?:[^"\\]|\\.)*+"?)|,\s*+(?=[]}])', re.DOTALL)


def require_whole(reply: Reply) -> None:
    """A truncated reply is never used, however complete it looks."""
    if reply.cut or len(reply.text) + sum(len(call.arguments) for call in reply.calls) > _MAX_LENGTH:
        raise InvalidReply(
            "the reply was cut short, so none of it was used. Write all of it, in fewer words."
        )


def without_thinking(text: str) -> str:
    return text[thinking.end() :] if (thinking := _THINKING.match(text)) else text


def extract(reply: Reply, wanted: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
    """The one top-level object that `wanted` accepts."""
    require_whole(reply)
    text, at = without_thinking(reply.text), 0
    found: list[dict[str, Any]] = []
    fault = "the reply holds no JSON object of the form that was asked for."
    while start := _START.search(text, at):
        at = object_end(text, start.start())
        try:
            value = decode(text[start.start() : at])
        except InvalidReply as error:
            # Skip a sketch such as {"a": ...} in prose, but not a broken correction: its draft would be used.
            if found:
                raise
            fault = str(error)
            continue
        if wanted(value) and value not in found:
            found.append(value)
        if len(found) > 1:
            raise InvalidReply("the reply holds several JSON objects. Give one.")
    if not found:
        raise InvalidReply(fault)
    return found[0]


def object_end(text: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if not depth:
            return token.end()
    raise InvalidReply("the reply was cut short, or its braces or quotes do not match. None of it was used.")


def decode(text: str) -> Any:
    """A line break inside a string, and a trailing comma, have only one meaning and are accepted."""
    text = _TRAILING_COMMA.sub(lambda found: found[1] or "", text)
    try:
        value = json.loads(text, object_pairs_hook=_distinct, strict=False)
    except json.JSONDecodeError as error:
        near = preview(text[max(error.pos - 30, 0) : error.pos + 30])
        raise InvalidReply(
            f"the reply is not valid JSON: {error.msg.removesuffix(' at')} near {near}."
        ) from None
    except (ValueError, RecursionError):
        raise InvalidReply("the reply is nested too deeply, or holds a number that is too long.") from None
    if flaw := check_json(value, nesting=_MAX_DEPTH):
        raise InvalidReply(f"the reply is not valid JSON: {flaw}.")
    return value


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members and members[key] != value:
            raise InvalidReply(f"the reply gives {preview(key)} twice in one object. Keep one.")
        members[key] = value
    return members
