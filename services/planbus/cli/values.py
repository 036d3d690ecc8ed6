"""Parses the values that are typed as arguments."""

import json
import os
from collections.abc import Iterable
from typing import Any

from planbus.common.json_values import check_json
from planbus.common.jsonschema.validate import violations
from planbus.common.text import preview
from planbus_schemas.errors import BadInput
from planbus_schemas.outcomes import Question

_MAX_NESTING = 200


def text_of(argument: str) -> str:
    """An ASCII locale leaves the bytes of a UTF-8 argument undecoded."""
    try:
        argument.encode()
    except UnicodeEncodeError:
        try:
            return os.fsencode(argument).decode()
        except UnicodeError:
            raise BadInput(f"{preview(argument)} is not valid UTF-8. Convert it first.") from None
    return argument


def value_of(argument: str) -> Any:
    """JSON where the text is strictly that, else the text: NaN, 1e999 and 007 are not numbers."""
    text = text_of(argument)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return text if check_json(value, nesting=_MAX_NESTING) else value


def pairs(flag: str, arguments: Iterable[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for argument in arguments:
        key, equals, value = text_of(argument).partition("=")
        if not (key and equals):
            example = "steps=100" if flag == "--limit" else "name=value"
            raise BadInput(f"{flag} {preview(argument)} is not KEY=VALUE. Write it as {flag} {example}.")
        if key in found:
            raise BadInput(f"{flag} {preview(key)} is repeated. Give it once; a list is JSON, as in [1, 2].")
        found[key] = value_of(value)
    return found


def answer_to(question: Question | None, argument: str) -> Any:
    """Like `value_of`, but 12345 stays text where only text fits the question."""
    text, value = text_of(argument), value_of(argument)
    schema = question.schema if question else None
    if schema is not None and violations(schema, value) and not violations(schema, text):
        return text
    return value
