"""Converts an entry of a server's tool list to a `ToolSpec`, and to the rules for reading its results."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from planbus.common.json_values import check_json, members_in
from planbus.common.jsonschema.keywords import DEFINITIONS
from planbus.common.jsonschema.marks import has_marks
from planbus.common.jsonschema.normal_form import forms_of
from planbus.common.redact import redact_schema
from planbus.common.text import listing, preview, suggest
from planbus.mcp.config import ServerConfig
from planbus.mcp.schemas import RepairedSchema, repair_schema
from planbus.mcp.tool_settings import Override
from planbus.policy.unchecked import UNCHECKED
from planbus_schemas.codes import Effect
from planbus_schemas.errors import BadInput
from planbus_schemas.names import checked
from planbus_schemas.tools import ToolSpec

# Below the registry's limit: exceeding that would fail every tool that is registered along with this one.
_MAX_SPEC_BYTES = 250 << 10
_MAX_DESCRIPTION_LENGTH = 20_000
# Every tool of the server carries the instructions, since a grant or a policy may leave out any tool.
_MAX_INSTRUCTIONS_LENGTH = 2_048
_MAX_NAME_LENGTH = 128
_SHARED = ("$schema", *DEFINITIONS)
_NO_NAME = re.compile(r"[^A-Za-z0-9_./-]+")


@dataclass(frozen=True, kw_only=True)
class McpTool:
    #: The server's own name for the tool.
    name: str
    spec: ToolSpec
    #: The tool has an output schema.
    structured: bool
    #: Its value comes as {"result": value}.
    wrapped: bool
    override: Override
    #: The paths of the keywords that were dropped from its schemas.
    dropped: list[str]


def served_names(server: str, names: Collection[str]) -> dict[str, str]:
    """Maps each of the server's tool names to a valid one, which follows `server.`. A valid name is kept."""
    capacity = _MAX_NAME_LENGTH - len(server) - 1
    letters = {
        name: "".join(c for c in unicodedata.normalize("NFKD", name[:500]) if not unicodedata.combining(c))
        for name in names
    }
    plain = {name: _NO_NAME.sub("_", text.replace("ß", "ss")) for name, text in letters.items()}
    uses = Counter(plain.values())
    for name, text in plain.items():
        is_ascii = letters[name].replace("ß", "ss").isascii()
        if len(text) > capacity or (text != name and (uses[text] > 1 or not is_ascii)):
            digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
            plain[name] = f"{text[: capacity - 9].strip('_')}_{digest}"
    return plain


def _with_secrets(args: dict[str, Any], names: list[str], *, strict: bool) -> dict[str, Any]:
    """Marks arguments as secret. With `strict`, an unknown name raises, since a typo would leak a secret."""
    declared = {name for form in forms_of(args) for name in form.fields}
    if strict and declared and (absent := [name for name in names if name not in declared]):
        hint = suggest(absent[0], declared) or f" It has {listing(sorted(declared))}."
        raise BadInput(f"`secret` names {preview(absent[0])}, which is no argument of it.{hint.rstrip('.')}")
    properties = dict(args.get("properties", {}))
    for name in (name for name in names if name in declared or not declared):
        given = properties.get(name, {})
        properties[name] = (given if isinstance(given, dict) else {"allOf": [given]}) | {"writeOnly": True}
    return args | {"properties": properties}


