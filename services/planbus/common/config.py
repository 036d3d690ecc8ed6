"""Strict models for the files that operators write, with errors that say what to fix and where."""

import typing
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import pydantic

from planbus.common.json_values import check_json
from planbus.common.jsonschema.keywords import misspelt_keywords
from planbus.common.jsonschema.subschemas import MAX_PARTS
from planbus.common.jsonschema.validate import compile_cost, is_too_costly, schema_error
from planbus.common.text import path_text, preview, suggest
from planbus_schemas.errors import BadInput

M = TypeVar("M", bound="StrictModel")

_MAX_DOCUMENT_PARTS = 2 * MAX_PARTS
_MAPPING = "should be a mapping of keys to values"
_EXPECTED = {
    "model_type": _MAPPING,
    "dict_type": _MAPPING,
    "list_type": "should be a list, such as [a, b]",
    "bool_type": "should be true or false",
    "int_type": "should be a whole number",
    "float_type": "should be a number, with no unit or quotes",
    "string_type": "should be text",
    "string_too_short": "should have some text",
    "too_short": "should have at least one entry",
}


class StrictModel(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _not_empty(cls, value: Any) -> Any:
        # `tool:` with its value forgotten must not turn into a rule that matches every tool.
        if value is None:
            raise ValueError("this key has no value. Give it one, or leave the key out")
        # JSON does not tell 200.0 or 2e2 from 200.
        return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


@dataclass
class _ParseContext:
    stored: bool = False
    parts: float = 0


def _checked_schema(schema: dict[str, Any], info: pydantic.ValidationInfo) -> dict[str, Any]:
    context = info.context or _ParseContext()
    if why := check_json(schema, nesting=64):
        raise ValueError(why)
    if context.parts <= _MAX_DOCUMENT_PARTS:
        context.parts += compile_cost(schema)
    if context.parts > _MAX_DOCUMENT_PARTS:
        raise ValueError(
            f"the schemas up to here have more than {_MAX_DOCUMENT_PARTS:,} parts. Use fewer or smaller ones"
        )
    # A stored policy must still load. A schema in it that is too costly refuses the calls that depend on it.
    tolerated = context.stored and is_too_costly(schema)
    if not tolerated and (why := schema_error(schema) or " ".join(misspelt_keywords(schema))):
        raise ValueError(why)
    return schema


ArgsSchema = Annotated[dict[str, Any], pydantic.AfterValidator(_checked_schema)]


def parse_strict(model: type[M], data: Any, source: str, *, stored: bool = False) -> M:
    try:
        return model.model_validate(data, context=_ParseContext(stored))
    except pydantic.ValidationError as error:
        raise BadInput("\n".join(_explain(model, each, source) for each in error.errors()[:20])) from None


def _explain(model: type[StrictModel], error: Any, source: str) -> str:
    place = error["loc"]
    if place[-1:] == ("[key]",):
        where = path_text(place[:-2])
        return f"{source}, {where}: the key {preview(error['input'])} should be text. Put it in quotes."
    unknown = error["type"] in ("extra_forbidden", "invalid_key")
    place = place[:-1] if unknown else place
    path = path_text(place)
    if unknown:
        key, known = str(error["loc"][-1]), list(_model_at(model, place).model_fields)
        text = f"there is no key {preview(key)}." + (suggest(key, known) or f" Use {', '.join(known)}.")
    elif error["type"] == "value_error":
        text = str(error["ctx"]["error"]).rstrip(".") + "."
    elif error["type"] == "missing":
        text = "this key is missing. Add it."
    elif error["input"] is None:
        text = "this has no value. Give it one." if path else f"it is empty, and {_MAPPING}."
    else:
        wanted = _EXPECTED.get(error["type"], error["msg"])
        text = f"{wanted.removeprefix('Input ')}, not {preview(error['input'])}."
    return f"{source}, {path}: {text}" if path else f"{source}: {text}"


def _model_at(model: type[StrictModel], place: tuple[str | int, ...]) -> type[StrictModel]:
    keyed = False
    for part in place:
        if keyed or isinstance(part, int):
            keyed = False
            continue
        todo = [model.model_fields[part].annotation]
        keyed = typing.get_origin(todo[0]) is dict
        while not (isinstance(found := todo.pop(0), type) and issubclass(found, StrictModel)):
            todo += typing.get_args(found)
        model = found
    return model
