"""An app's tools and a run's outcome, as MCP has them."""

from contextlib import suppress
from typing import Any

import mcp_types as types
from pydantic import TypeAdapter, ValidationError

from planbus.common.json_values import as_text, compact
from planbus.common.jsonschema.keywords import as_field
from planbus.gateways.common import WITHHELD, AppView, failure_of, is_withheld
from planbus.models.functions import unique_name
from planbus.plans.secrets import Mask
from planbus.runs.state import Run
from planbus.runs.views import reply_of
from planbus_schemas.codes import Code
from planbus_schemas.outcomes import RunError
from planbus_schemas.tools import ToolSpec

RUN_ID = "planbus/run_id"
_BLOCKS = TypeAdapter(list[types.ContentBlock])
_TEXT = {"type": "string"}
_REFUSALS = (Code.DENIED, Code.APPROVAL_EXPIRED)
_RUN_SCHEMA = {
    "type": "object",
    "properties": {"run_id": _TEXT, "status": _TEXT, "answer": {"description": "Once it has succeeded."}},
    "required": ["run_id", "status"],
}


def tools_by_name(app: str, view: AppView) -> dict[str, ToolSpec]:
    """Under names that every model's provider takes. The app's own name is that of its goal tool."""
    taken = {app}
    plain_first = sorted(view.tools, key=lambda spec: not spec.name.replace("-", "_").isidentifier())
    return {unique_name(spec.name, taken): spec for spec in plain_first}


def goal_tool(app: str, view: AppView) -> types.Tool:
    fields: dict[str, Any] = {
        "run_id": _TEXT | {"description": "Picks up a run that was waiting. It starts nothing."},
        "answer": _TEXT | {"description": "With run_id: the answer to that run's question."},
    }
    schema, about = {"type": "object", "additionalProperties": False}, "Picks up a call that was waiting."
    if view.planner:
        about = f"{view.planner.description or f'Gives a goal to the agent {app}.'}\n{about}"
        fields = {"goal": _TEXT | {"description": "What is to be done, in words."}} | fields
        if view.planner.args:
            schema |= as_field("input", view.planner.args) | {"required": []}
    schema["properties"] = fields | schema.get("properties", {})  # type: ignore[operator]
    hints = types.ToolAnnotations(read_only_hint=False, destructive_hint=True, idempotent_hint=False)
    return types.Tool(
        name=app, description=about, input_schema=schema, output_schema=_RUN_SCHEMA, annotations=hints
    )


def listed_tool(name: str, spec: ToolSpec) -> types.Tool:
    hints = types.ToolAnnotations(
        read_only_hint=spec.effect == "read",
        destructive_hint=spec.effect == "irreversible",
        # Each call is a run with a key of its own, so a write that planbus may retry is still made twice.
        idempotent_hint=spec.effect == "read",
    )
    output = spec.result if _is_object(spec) else as_field("result", spec.result)
    return types.Tool(
        name=name,
        description=spec.description or spec.name,
        input_schema=spec.args | {"type": "object"},
        output_schema=output if spec.result else None,
        annotations=hints,
    )


def _is_object(spec: ToolSpec) -> bool:
    return spec.result.get("type") == "object"


def message(
    text: str, *, is_error: bool = True, run: Run | None = None, status: str = ""
) -> types.CallToolResult:
    result = types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)
    if run:
        result.structured_content = {"run_id": run.id, "status": status or str(run.status)}
        result.meta = {RUN_ID: run.id}
    return result


def ended(run: Run, mask: Mask, tool: ToolSpec | None) -> types.CallToolResult:
    """`tool` is the one that was called. With none, it is the goal tool."""
    assert run.end
    if error := run.end.error:
        text = failure_of(run, error) if run.submission.goal else _call_failure(run, error)
        return message(mask.text(text), run=run)
    if run.submission.goal and is_withheld(run):
        return message(WITHHELD, is_error=False, run=run)
    value = mask.value(run.end.answer)
    result = message(mask.text(reply_of(run) or "") if run.submission.goal else "", is_error=False, run=run)
    if not result.content[0].text:  # type: ignore[union-attr]
        result.content = _blocks(value)
    if tool is None:
        result.structured_content["answer"] = value
    else:
        is_whole = _is_object(tool) or (not tool.result and isinstance(value, dict))
        result.structured_content = value if is_whole else {"result": value}
    return result


def _call_failure(run: Run, error: RunError) -> str:
    """A single call's error is its caller's to read, unless it holds an operator's name and note."""
    if error.code is Code.CANCELLED:
        is_made = any(task.last_call for task in run.tasks.values())
        return failure_of(run, error) + " The call had been made, and may have taken effect." * is_made
    return "The call was not allowed." if error.code in _REFUSALS else error.message


def _blocks(value: Any) -> list[types.ContentBlock]:
    """Images, audio and resources go as such, if they have the form in which MCP servers' tools give them."""
    items = value if isinstance(value, list) else [value]
    kinds = [each.get("type") if isinstance(each, dict) else None for each in items]
    if any(kind in ("image", "audio", "resource", "resource_link") for kind in kinds):
        with suppress(ValidationError):
            return _BLOCKS.validate_json(compact(list(map(_block, items, kinds))))
    return [types.TextContent(text=as_text(value))]


def _block(item: Any, kind: object) -> Any:
    if kind == "resource":
        return {"type": kind, "resource": {key: each for key, each in item.items() if key != "type"}}
    return item if kind in ("image", "audio", "resource_link") else {"type": "text", "text": as_text(item)}
