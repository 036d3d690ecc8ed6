"""What a run was started with, for the forms that start another like it."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from planbus.common.documents import yaml_text
from planbus.common.json_values import same
from planbus.console.access import READER
from planbus.console.api.forks import NewFork
from planbus.console.backend import Backend
from planbus.console.routing import PAGE, NotFound, Routes, masked
from planbus_schemas import events as e
from planbus_schemas.messages import Submit, WorldKeys
from planbus_schemas.plans import Plan

routes = Routes()


class Submitted(Struct, kw_only=True):
    """What a run was started with. `plan` is YAML. `masked` is true if a secret in it has been hidden."""

    app: str
    goal: str | None
    plan: str | None
    input: dict[str, Any]
    principal: dict[str, Any]
    limits: dict[str, int | float]
    tools: list[str] | None
    world: WorldKeys | None
    masked: bool
    #: For a fork whose source is still there: how it was asked to differ, apart from its plan.
    fork: NewFork | None = None


def _submitted_plan(records: Sequence[e.Record]) -> Any:
    """A submission is stored without its plan, so take the first plan that no planner was asked for."""
    for event in (event for record in records for event in record.events):
        match event:
            case e.PlanProposed():
                return event.plan
            case e.PlanRejected():
                return (event.intent or {}).get("plan")
            case e.PlanAccepted():
                return msgspec.to_builtins(Plan(event.steps, event.goal, event.answer))
            case e.Reconsidering():
                break
    return None


async def _fork_of(backend: Backend, new: Submit) -> NewFork | None:
    if new.fork:
        with suppress(NotFound):
            async with backend.open_run(new.fork.run_id) as cached:
                old = cached.run.submission
            return NewFork(
                before=new.fork.before,
                version=new.fork.version,
                input=_replaced(old.input, new.input),
                limits=_replaced(old.limits, new.limits),
            )
    return None


def _replaced(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in new.items() if name not in old or not same(old[name], value)}


@routes.get(f"{PAGE}/runs/{{run}}/submission", READER)
async def get_submission(backend: Backend, run: str) -> Submitted:
    """Get what a run was started with, in order to start another like it."""
    async with backend.open_run(run) as cached:
        old, plan = cached.run.submission, _submitted_plan(cached.records)
        given = {"goal": old.goal, "plan": plan, "input": old.input, "principal": old.principal}
        shown = masked(mask := cached.mask, given)
    fork = await _fork_of(backend, old)
    return Submitted(
        app=old.app,
        goal=shown["goal"],
        plan=None if plan is None else await asyncio.to_thread(yaml_text, shown["plan"]),
        input=shown["input"],
        principal=shown["principal"],
        limits=old.limits,
        tools=old.tools,
        world=old.world,
        masked=shown != given,
        fork=fork and masked(mask, fork),
    )
