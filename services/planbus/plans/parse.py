"""From plain data to a `Plan`, and from what a user writes in Python to plain data."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any, get_args, get_origin

import msgspec
from msgspec.structs import FieldInfo

from planbus.common.json_values import check_json, find_flaw
from planbus.common.text import is_name, listing, preview, suggest
from planbus.plans.fields import STEP_FIELDS, InvalidStep
from planbus.plans.kinds import check_kind
from planbus.plans.problems import ProblemReport, TooManyProblems
from planbus.plans.references import INPUT, ITEM, whole_reference
from planbus_schemas.errors import BadInput
from planbus_schemas.plans import Action, Estimate, Limits, Plan, Problem, Schema, Step, Wait

_MAX_ID_LENGTH = 128
_MAX_DELAY = 10 * 365.25 * 86_400
_MAX_COUNT = 2**63 - 1
# The policy's own limit is applied by parse_plan. This one keeps a plan within what can be sent.
_SENDABLE_NESTING = 250
_PLAIN = frozenset({str, int, float, bool, type(None)})
_FIELDS = {
    struct: {field.name: field for field in msgspec.structs.fields(struct)}
    for struct in (Plan, Step, Action, Estimate, Wait)
}
_DEFAULTS = {
    struct: {
        name: field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        for name, field in fields.items()
    }
    for struct, fields in _FIELDS.items()
}
_EXPECTED_BY_TYPE: dict[Any, str] = {
    **dict.fromkeys((str, str | None), "text"),
    **dict.fromkeys((int, int | None), "a whole number"),
    bool: "true or false",
    float: "a number",
    float | None: "a number of seconds",
    Schema | None: 'a JSON Schema such as {"const": "closed"}',
    list[Step]: "a list of steps",
}
# The fields that take the place of `tool`.
_KINDS = {"app", "goal", "prompt", "wait"}
_SYNONYMS = {
    **dict.fromkeys(("depends_on", "dependsOn", "depends", "dependencies", "needs", "requires"), "after"),
    **dict.fromkeys(("arguments", "params", "parameters", "input", "inputs", "with"), "args"),
    **dict.fromkeys(("name", "label"), "id"),
    **dict.fromkeys(("action", "function"), "tool"),
    **dict.fromkeys(("reason", "description"), "why"),
    **dict.fromkeys(("output", "result"), "answer"),
    **dict.fromkeys(("if", "condition"), "when"),
    "key": "fact",
    "tasks": "steps",
}


def parse_plan(data: Any, limits: Limits) -> tuple[Plan | None, list[Problem]]:
    """The plan, as far as it can be read, and its problems. With any, it may be validated but not run."""
    if problem := _fatal_problem(data, limits):
        return None, [problem]
    report = ProblemReport()
    plan = None
    with suppress(TooManyProblems):
        try:
            plan = msgspec.convert(data, Plan)
        except msgspec.ValidationError:
            plan = _salvage(data, report)
        for step in plan.steps if plan else ():
            _check_id(step.id, report)
            _check_ranges(step, report)
            if type(step) is Step:
                check_kind(step, report)
    return plan, report.problems()


def _fatal_problem(data: Any, limits: Limits) -> Problem | None:
    if not isinstance(data, dict):
        fix = ' Put the list under "steps".' if isinstance(data, list) else ""
        return Problem("wrong_type", f'a plan is an object with "steps", not {preview(data, 60)}.{fix}')
    steps = data.get("steps")
    if isinstance(steps, list) and len(steps) > limits.plan_steps:
        return Problem(
            "limit",
            f"the plan has {len(steps):,} steps, and the limit is {limits.plan_steps:,}. "
            "Use for_each, or raise limits.plan_steps in the policy.",
        )
    if flaw := find_flaw(data, nesting=limits.nesting):
        return Problem("limit" if flaw.too_deep else "not_json", f"{flaw.message}.")
    size = len(msgspec.json.encode(data))
    if size > limits.plan_bytes:
        return Problem(
            "limit",
            f"the plan takes {size:,} bytes, and the limit is {limits.plan_bytes:,}. "
            "Pass large values as input, or raise limits.plan_bytes in the policy.",
        )
    return None


def _salvage(data: dict[str, Any], report: ProblemReport) -> Plan | None:
    """The slow path: reports each field that has the wrong shape, and keeps the rest for validation."""
    fields = _valid_fields(Plan, data, "", None, report)
    if "steps" not in fields:
        return None
    steps = (_salvage_step(index, raw, report) for index, raw in enumerate(fields.pop("steps")))
    return Plan([step for step in steps if step is not None], **fields)


def _salvage_step(index: int, raw: Any, report: ProblemReport) -> Step | None:
    try:
        return msgspec.convert(raw, Step)
    except msgspec.ValidationError:
        pass
    if not isinstance(raw, dict):
        message = f"steps[{index}] must be an object with id and tool, not {preview(raw, 60)}."
        report.add("wrong_type", message)
        return None
    # Other steps may refer to this one by the id that its author meant.
    meant = next((raw[key] for key in ("id", "name", "label") if key in raw), None)
    name = str(meant) if isinstance(meant, str | int) else ""
    fields = _valid_fields(Step, raw, "" if name else f"steps[{index}].", name or None, report)
    return InvalidStep(**{"tool": "", **fields, "id": name}) if name else None


def _valid_fields(
    struct: Any, raw: dict[str, Any], prefix: str, step: str | None, report: ProblemReport
) -> dict[str, Any]:
    known = _FIELDS[struct]
    valid: dict[str, Any] = {}
    suggested: set[str] = set()
    for name, value in raw.items():
        if name in known:
            try:
                valid[name] = msgspec.convert(value, list if name == "steps" else known[name].type)
            except msgspec.ValidationError:
                _report_wrong_type(known[name], value, prefix, step, report)
        else:
            meant = _SYNONYMS.get(name)
            near = f' Did you mean "{meant}"?' if meant in known else suggest(name, known)
            suggested.update(field for field in known if f'"{field}"' in near)
            fix = near or f" The fields are {listing(known, len(known))}."
            report.add("unknown_field", f"there is no field {preview(prefix + name)}.{fix}", step)
    for name, field in known.items():
        required = field.required or (name == "tool" and _KINDS.isdisjoint({*raw, *suggested}))
        if required and name not in raw and name not in suggested:
            report.add("missing_field", f'"{prefix}{name}" is missing. Give {_expected(field)}.', step)
    return valid


def _expected(field: FieldInfo) -> str:
    """The fields of a plan, a fallback and an undo mean what a step's of the same name do."""
    row = STEP_FIELDS.get(field.name)
    return (row and row.expected) or _EXPECTED_BY_TYPE[field.type]


