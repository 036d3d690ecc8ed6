"""Adapts pydantic's core schemas, so that what is written under an annotation can be read under it.

Left alone, pydantic writes a secret as asterisks, a zone as an offset, and a field under an alias that it
does not read. The schemas are copied, so users' own classes validate and dump as they did.
"""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, Final, NamedTuple

import pydantic
import pydantic_core
from pydantic_core import core_schema

from planbus.common.jsonschema.marks import is_marked
from planbus.common.serialize.scalars import SECRETS, decode_bytes, decode_datetime, encode_bytes

Node = dict[str, Any]
_Transform = Callable[[Node, Mapping[str, Any]], Any]

#: The label of a choice that this module adds, and the error for a value that is not in the added form.
ADDED: Final = "planbus_form"

_CHILDREN = frozenset(
    (
        *("schema", "definitions", "fields", "computed_fields", "choices", "steps", "return_schema"),
        *("items_schema", "keys_schema", "values_schema", "extras_schema"),
        *("lax_schema", "strict_schema", "json_schema", "python_schema"),
    )
)
_WITH_FIELDS = ("model-fields", "dataclass-args", "typed-dict")
_DECODERS = {"bytes": decode_bytes, "datetime": decode_datetime}


def _copy(node: Any, change: _Transform, config: Mapping[str, Any]) -> Any:
    """Applies `change` to a copy of each node, from the leaves up."""
    if isinstance(node, list | tuple):
        return type(node)(_copy(each, change, config) for each in node)
    if not isinstance(node, dict):
        return node
    config = node.get("config", config)
    node = _with_children(node, change, config)
    if "serialization" in node:
        node["serialization"] = _with_children(node["serialization"], change, config)
    if node["type"] == "generator":
        # pydantic would hand over an iterator, which equals nothing and checks nothing until it is read.
        node["type"] = "list"
    return change(node, config)


def _with_children(node: Node, change: _Transform, config: Mapping[str, Any]) -> Node:
    node = dict(node)
    for key in _CHILDREN & node.keys():
        if key in ("fields", "choices") and isinstance(node[key], dict):
            node[key] = {name: _copy(each, change, config) for name, each in node[key].items()}
        else:
            node[key] = _copy(node[key], change, config)
    return node


def kinds_in(schema: Any) -> set[str]:
    """The types of all the nodes, and "serializer", "secret" or "secret key" where any has one."""
    kinds: set[str] = set()

    def note(node: Node, config: Mapping[str, Any]) -> Node:
        # A union with an error of its own is how pydantic spells one type, such as a path.
        kinds.add("custom-error" if "custom_error_type" in node else node["type"])
        if any(key.startswith("serialization") for key in node):
            kinds.add("serializer")
        extra = node.get("metadata", {}).get("pydantic_js_extra")
        if is_secret(node) or (isinstance(extra, dict) and is_marked([extra])):
            kinds.add("secret")
        if "secret" in kinds_in(node.get("keys_schema")):
            kinds.add("secret key")
        return node

    _copy(schema, note, {})
    return kinds


def is_secret(node: Mapping[str, Any]) -> bool:
    function = node.get("serialization", {}).get("function")
    return getattr(function, "__module__", "") == "pydantic.types" and "secret" in function.__name__


def fields_of(node: Mapping[str, Any]) -> dict[str, Node]:
    fields = node["fields"]
    return fields if isinstance(fields, dict) else {field["name"]: field for field in fields}


def _paths(name: str, field: Node) -> list[list[Any]]:
    """Where pydantic looks for a field."""
    alias = field.get("validation_alias", name)
    return [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]


def listed_name(name: str, field: Node) -> str:
    """The name under which the argument schema lists a field."""
    return next((path[0] for path in _paths(name, field) if len(path) == 1), name)


def written_names(node: Mapping[str, Any]) -> dict[str, str]:
    """The fields that are written under another name than the listed one, each with that other name."""
    fields = fields_of(node)
    readers = {path[0]: name for name, field in fields.items() for path in _paths(name, field)}
    written = {name: field.get("serialization_alias", name) for name, field in fields.items()}
    return {
        name: key
        for name, key in written.items()
        if readers.get(key, name) == name and key != listed_name(name, fields[name])
    }


def validator(schema: Any) -> pydantic_core.SchemaValidator:
    """Reads all that pydantic does, and also what `serializer` writes."""
    return pydantic_core.SchemaValidator(_copy(schema, _for_reading, {}), _use_prebuilt=False)