def parse_tool(raw: Any, config: ServerConfig, app: str, served: str = "", instructions: str = "") -> McpTool:
    """Raises BadInput with the reason why the tool cannot be served. A malformed field counts as absent."""
    if why := check_json(raw, nesting=64):
        raise BadInput(f"it is not plain JSON: {why}")
    if not isinstance(raw, dict) or not (name := _text(raw.get("name"))):
        raise BadInput("it has no name")
    if _object(raw.get("execution")).get("taskSupport") == "required":
        raise BadInput("it can only be called as an MCP task, which planbus does not do")
    served, secrets = served or name, config.secrets.sensitive
    hints, override = _object(raw.get("annotations")), config.settings.override(config.name, name, served)
    description = _text(raw.get("description")) or _text(raw.get("title")) or _text(hints.get("title"))
    description = secrets.text(description, _MAX_DESCRIPTION_LENGTH).strip()
    capacity = _MAX_SPEC_BYTES - len(description.encode()) - (24 << 10)
    raw_inputs = raw.get("inputSchema") if override.inputSchema is None else override.inputSchema
    inputs = _arguments(raw_inputs, capacity)
    capacity -= len(msgspec.json.encode(inputs.schema))
    outputs = repair_schema(_object(raw.get("outputSchema")), capacity)
    args, output = redact_schema(inputs.schema, secrets), redact_schema(outputs.schema, secrets)
    effect = override.effect or _effect(hints)
    idempotent = effect == "read" or hints.get("idempotentHint") is True
    inner = _unwrapped(output)
    spec = ToolSpec(
        name=checked("tool name", f"{config.name}.{served}"),
        app=app,
        description=description,
        args=args,
        result=output if inner is None else inner,
        effect=effect,
        idempotent=idempotent if override.idempotent is None else override.idempotent,
        instructions=instructions,
    )
    spec.timeout = float(override.timeout or spec.timeout)
    spec.result = _overridden(spec.result, output, override)
    if override.secret:
        entries = (config.settings.overrides.get(each) for each in (name, served, spec.name))
        own = any(each and each.secret for each in entries)
        spec.args = _with_secrets(args, override.secret, strict=own)
    if len(msgspec.json.encode(spec)) > _MAX_SPEC_BYTES:
        raise BadInput(f"its description and schemas are over {_MAX_SPEC_BYTES >> 10} KiB")
    return McpTool(
        name=name,
        spec=spec,
        structured=bool(output),
        wrapped=inner is not None,
        override=override,
        dropped=[
            f"{key}: {secrets.text(place)}"
            for key, schema in (("inputSchema", inputs), ("outputSchema", outputs))
            for place in schema.dropped[:5]
        ],
    )


def _overridden(result: dict[str, Any], output: dict[str, Any], override: Override) -> dict[str, Any]:
    """The result schema after an override changes the result's form. Secret parts stay secret."""
    secret = {"writeOnly": True} if has_marks(output) else {}
    if override.content:
        inner, shared = _nested(output) if secret else ({}, {})
        fields = {"content": {"type": "array"}, "structuredContent": inner}
        return {"type": "object", "properties": fields} | shared
    if override.text:
        text = {"type": "string"} | secret
        return {"type": "array", "items": text} if override.as_list else text
    if not override.as_list or result.get("type") == "array":
        return result
    return {"type": "array", "items": secret}


def _nested(schema: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Prepares a schema with secrets for nesting: the inner schema, and the keywords to put at the root."""
    if not _is_movable(schema):
        return {"writeOnly": True}, {}
    shared = {key: schema[key] for key in _SHARED if key in schema}
    return {key: each for key, each in schema.items() if key not in (*_SHARED, "$id", "id")}, shared


def server_instructions(text: str, config: ServerConfig) -> str:
    encoded = config.secrets.sensitive.text(text, _MAX_DESCRIPTION_LENGTH).strip().encode(errors="replace")
    kept = encoded[:_MAX_INSTRUCTIONS_LENGTH].decode(errors="ignore")
    return kept + "…" if len(encoded) > _MAX_INSTRUCTIONS_LENGTH else kept


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _arguments(raw_schema: Any, capacity: int) -> RepairedSchema:
    found = repair_schema(_object(raw_schema), capacity)
    types = found.schema.get("type", "object")
    if "object" not in ([types] if isinstance(types, str) else types):
        raise BadInput("its inputSchema is not that of an object")
    found.schema = {"type": "object"} | found.schema | {"type": "object"}
    if found.unchecked:
        found.schema[UNCHECKED] = found.unchecked
    return found


def _effect(hints: dict[str, Any]) -> Effect:
    """A missing hint counts as the worst case: destructive, and visible to the outside world."""
    if hints.get("readOnlyHint") is True:
        return "read"
    contained = hints.get("destructiveHint") is False and hints.get("openWorldHint") is False
    return "write" if contained else "irreversible"


def _unwrapped(schema: dict[str, Any]) -> dict[str, Any] | None:
    """The schema of the value, if this schema describes just {"result": value}."""
    if list(schema.get("properties", ())) != ["result"] or schema.get("required") != ["result"]:
        return None
    inner = schema["properties"]["result"]
    if not isinstance(inner, dict) or not _is_movable(schema) or inner.keys() & DEFINITIONS:
        return None
    return inner | {key: schema[key] for key in _SHARED if key in schema}


def _is_movable(schema: dict[str, Any]) -> bool:
    """Whether the schema can be wrapped or unwrapped. That breaks any reference but one to a definition."""
    return all(ref.startswith(("#/$defs/", "#/definitions/")) for ref in _references(schema))


def _references(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
        yield schema["$ref"]
    for _, part in members_in(schema):
        yield from _references(part)