def _report_wrong_type(
    field: FieldInfo, value: Any, prefix: str, step: str | None, report: ProblemReport
) -> None:
    where, in_list = prefix + field.name, get_origin(field.type) is list and field.name != "steps"
    # What the field holds, if it is `list[inner]` or `inner | None`.
    inner = next(iter(get_args(field.type)), None)
    if inner in (Action, Estimate, Wait) and not in_list and isinstance(value, dict):
        _valid_fields(inner, value, f"{where}.", step, report)
    elif inner is Action and in_list and type(value) is list and all(type(one) is dict for one in value):
        for index, member in enumerate(value):
            _valid_fields(inner, member, f"{where}[{index}].", step, report)
    else:
        fix = ""
        if field.type in (str, str | None) and isinstance(value, int | float):
            fix = " Put it in quotes."
        elif in_list and type(value) is (dict if inner in _FIELDS else inner):
            fix = f" Write {preview([value], 80)}."
        elif value is None and not (field.required or field.name == "tool"):
            fix = " Give it a value, or leave it out."
        message = f'"{where}" must be {_expected(field)}, not {preview(value, 60)}.{fix}'
        report.add("wrong_type", message, step)


def _check_id(name: str, report: ProblemReport) -> None:
    if name in (INPUT, ITEM):
        report.add("bad_id", f"this id is taken by the reference ${{{name}}}. Choose another.", name)
    elif len(name) > _MAX_ID_LENGTH:
        report.add("bad_id", f"an id has at most {_MAX_ID_LENGTH} characters, not {len(name):,}.", name)
    elif not is_name(name):
        report.add("bad_id", f'{preview(name)} is not an id. Use letters, digits, "_" and "-".', name or None)


