"""The slow path of parsing: naming every field of a plan that has the wrong shape."""

from typing import Any

import msgspec

from planbus.common.json_values import listing, preview, suggest
from planbus.plans.problems import Report
from planbus_schemas.plans import Action, Estimate, Plan, Step


class InvalidStep(Step):
    """What could be read of a faulty step. Its problem is reported, and the step never runs."""


_FIELDS = {
    struct: {field.name: field for field in msgspec.structs.fields(struct)}
    for struct in (Plan, Step, Action, Estimate)
}
_EXPECTED = {
    "id": "text that names the step",
    "tool": "the name of a tool",
    "args": "an object of arguments by name",
    "why": "text",
    "goal": "text",
    "steps": "a list of steps",
    "after": "a list of step ids",
    "for_each": "a list or one whole reference",
    "concurrency": "a whole number",
    "expect": 'a JSON Schema such as {"minItems": 1}',
    "assumes": 'an object of world keys and JSON Schemas, such as {"seats": {"minimum": 1}}',
    "observe": "true or false",
    "optional": "true or false",
    "again": "true or false",
    "fallbacks": "a list of {tool, args}",
    "undo": "an object with tool and args",
    "delay": "a number of seconds",
    "estimate": "an object with usd, tokens or seconds",
    "fill": "a list of the names of arguments",
    "app": "the name of an app",
    "usd": "a number",
    "tokens": "a whole number",
    "seconds": "a number",
}
_SYNONYMS = {
    **dict.fromkeys(("depends_on", "dependsOn", "depends", "dependencies", "needs", "requires"), "after"),
    **dict.fromkeys(("arguments", "params", "parameters", "input", "inputs", "with"), "args"),
    **dict.fromkeys(("name", "label"), "id"),
    **dict.fromkeys(("action", "function"), "tool"),
    **dict.fromkeys(("reason", "description"), "why"),
    **dict.fromkeys(("output", "result"), "answer"),
    "tasks": "steps",
}


def salvage(data: dict[str, Any], report: Report) -> Plan | None:
    """Report what is misshapen, and keep the rest for validation."""
    fields = _sound_fields(Plan, data, "", None, report)
    if "steps" not in fields:
        return None
    steps = (_step(index, raw, report) for index, raw in enumerate(fields.pop("steps")))
    return Plan([step for step in steps if step is not None], **fields)


def _step(index: int, raw: Any, report: Report) -> Step | None:
    try:
        return msgspec.convert(raw, Step)
    except msgspec.ValidationError:
        pass
    if not isinstance(raw, dict):
        report.add(
            "wrong_type", f"steps[{index}] must be an object with id and tool, not {preview(raw, 60)}."
        )
        return None
    # Others may refer to the step by the id that its author meant.
    meant = next((raw[key] for key in ("id", "name", "label") if key in raw), None)
    name = str(meant) if isinstance(meant, str | int) else ""
    fields = _sound_fields(Step, raw, "" if name else f"steps[{index}].", name or None, report)
    return InvalidStep(**{"tool": "", **fields, "id": name}) if name else None


def _sound_fields(
    struct: Any, raw: dict[str, Any], prefix: str, step: str | None, report: Report
) -> dict[str, Any]:
    known = _FIELDS[struct]
    sound: dict[str, Any] = {}
    excused: set[str] = set()
    for name, value in raw.items():
        if name in known:
            try:
                sound[name] = msgspec.convert(value, list if name == "steps" else known[name].type)
            except msgspec.ValidationError:
                _wrong_type(name, value, prefix, step, report)
        else:
            meant = _SYNONYMS.get(name)
            near = f' Did you mean "{meant}"?' if meant in known else suggest(name, known)
            excused.update(field for field in known if f'"{field}"' in near)
            fix = near or f" The fields are {listing(known, len(known))}."
            report.add("unknown_field", f"there is no field {preview(prefix + name)}.{fix}", step)
    for name, field in known.items():
        required = field.required or (name == "tool" and not {"app", "goal"} & {*raw, *excused})
        if required and name not in raw and name not in excused:
            report.add("missing_field", f'"{prefix}{name}" is missing. Give {_EXPECTED[name]}.', step)
    return sound


def _wrong_type(name: str, value: Any, prefix: str, step: str | None, report: Report) -> None:
    if name in ("undo", "estimate") and isinstance(value, dict):
        _sound_fields(Action if name == "undo" else Estimate, value, f"{prefix}{name}.", step, report)
    elif name == "fallbacks" and isinstance(value, list) and all(isinstance(one, dict) for one in value):
        for index, fallback in enumerate(value):
            _sound_fields(Action, fallback, f"{prefix}{name}[{index}].", step, report)
    else:
        fix = ""
        if name in ("id", "tool", "why", "goal", "app") and isinstance(value, int | float):
            fix = " Put it in quotes."
        elif (name, type(value)) in (("after", str), ("fill", str), ("fallbacks", dict)):
            fix = f" Write {preview([value], 80)}."
        elif value is None and name not in ("id", "tool", "steps"):
            fix = " Give it a value, or leave it out."
        message = f'"{prefix}{name}" must be {_EXPECTED[name]}, not {preview(value, 60)}.{fix}'
        report.add("wrong_type", message, step)
