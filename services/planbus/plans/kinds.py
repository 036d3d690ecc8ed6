"""The fields that say what a step does: `tool` and `fill`, `app` and `goal`, `prompt`, or `wait`."""

from typing import Any, Literal

from planbus.common.jsonschema.normal_form import Forms
from planbus.common.text import listing, preview, suggest
from planbus.plans.context import ValidationContext
from planbus.plans.problems import ProblemReport
from planbus.plans.references import Reference, parts
from planbus_schemas.plans import Step

StepKind = Literal["tool", "child", "prompt", "wait"]

#: The error for a `fill` or a `prompt` with no model. Validation and the planner both give it.
NO_MODEL = (
    "there is no model to ask. Add --fill-model NAME to `planbus run`, `up` or `planner`, "
    "or give the App a fill_model, or set fill_model in the policy"
)
# A reference whose type is not known, so it fits any schema.
_PLACEHOLDER = '${item["left to fill"]}'


def kind_of(step: Step) -> StepKind:
    """The kind of a step that has passed `check_kind`. Its fallbacks and its undo always call tools."""
    if step.tool:
        return "tool"
    return "prompt" if step.prompt is not None else "wait" if step.wait else "child"


def check_kind(step: Step, report: ProblemReport) -> None:
    if step.prompt is not None or step.wait:
        _check_prompt_or_wait(step, report)
    elif step.app is None and step.goal is None:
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


def _check_prompt_or_wait(step: Step, report: ProblemReport) -> None:
    kind = "prompt" if step.prompt is not None else "wait"
    others = {"tool": step.tool, "app": step.app or step.goal, "wait": kind == "prompt" and step.wait}
    if other := next((name for name, given in others.items() if given), None):
        message = (
            f'a step has a "{kind}" or else a "{other}". Make two steps, and refer from one to the other.'
        )
        report.add("two_kinds", message, step.id)
    elif step.args or step.fill:
        where = "text" if kind == "prompt" else "fact"
        message = f'a {kind} takes no "{"args" if step.args else "fill"}". Put references in its {where}.'
        report.add("two_kinds", message, step.id)
    elif not (step.wait.fact if step.wait else (step.prompt or "").strip()):
        fix = (
            '"wait.fact" is empty. Name a key of the world.' if step.wait else '"prompt" is empty. Write one.'
        )
        report.add("missing_field", fix, step.id)
    elif step.prompt and all(
        isinstance(part, Reference) or not str(part).strip() for part in parts(step.prompt)
    ):
        message = (
            '"prompt" has only references, whose values the model is told not to obey. Say what it is to do.'
        )
        report.add("missing_field", message, step.id)


def check_app(step: Step, context: ValidationContext, report: ProblemReport) -> None:
    if context.depth >= context.limits.depth:
        message = (
            f"this child run would be {context.depth + 1} deep, and limits.depth is {context.limits.depth}. "
            "Use tools here, or raise that limit in the policy."
        )
        report.add("too_deep", message, step.id)
    elif context.apps is not None and step.app not in context.apps:
        known = f" The apps with one are {listing(context.apps)}." if context.apps else ""
        fix = suggest(step.app or "", context.apps) or f" Serve it with `planbus up --app FILE`.{known}"
        report.add("unknown_app", f"there is no app {preview(step.app)} with a planner.{fix}", step.id)


def with_fill_placeholders(
    step: Step, wanted: Forms, context: ValidationContext, report: ProblemReport
) -> dict[str, Any]:
    """The step's arguments, with a placeholder for each valid name in its `fill`."""
    if not context.can_fill:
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
            args[name] = _PLACEHOLDER
            continue
        report.add("bad_fill", message, step.id)
    return args