def _check_ranges(step: Step, report: ProblemReport) -> None:
    if isinstance(step.for_each, str) and whole_reference(step.for_each) is None:
        report.add(
            "bad_for_each",
            f"for_each must be a list or one whole reference such as ${{step.items}}, "
            f"not {preview(step.for_each, 60)}.",
            step.id,
        )
    if step.concurrency is not None:
        if not 1 <= step.concurrency <= _MAX_COUNT:
            wanted = "at least 1" if step.concurrency < 1 else "smaller"
            report.add("range", f"concurrency must be {wanted}: it is {preview(step.concurrency)}.", step.id)
        elif step.for_each is None and type(step) is Step:
            report.add("range", "concurrency bounds the items of a for_each. Add one, or remove it.", step.id)
    if not 0 <= step.delay <= _MAX_DELAY:
        report.add("range", f"delay must be between 0 seconds and 10 years: it is {step.delay:g}.", step.id)
    if step.wait and (timeout := step.wait.timeout) is not None and not 0 <= timeout <= _MAX_DELAY:
        report.add(
            "range", f"wait.timeout must be between 0 seconds and 10 years: it is {timeout:g}.", step.id
        )
    for key in step.when:
        if whole_reference(key) is None:
            message = (
                f"each key of when must be one whole reference such as ${{step.ok}}, not {preview(key, 60)}."
            )
            report.add("bad_when", message, step.id)
    if step.estimate is not None:
        for name, amount in msgspec.structs.asdict(step.estimate).items():
            if not 0 <= amount <= _MAX_COUNT:
                wanted = "0 or more" if amount < 0 else "smaller"
                report.add("range", f"estimate.{name} must be {wanted}: it is {preview(amount)}.", step.id)


def _dumped(value: Any) -> Any:
    is_struct = isinstance(value, msgspec.Struct)
    return msgspec.to_builtins(value) if is_struct else value.model_dump(mode="json", by_alias=True)


def plan_data(plan: Plan | Mapping[str, Any], to_json: Callable[[Any], Any] = _dumped) -> Any:
    """A plan as plain JSON data that shares nothing with it. `parse_plan` checks its shape.

    `to_json` converts the models and structs among its arguments.
    """
    try:
        data = _plain(plan, to_json)
    except RecursionError:
        raise BadInput("The plan is not JSON: it contains itself, or is nested too deeply.") from None
    if reason := check_json(data, nesting=_SENDABLE_NESTING):
        raise BadInput(f"The plan is not JSON: {reason}.")
    return data


def _plain(value: Any, to_json: Callable[[Any], Any]) -> Any:
    """What has no JSON form is left as it is, for `check_json` to name."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if defaults := _DEFAULTS.get(kind):
        given = zip(defaults.items(), msgspec.structs.astuple(value), strict=True)
        return {
            name: _plain(member, to_json)
            for (name, default), member in given
            if type(member) is not type(default) or member != default
        }
    if kind is dict or isinstance(value, Mapping):
        data = {}
        for key, member in value.items():
            name = _plain(key, to_json) if type(key) is not str and isinstance(key, str) else key
            data[name] = member if type(member) in _PLAIN else _plain(member, to_json)
        return data
    if isinstance(value, list | tuple | range):
        return [_plain(member, to_json) for member in value]
    if isinstance(value, Enum):
        return _plain(value.value, to_json)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, type):
        return value
    if dataclasses.is_dataclass(value):
        return {
            field.name: _plain(getattr(value, field.name), to_json) for field in dataclasses.fields(value)
        }
    try:
        if isinstance(value, msgspec.Struct) or hasattr(value, "model_dump"):
            return _plain(to_json(value), to_json)
    except (TypeError, ValueError) as error:
        raise BadInput(f"The plan is not JSON: its {kind.__name__} cannot be written: {error}") from error
    return value
