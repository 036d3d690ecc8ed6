"""`schema`: JSON Schemas, generated from the types that read each document."""

import inspect
import json
from pathlib import Path
from typing import Any

import msgspec
import pydantic

from planbus.cli import output
from planbus.common.text import suggest
from planbus.hosting.triggers import TriggerFile
from planbus.insight import display
from planbus.policy import grant
from planbus.policy.policy import Policy
from planbus_bus.encoding.codec import InParts
from planbus_schemas.errors import BadInput
from planbus_schemas.events import Record
from planbus_schemas.messages import Envelope
from planbus_schemas.plans import Plan
from planbus_schemas.stored import Claim, Registration, SetAside
from planbus_schemas.tools import Presence

KINDS: dict[str, tuple[type, str]] = {
    "plan": (Plan, "A plan file, or the plan in a submission or an intent."),
    "policy": (Policy, "A router's policy file."),
    "grant": (grant.GrantFile, "An executor's grant file."),
    "triggers": (TriggerFile, "A file of run triggers."),
    "envelope": (Envelope, "All that agents say to each other."),
    "record": (Record, "The events of one turn of a run."),
    "spilled": (InParts, "An envelope or a record whose large parts are in blobs."),
    "registration": (Registration, "An entry of the registry."),
    "heartbeat": (Presence, "What a live process serves."),
    "claim": (Claim, "Who may start a call."),
    "aside": (SetAside, "A message that was set aside."),
}


def schema_of(name: str) -> dict[str, Any]:
    if name not in KINDS:
        raise BadInput(
            f"There is no schema {name!r:.100}.{suggest(name, KINDS) or ' `planbus schema` lists them.'}"
        )
    kind, description = KINDS[name]
    body: dict[str, Any]
    if issubclass(kind, pydantic.BaseModel):
        body = _no_nulls(kind.model_json_schema())
    else:
        body = msgspec.json.schema(kind)
    for part in body.get("$defs", {}).values():
        # Python 3.13 takes the indentation out of docstrings, and earlier ones do not.
        if isinstance(part.get("description"), str):
            part["description"] = inspect.cleandoc(part["description"])
    if name == "grant":
        entry = body["properties"]["tools"]
        entry["additionalProperties"] = {"anyOf": [entry["additionalProperties"], {"type": "null"}]}
    head = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"planbus {name}",
        "description": description,
    }
    return head | body | head


def _no_nulls(schema: Any) -> Any:
    """In an operator's file, a key may be omitted but may not be null."""
    if isinstance(schema, list):
        return [_no_nulls(part) for part in schema if part != {"type": "null"}]
    if not isinstance(schema, dict):
        return schema
    cleaned = {key: _no_nulls(part) for key, part in schema.items() if (key, part) != ("default", None)}
    return cleaned.pop("anyOf")[0] | cleaned if len(cleaned.get("anyOf", ())) == 1 else cleaned


def schema_text(name: str) -> str:
    return json.dumps(schema_of(name), indent=2) + "\n"


def show(name: str | None, folder: str | None) -> None:
    if folder is not None:
        texts = {each: schema_text(each) for each in ([name] if name is not None else KINDS)}
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            for each, text in texts.items():
                Path(folder, f"{each}.json").write_text(text)
        except OSError as error:
            raise BadInput(f"Cannot write to {folder}: {error.strerror}. Name another folder.") from None
        output.note(f"Wrote {display.counted(len(texts), 'schema')} to {folder}.")
    elif name is None:
        output.emit("\n".join(f"{each:14}{about}" for each, (_, about) in KINDS.items()))
    else:
        output.emit(schema_text(name))
