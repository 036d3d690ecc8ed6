"""Parses the values that are typed as arguments."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

from planbus.common.json_values import check_json
from planbus.common.jsonschema.validate import violations
from planbus.common.text import preview
from planbus_schemas.errors import BadInput
from planbus_schemas.names import TENANT, USER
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


def principal_of(arguments: Sequence[str], *, selects: bool = False) -> dict[str, Any]:
    """The `pairs` of --principal. An id such as 12e45 or 1.10 stays text: as a number it is another id.

    The ids are the tenant and the user or, if the flag `selects` runs, every value.
    """
    principal = pairs("--principal", arguments)
    for key, _, text in (text_of(each).partition("=") for each in arguments):
        is_changed = isinstance(value := principal[key], int | float) and json.dumps(value) != text.strip()
        if is_changed and (selects or key in (TENANT, USER)):
            principal[key] = text
    return principal


def answer_to(question: Question | None, argument: str) -> Any:
    """Like `value_of`, but 12345 stays text where only text fits the question."""
    text, value = text_of(argument), value_of(argument)
    schema = question.schema if question else None
    if schema is not None and violations(schema, value) and not violations(schema, text):
        return text
    return value
