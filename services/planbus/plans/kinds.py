"""The fields that say what kind of call a step makes: `tool`, `fill`, or `app` and `goal`."""

from typing import Any, Literal

from planbus.common.json_values import listing, preview, suggest
from planbus.common.jsonschema.normal_form import Forms
from planbus.plans.context import ValidationContext
from planbus.plans.problems import Report
from planbus_schemas.plans import Step

#: What a step does: it calls a tool, or it starts a child run.
StepKind = Literal["tool", "child"]

#: What to do about a `fill` with no model, wherever that is found out.
NO_MODEL = (
    "there is no model to fill arguments with. Add --model NAME to `planbus run` or `planbus planner`, "
    "or set fill_model in the policy, or give the arguments in `args`"
)
# A reference that no step's shape is known for, so it fits any schema.
_BLANK = '${item["left to fill"]}'


def kind_of(step: Step) -> StepKind:
    """The kind of a step that has passed `check_kind`. Its fallbacks and its undo always call tools."""
    return "tool" if step.app is None else "child"


def check_kind(step: Step, report: Report) -> None:
    if step.app is None and step.goal is None:
        if not step.tool:
            report.add("missing_field", '"tool" is missing. Give the name of a tool.', step.id)
    elif step.tool:
        message = 'a step has a "tool", or else an "app" and a "goal". To give a reason, use "why".'
        report.add("tool_and_app", message, step.id)
    elif step.app is None:
        report.add("missing_field", '"app" is missing. Name the app that is to take the goal.', step.id)
    elif not (step.goal and step.goal.strip()):
        report.add("missing_field", '"goal" is missing. Say what the app is to do.', step.id)
    elif step.fill:
        report.add("bad_fill", '"fill" is for the arguments of a tool. Say it in the goal instead.', step.id)


def check_app(step: Step, setting: ValidationContext, report: Report) -> None:
    if setting.depth >= setting.limits.depth:
        message = (
            f"this child run would be {setting.depth + 1} deep, and limits.depth is {setting.limits.depth}. "
            "Use tools here, or raise that limit in the policy."
        )
        report.add("too_deep", message, step.id)
    elif setting.apps is not None and step.app not in setting.apps:
        known = f" The apps with one are {listing(setting.apps)}." if setting.apps else ""
        fix = suggest(step.app or "", setting.apps) or f" Serve it with `planbus up --app FILE`.{known}"
        report.add("unknown_app", f"there is no app {preview(step.app)} with a planner.{fix}", step.id)


def with_blanks(step: Step, wanted: Forms, setting: ValidationContext, report: Report) -> dict[str, Any]:
    """The step's arguments, with a stand-in for each sound name in its `fill`."""
    if not setting.can_fill:
        report.add("no_model", f"fill: {NO_MODEL}.", step.id)
    args = dict(step.args)
    for name in step.fill:
        if name in step.args:
            message = f"{preview(name)} is in both fill and args. Take it out of one."
        elif name in args:
            message = f"fill names {preview(name)} twice."
        elif not any(form.field(name) for form in wanted):
            fields = [field for form in wanted for field in form.fields]
            fix = suggest(name, fields) or f" It takes {listing(fields, 30) or 'none'}."
            message = f"fill: {preview(name)} is not an argument of this tool.{fix}"
        else:
            args[name] = _BLANK
            continue
        report.add("bad_fill", message, step.id)
    return args
