"""JSON values as the parts of A2A's messages, and back."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from a2a import types as a2a
from google.protobuf.json_format import Error, MessageToDict, ParseDict
from google.protobuf.message import Message

from planbus.common.json_values import compact, find_flaw
from planbus.common.jsonschema.validate import fits
from planbus_schemas.errors import BadInput
from planbus_schemas.plans import Schema

_JSON = "application/json"
#: The media type of the part that says what the answer to a question must fit.
SCHEMA = "application/schema+json"
#: Protobuf reads 100 levels, and needs three for each of JSON's. The rest are for the task around it.
MAX_NESTING = 30

M = TypeVar("M", bound=Message)


def as_json(message: Message) -> dict[str, Any]:
    try:
        data: dict[str, Any] = _with_integers(MessageToDict(message))
    except (ValueError, Error) as error:
        raise BadInput(f"The message is not JSON: {error}") from None
    return data


def from_json(data: Any, message: M) -> M | None:
    """None unless `data` has the message's form, and protobuf holds it without rounding a number."""
    with suppress(Error, TypeError, AttributeError):
        if not find_flaw(data, nesting=MAX_NESTING) and not _has_long_integer(data):
            return ParseDict(data, message)
    return None


def _has_long_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_long_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > 2**53


def has_content(parts: Sequence[a2a.Part]) -> bool:
    return bool(parts) and all(part.WhichOneof("content") for part in parts)


def _with_integers(value: Any) -> Any:
    """Protobuf holds every number of a data part as a double."""
    if isinstance(value, dict):
        return {key: _with_integers(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_integers(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


def part_of(value: Any, media_type: str = _JSON) -> a2a.Part:
    """Data that protobuf cannot hold, such as a long id, goes as the text of its JSON."""
    if isinstance(value, str):
        return a2a.Part(text=value)
    part = None if value is None else from_json({"data": value, "mediaType": media_type}, a2a.Part())
    return part or a2a.Part(text=compact(value), media_type=media_type)


def value_of(part: a2a.Part) -> Any:
    """Text, data, or for a file the part itself as JSON."""
    if part.HasField("text"):
        with suppress(ValueError, RecursionError):
            return json.loads(part.text) if part.media_type.endswith("json") else part.text
        return part.text
    return as_json(part).get("data") if part.HasField("data") else as_json(part)


def text_of(part: a2a.Part) -> str:
    if part.HasField("text"):
        return part.text
    if part.HasField("data"):
        return compact(value_of(part))
    return f"[a file: {' '.join(filter(None, [part.filename, part.media_type, part.url[:2_000]]))}]"


def answer_in(message: a2a.Message, schema: Schema | None) -> Any:
    """The first reading of the message that fits a question."""
    text = "\n".join(part.text for part in message.parts if part.HasField("text"))
    readings = [value_of(part) for part in message.parts if not part.HasField("text")]
    readings = [text, *readings] if text else readings
    with suppress(ValueError, RecursionError):
        readings.append(json.loads(text))
    return next((each for each in readings if schema is None or fits(schema, each)), (readings or [text])[0])