def _for_reading(node: Node, config: Mapping[str, Any]) -> Any:
    if node["type"] in _WITH_FIELDS:
        written = written_names(node)
        for name, field in fields_of(node).items():
            paths = _paths(name, field)
            # The listed name of a field with an `AliasPath` is not one that pydantic reads.
            keys = dict.fromkeys([listed_name(name, field), *([written[name]] if name in written else [])])
            if added := [[key] for key in keys if [key] not in paths]:
                field["validation_alias"] = [*paths, *added]
    if node["type"] == "model-fields" and node.get("computed_fields") and _allows_extras(node, config):
        return _without_computed_extras(node)
    if _is_written_as_any(node):
        ref = node.pop("ref", None)
        return core_schema.no_info_wrap_validator_function(_read_without_loss, node, ref=ref)
    if not (decode := _DECODERS.get(node["type"])):
        return node

    def decoded(data: Any) -> Any:
        if (value := decode(data)) is None:
            raise pydantic_core.PydanticCustomError(ADDED, "")
        return value

    ref = node.pop("ref", None)
    # A union, and not a wrapper: behind a function, pydantic would read the usual form by Python's rules.
    choices: list[Any] = [
        (node, ADDED),
        (core_schema.no_info_before_validator_function(decoded, node), ADDED),
    ]
    return core_schema.union_schema(choices, mode="left_to_right", ref=ref)


def _allows_extras(node: Node, config: Mapping[str, Any]) -> bool:
    return bool(node.get("extra_behavior", config.get("extra_fields_behavior")) == "allow")


def _without_computed_extras(node: Any) -> Any:
    """A computed field is written, and would come back as an extra one beside itself."""
    computed = {field.get("alias", field["property_name"]) for field in node["computed_fields"]}

    def dropped(parts: Any) -> Any:
        fields, extras, given = parts
        return fields, {key: each for key, each in extras.items() if key not in computed}, given - computed

    return core_schema.no_info_after_validator_function(dropped, node)


def _is_written_as_any(node: Node) -> bool:
    """A model under `SerializeAsAny`, which says that a subclass is written with all its fields."""
    return node["type"] in ("model", "definition-ref") and node.get("serialization") == {"type": "any"}


def _read_without_loss(data: Any, read: Callable[[Any], Any]) -> Any:
    value = read(data)
    if isinstance(data, dict) and isinstance(value, pydantic.BaseModel) and value.model_extra is None:
        kind = type(value)
        fields = kind.model_fields.values()
        known = [*kind.model_fields, *kind.model_computed_fields]
        known += [
            str(alias) for each in fields for alias in (each.validation_alias, each.serialization_alias)
        ]
        known += [str(each.alias) for each in kind.model_computed_fields.values()]
        if lost := data.keys() - known:
            raise ValueError(f'{kind.__name__} has no field "{min(lost)}". Take the subclass that has it')
    return value


class Writers(NamedTuple):
    #: For a value that is annotated as `Any`.
    untyped: Callable[[Any], Any]
    secret: Callable[[Any], Any]
    datetime: Callable[[Any], Any]
    #: For a model under `SerializeAsAny`.
    subclass: Callable[[Any], Any]


def serializer(schema: Any, write: Writers) -> pydantic_core.SchemaSerializer:
    anything = {
        "type": "any",
        "serialization": core_schema.plain_serializer_function_ser_schema(write.untyped),
    }

    def for_writing(node: Node, config: Mapping[str, Any]) -> Any:
        kind = node["type"]
        if is_secret(node):
            node["serialization"] = _serializer_for(SECRETS, write.secret)
        elif _is_written_as_any(node):
            node["serialization"] = core_schema.plain_serializer_function_ser_schema(write.subclass)
        elif "serialization" in node:
            pass
        elif kind == "any":
            node |= anything
        elif kind == "bytes" and config.get("ser_json_bytes", "utf8") == "utf8":
            node["serialization"] = _serializer_for((bytes, bytearray), encode_bytes)
        elif kind == "datetime" and config.get("ser_json_temporal", "iso8601") == "iso8601":
            node["serialization"] = _serializer_for((datetime,), write.datetime)
        if node.get("keys_schema") == anything:
            # So that a key which would turn into text counts as a change.
            del node["keys_schema"]
        if kind in ("model-fields", "typed-dict") and _allows_extras(node, config):
            node.setdefault("extras_schema", anything)
        return node

    return pydantic_core.SchemaSerializer(_copy(schema, for_writing, {}), _use_prebuilt=False)


def _serializer_for(kinds: tuple[type, ...], encode: Callable[[Any], Any]) -> Any:
    def write(value: Any) -> Any:
        if not isinstance(value, kinds):
            # A union then tries its next choice.
            raise pydantic_core.PydanticSerializationUnexpectedValue(f"expected {kinds[0].__name__}")
        return encode(value)

    return core_schema.plain_serializer_function_ser_schema(write)
