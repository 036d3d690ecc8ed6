"""What a server says of a tool, as the registry describes it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from planbus.common.redact import redact_schema
from planbus.mcp.config import ServerConfig
from planbus.plans.forms import forms_of
from planbus.plans.schemas import schema_error
from planbus.plans.values import check_json, listing, preview, printable, suggest
from planbus_schemas.codes import Effect
from planbus_schemas.errors import BadInput
from planbus_schemas.names import checked
from planbus_schemas.tools import ToolSpec

# Below the registry's own bound, which would refuse every tool that was registered along with this one.
_LARGEST = 250 << 10
_DEFINITIONS = ("$defs", "definitions")


class _Hints(msgspec.Struct, rename="camel"):
    title: str | None = None
    read_only_hint: bool | None = None
    destructive_hint: bool | None = None
    idempotent_hint: bool | None = None
    open_world_hint: bool | None = None


class _Execution(msgspec.Struct, rename="camel"):
    task_support: str | None = None


class _Entry(msgspec.Struct, rename="camel"):
    name: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None = None
    title: str | None = None
    description: str | None = None
    annotations: _Hints | None = None
    execution: _Execution | None = None


@dataclass(frozen=True, kw_only=True)
class Listed:
    #: The server's own name for it.
    name: str
    spec: ToolSpec
    #: It has an output schema.
    structured: bool
    #: Its value comes as {"result": value}.
    wrapped: bool
    atomic: bool
    text: bool
    content: bool


def _with_secrets(args: dict[str, Any], names: list[str], *, strict: bool) -> dict[str, Any]:
    """A pattern's names apply to the tools that have them. In a tool's own entry, a slip would leak."""
    declared = {name for form in forms_of(args) for name in form.fields}
    if strict and declared and (absent := [name for name in names if name not in declared]):
        hint = suggest(absent[0], declared) or f" It has {listing(sorted(declared))}."
        raise BadInput(f"`secret` names {preview(absent[0])}, which is no argument of it.{hint.rstrip('.')}")
    properties = dict(args.get("properties", {}))
    for name in (name for name in names if name in declared or not declared):
        given = properties.get(name, {})
        properties[name] = (given if isinstance(given, dict) else {"allOf": [given]}) | {"writeOnly": True}
    return args | {"properties": properties}


def listed(raw: Any, config: ServerConfig, app: str) -> Listed:
    """Raises BadInput with the reason why the tool cannot be served."""
    if why := check_json(raw, nesting=64):
        raise BadInput(f"it is not plain JSON: {why}")
    try:
        entry = msgspec.convert(raw, _Entry)
    except msgspec.ValidationError as error:
        raise BadInput(printable(str(error), 200)) from None
    if not entry.name:
        raise BadInput("it has no name")
    if entry.execution and entry.execution.task_support == "required":
        raise BadInput("it can only be called as an MCP task, which planbus does not do")
    # Servers written in Go have null for an empty `required` or `properties`.
    given = {key: value for key, value in entry.input_schema.items() if value is not None}
    secrets = config.secrets.sensitive
    args = redact_schema({"type": "object"} | given, secrets)
    output = redact_schema(entry.output_schema or {}, secrets)
    for key, schema in (("inputSchema", args), ("outputSchema", output)):
        if why := schema_error(schema):
            raise BadInput(f"its {key} is not usable: {why}")
    if args["type"] != "object":
        raise BadInput("its inputSchema is not that of an object")
    hints, override = entry.annotations or _Hints(), config.choices.override(config.name, entry.name)
    effect = override.effect or _effect(hints)
    idempotent = effect == "read" or bool(hints.idempotent_hint)
    inner = _unwrapped(output)
    spec = ToolSpec(
        name=checked("tool name", f"{config.name}.{entry.name}"),
        app=app,
        description=secrets.text(entry.description or entry.title or hints.title or "").strip(),
        args=args,
        result=output if inner is None else inner,
        effect=effect,
        idempotent=idempotent if override.idempotent is None else override.idempotent,
    )
    spec.timeout = float(override.timeout or spec.timeout)
    if override.text:
        spec.result = {"type": "string"}
    if override.content:
        spec.result = {
            "type": "object",
            "properties": {"content": {"type": "array"}, "structuredContent": {}},
        }
    if override.secret:
        entries = (config.choices.overrides.get(each) for each in (entry.name, spec.name))
        own = any(each and each.secret for each in entries)
        spec.args = _with_secrets(args, override.secret, strict=own)
    if len(msgspec.json.encode(spec)) > _LARGEST:
        raise BadInput(f"its description and schemas are over {_LARGEST >> 10} KiB")
    return Listed(
        name=entry.name,
        spec=spec,
        structured=bool(output),
        wrapped=inner is not None,
        atomic=bool(override.atomic),
        text=bool(override.text),
        content=bool(override.content),
    )


def _effect(hints: _Hints) -> Effect:
    """A hint that is left out means the worst: destructive, and seen outside."""
    if hints.read_only_hint:
        return "read"
    return "write" if hints.destructive_hint is False and hints.open_world_hint is False else "irreversible"


def _unwrapped(schema: dict[str, Any]) -> dict[str, Any] | None:
    """The schema of the value, if this one is only that of {"result": value}."""
    if list(schema.get("properties", ())) != ["result"] or schema.get("required") != ["result"]:
        return None
    inner = schema["properties"]["result"]
    # A reference to anywhere else would point at another place once the wrapper has gone.
    movable = all(ref.startswith(("#/$defs/", "#/definitions/")) for ref in _references(schema))
    if not isinstance(inner, dict) or not movable or inner.keys() & _DEFINITIONS:
        return None
    return inner | {key: schema[key] for key in ("$schema", *_DEFINITIONS) if key in schema}


def _references(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
        yield schema["$ref"]
    if isinstance(schema, dict | list):
        for part in schema.values() if isinstance(schema, dict) else schema:
            yield from _references(part)
