"""Builds run triggers from what a user wrote, in Python or in a file."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

import pydantic
from msgspec.structs import replace

from planbus.app.definition import AppDefinition
from planbus.app.registration import file_digest
from planbus.client.submission import json_value, make_submission
from planbus.common.config import ArgsSchema, StrictModel, parse_strict
from planbus.common.documents import read_document
from planbus.plans.references import INPUT, roots
from planbus.policy.settings import Bounds
from planbus.triggers.checks import check_plan, check_source, label, naming
from planbus.triggers.firings import CAUSE
from planbus_schemas.errors import BadInput
from planbus_schemas.names import checked
from planbus_schemas.plans import Plan
from planbus_schemas.tools import ToolSpec
from planbus_schemas.triggers import MAX_PER_HOUR, CatchUp, Overlap, RunTrigger, Source

_KINDS_BY_KEY = {
    **dict.fromkeys(("when", "max_per_hour"), ("fact", "subject")),
    **dict.fromkeys(("zone", "catch_up", "overlap"), ("cron",)),
}


def _plan_or_path(value: Any) -> Any:
    if not isinstance(value, str | dict):
        raise ValueError("this should be a plan, with its `steps`, or the path of a plan file")
    return value


class TriggerEntry(StrictModel):
    cron: str | None = None
    zone: str = "UTC"
    fact: str | None = None
    subject: str | None = None
    when: ArgsSchema | None = None
    goal: str | None = None
    plan: Annotated[dict[str, Any] | str | None, pydantic.BeforeValidator(_plan_or_path)] = None
    input: dict[str, Any] = pydantic.Field(default_factory=dict)
    principal: dict[str, Any] = pydantic.Field(default_factory=dict)
    limits: Bounds | None = None
    world: dict[str, list[str]] | None = None
    catch_up: CatchUp = "latest"
    overlap: Overlap = "skip"
    max_per_hour: Annotated[int, pydantic.Field(ge=1, le=10**9)] = MAX_PER_HOUR


class TriggerFile(StrictModel):
    triggers: dict[str, TriggerEntry]


def make_trigger(app: str, name: str, **options: Any) -> RunTrigger:
    """Those of the `options` that are None were not given. A plan may be a `Plan`, its data or a path."""
    where = label(checked("trigger name", name))
    plan = options.pop("plan")
    with naming(where):
        given = {key: json_value(key, value) for key, value in options.items() if value is not None}
    entry = parse_strict(TriggerEntry, given, where)
    with naming(where):
        return _trigger_of(app, name, entry, plan, Path())


def _trigger_of(
    app: str,
    name: str,
    entry: TriggerEntry,
    plan: Plan | Mapping[str, Any] | str | PathLike[str] | None,
    folder: Path,
) -> RunTrigger:
    check_source(source := Source(cron=entry.cron, zone=entry.zone, fact=entry.fact, subject=entry.subject))
    for key, kinds in _KINDS_BY_KEY.items():
        if key in entry.model_fields_set and source.kind not in kinds:
            raise BadInput(f"`{key}` goes with `{'` or `'.join(kinds)}`, not `{source.kind}`. Leave it out.")
    if entry.catch_up == "all" and entry.overlap == "skip":
        raise BadInput('`catch_up` "all" starts several runs at once. Set `overlap` to "allow".')
    if CAUSE in entry.input:
        raise BadInput(f'its `input` has the key "{CAUSE}", which will hold what fired. Rename it.')
    if INPUT in roots(entry.goal):
        raise BadInput(
            "its `goal` is plain text, and takes no reference. The planner finds it in `input.trigger`."
        )
    data = read_document(folder / plan, "plan") if isinstance(plan, str | PathLike) else plan
    limits = entry.limits.model_dump(exclude_none=True) if entry.limits else None
    submission = make_submission(
        entry.goal, data, entry.input, app, entry.principal, limits, None, world=entry.world
    )
    trigger = RunTrigger(
        app=app,
        name=name,
        source=source,
        when=entry.when,
        goal=submission.goal,
        plan=submission.plan,
        input=submission.input,
        principal=submission.principal,
        limits=submission.limits,
        world=submission.world,
        catch_up=entry.catch_up,
        overlap=entry.overlap,
        max_per_hour=entry.max_per_hour,
    )
    check_plan(trigger)
    return trigger


def add_trigger(app: AppDefinition, trigger: RunTrigger) -> None:
    if trigger.name in app.triggers and not app.may_replace("trigger", trigger.name):
        raise BadInput(f'App "{app.name}" has two triggers named "{trigger.name}". Rename one.')
    # A new mapping, since copies of an app share the old one.
    app.triggers = app.triggers | {trigger.name: trigger}
    app.note_defined("trigger", trigger.name)


def add_trigger_file(app: AppDefinition, file: str | PathLike[str]) -> None:
    """The paths of plans are relative to the file."""
    path = Path(file).expanduser()
    entries = parse_strict(TriggerFile, read_document(path, "triggers"), str(file)).triggers
    owner = file_digest(str(path.absolute()))
    for name, entry in entries.items():
        with naming(str(file)):
            checked("trigger name", name)
        with naming(f'{file}, trigger "{name}"'):
            trigger = _trigger_of(app.name, name, entry, entry.plan, path.parent)
        add_trigger(app, replace(trigger, owner=owner))
    app.trigger_files = [*app.trigger_files, owner]


def check_plans(app: AppDefinition, registered: Mapping[str, ToolSpec], *, servers_started: bool) -> None:
    """Check the plans of the app's triggers against its own tools, and the `registered` ones by pool."""
    tools = {**registered, **{tool.spec.pool: tool.spec for tool in app.tools.values()}}
    # A planner's process may have been given none of the app's tools.
    is_known = bool(app.tools or app.servers)
    servers = [server.name for server in app.servers] if servers_started else ()
    for trigger in app.triggers.values():
        with naming(label(trigger.name)):
            check_plan(trigger, tools if is_known else None, servers)
