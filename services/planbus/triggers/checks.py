"""What makes a trigger unusable. Each message names the trigger, the cause and the fix."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from planbus.common.text import preview, suggest
from planbus.plans.context import ValidationContext
from planbus.plans.parse import parse_plan
from planbus.plans.references import INPUT, Reference, no_field_text, references_in
from planbus.plans.validate import validate
from planbus.triggers.firings import CAUSE, CAUSE_FIELDS
from planbus.triggers.schedule import schedule_of
from planbus.world.keys import checked_key
from planbus_bus.subjects import checked_subject
from planbus_schemas.errors import BadInput
from planbus_schemas.plans import ANY_SIZE, Plan
from planbus_schemas.tools import ToolSpec, pool_of
from planbus_schemas.triggers import RunTrigger, Source


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Begin each line of a BadInput with `where`."""
    try:
        yield
    except BadInput as error:
        raise BadInput("\n".join(f"{where}: {line}" for line in str(error).splitlines())) from None


def label(name: str) -> str:
    return f"Trigger {preview(name)}"


def key_named(name: str, keys: Collection[str]) -> str:
    """The `APP:NAME` that a user means, who may have left out the app."""
    found = [key for key in keys if name in (key, key.partition(":")[2])]
    if len(found) > 1:
        raise BadInput(f"Several apps have a trigger {preview(name)}. Name one of {', '.join(found)}.")
    if not found:
        near = suggest(name, [*keys, *(key.partition(":")[2] for key in keys)])
        raise BadInput(f"There is no trigger {preview(name)}.{near or ' `planbus triggers` lists them.'}")
    return found[0]


def check_source(source: Source) -> None:
    """Routers check it too, since any program may have written the registry's entry."""
    if sum(each is not None for each in (source.cron, source.fact, source.subject)) != 1:
        raise BadInput("it needs exactly one of `cron`, `fact` and `subject`. For two, declare two triggers.")
    if source.cron is not None:
        schedule_of(source)
    elif source.fact is not None:
        checked_key(source.fact)
    else:
        checked_subject(source.subject or "")


def check_plan(
    trigger: RunTrigger, tools: Mapping[str, ToolSpec] | None = None, servers: Collection[str] = ()
) -> None:
    """`tools` are by pool, or None if the app's are not known yet. `servers` are the MCP servers among them.

    A tool that is named with an app or another server, as in "billing:refund", may be registered later.
    """
    if trigger.plan is None:
        return
    plan, problems = parse_plan(trigger.plan, ANY_SIZE)
    references = [each for each in references_in(trigger.plan) if each.root == INPUT]
    if plan is not None:
        known = dict(tools or {})
        for name in _tools_named(plan):
            if tools is None or ":" in name or ("." in name and name.partition(".")[0] not in servers):
                app, _, own = pool_of(trigger.app, name).partition(":")
                known.setdefault(f"{app}:{own}", ToolSpec(app=app, name=own))
        # The validator takes the input for final, and what fires is not known yet.
        is_fixed = all(each.path[:1] not in ((), (CAUSE,)) for each in references)
        context = ValidationContext(trigger.app, known, trigger.input if is_fixed else None, ANY_SIZE)
        problems += validate(plan, context)
    if faults := [*map(str, problems)] or [*_missing_inputs(trigger, references)]:
        raise BadInput("\n".join(f"its plan cannot run: {fault}" for fault in faults))


def _tools_named(plan: Plan) -> set[str]:
    calls = [call for step in plan.steps for call in (step, *step.fallbacks, step.undo)]
    return {call.tool for call in calls if call is not None and call.tool}


def _missing_inputs(trigger: RunTrigger, references: list[Reference]) -> Iterator[str]:
    for reference in dict.fromkeys(references):
        path, fields = reference.path, CAUSE_FIELDS[trigger.source.kind]
        if path and path[0] not in (keys := [*trigger.input, CAUSE]):
            yield f"{reference}: the input {no_field_text(keys, path[0])}"
        elif path[:1] == (CAUSE,) and path[1:] and path[1] not in fields:
            yield f"{reference}: what fires a {trigger.source.kind} trigger {no_field_text(fields, path[1])}"
