"""The JSON Schema of an annotation, with the forms that `coreschema` adds to pydantic's."""

import contextlib
import os
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic_core
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode

from planbus.common.json_values import check_json
from planbus.common.jsonschema.aliases import ALIASES
from planbus.common.jsonschema.marks import marked_values
from planbus.common.redact import keys_in
from planbus.common.serialize.coreschema import (
    Node,
    fields_of,
    is_secret,
    kinds_in,
    listed_name,
    written_names,
)
from planbus.common.serialize.scalars import BINARY, SECRETS

# What pydantic writes in place of a secret.
_ASTERISKS = "*" * 10


class SchemaGenerator(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def generate(self, schema: Any, mode: JsonSchemaMode = "validation") -> Node:
        self._has_secrets = "secret" in kinds_in(schema)
        root = super().generate(schema, mode)
        # A schema is published: to models, to the API and in run logs. Only now are all its marks known.
        for place in _subschemas(root):
            if "default" in place and _has_secret_default(place, root):
                del place["default"]
        return root

    def default_schema(self, schema: Any) -> Node:
        found = super().default_schema(schema)
        return found | {"writeOnly": True} if isinstance(schema.get("default"), SECRETS) else found

    def encode_default(self, dft: Any) -> Any:
        """A default that JSON cannot hold, such as a sentinel or infinity, is left out of the schema."""
        try:
            encoded = super().encode_default(dft)
        except UnicodeDecodeError:
            raise pydantic_core.PydanticSerializationError("the default is not text") from None
        if check_json(encoded, nesting=64) or (encoded is None and isinstance(dft, float)):
            raise pydantic_core.PydanticSerializationError("the default is not JSON")
        return encoded

    def bytes_schema(self, schema: Any) -> Node:
        text = super().bytes_schema(schema)
        return {"anyOf": [text, BINARY]} if text["format"] == "binary" else text

    def generate_inner(self, schema: Any) -> Node:
        if self.mode == "serialization" and self._has_secrets:
            schema = _keeping_marks(schema)
        found = super().generate_inner(schema)
        if found.get("type") == "string" and found.get("anyOf", [None])[-1] == BINARY:
            # pydantic gives its bytes-based types `type: string`, which is true of all but a secret.
            wrong_key = "type" if found.get("writeOnly") else "anyOf"
            found = {key: each for key, each in found.items() if key != wrong_key}
        # pydantic marks `SecretStr` and `SecretBytes`, and not `Secret[T]`.
        return found | {"writeOnly": True} if is_secret(schema) else found

    def model_schema(self, schema: Any) -> Node:
        fields = schema["cls"].model_fields.items()
        hints = {name: typing.Annotated[each.annotation, None, *each.metadata] for name, each in fields}
        return self._object(super().model_schema(schema), schema["schema"], hints)

    def dataclass_schema(self, schema: Any) -> Node:
        return self._object(super().dataclass_schema(schema), schema["schema"], _hints(schema["cls"]))

    def typed_dict_schema(self, schema: Any) -> Node:
        return self._object(super().typed_dict_schema(schema), schema, _hints(schema.get("cls")))

    def _object(self, found: Node, node: Any, hints: Mapping[str, Any]) -> Node:
        while node["type"].startswith("function-") and "schema" in node:
            node = node["schema"]
        if "properties" not in found or node["type"] not in ("model-fields", "dataclass-args", "typed-dict"):
            return found
        reading, fields, properties = self.mode == "validation", fields_of(node), found["properties"]
        for name, field in fields.items():
            key = listed_name(name, field) if reading else field.get("serialization_alias", name)
            if key in properties and (text := description_in(hints.get(name))):
                properties[key] = {"description": text} | properties[key]
        other = {listed_name(name, fields[name]): key for name, key in written_names(node).items()}
        return _under_either_name(found, other) if reading and other else found


def _subschemas(schema: Any) -> Iterator[Node]:
    if isinstance(schema, list):
        for each in schema:
            yield from _subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in ("properties", "patternProperties", "dependentSchemas", "$defs"):
                yield from _subschemas(list(value.values()))
            elif keyword not in ("default", "examples", "const", "enum"):
                yield from _subschemas(value)


def _has_secret_default(place: Node, root: Node) -> bool:
    default = place["default"]
    marked = marked_values(place | {"$defs": root.get("$defs", {})}, default)
    return (
        any(secret != "" for secret in marked)
        or repr(_ASTERISKS) in repr(default)
        or keys_in(os.environ).value(default) != default
    )


def _keeping_marks(node: Any) -> Any:
    """A serialiser's return type replaces the schema of what it writes, so that stays as an alternative."""
    serialization = node.get("serialization", {})
    if not serialization.get("return_schema") or is_secret(node):
        return node
    bare: Any = {key: each for key, each in node.items() if key not in ("serialization", "ref")}
    if kinds_in(bare).isdisjoint(("secret", "definition-ref")):
        return node
    either = pydantic_core.core_schema.union_schema([serialization["return_schema"], bare])
    return node | {"serialization": serialization | {"return_schema": either}}


def _under_either_name(found: Node, other: Mapping[str, str]) -> Node:
    """The schema of an object whose fields have either their listed names or their serialization aliases."""
    written = found | {"properties": {other.get(key, key): each for key, each in found["properties"].items()}}
    if "required" in found:
        written["required"] = [other.get(key, key) for key in found["required"]]
    about = {key: found[key] for key in ("title", "description") if key in found}
    forms = [{key: each for key, each in form.items() if key not in about} for form in (found, written)]
    # Either form would let by anything under the other's names, and pydantic would read "true" as true.
    named = {
        name: each for key, each in found["properties"].items() if key in other for name in (key, other[key])
    }
    checks = {name: {"properties": {name: each}} for name, each in named.items()}
    aliases = {alias: key for key, alias in other.items()}
    return about | {"anyOf": forms, "dependentSchemas": checks, ALIASES: aliases}


def _hints(kind: Any) -> dict[str, Any]:
    # pydantic may know names that we do not, such as those of the function that defined the class.
    with contextlib.suppress(NameError, TypeError):
        return typing.get_type_hints(kind, include_extras=True)
    return dict(getattr(kind, "__annotations__", {}))


def description_in(hint: Any) -> str | None:
    """The text in `Annotated[int, "text"]` or `Annotated[int, Doc("text")]`, also if that is optional."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        texts = (getattr(each, "documentation", each) for each in reversed(parts[1:]))
        return next((text for text in texts if isinstance(text, str)), None) or description_in(parts[0])
    if origin in (typing.Union, types.UnionType, typing.Required, typing.NotRequired):
        return "; ".join(filter(None, map(description_in, parts))) or None
    return None
