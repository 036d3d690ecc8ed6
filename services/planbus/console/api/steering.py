"""Starting, cancelling and forking runs."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from planbus.client.run_client import RunClient
from planbus.client.submission import make_submission
from planbus.client.submit import submit
from planbus.common.documents import parse_document, yaml_text
from planbus.common.json_values import compact, same
from planbus.common.text import MASK
from planbus.console.access import CLIENT, READER
from planbus.console.backend import Backend
from planbus.console.routing import PAGE, STABLE, Conflict, NotFound, Routes, masked
from planbus.gateways.reach import run_meant
from planbus.plans.parse import parse_plan
from planbus.runs.forks.cut import cut
from planbus.runs.forks.preview import problems_of
from planbus.runs.private import visible_pools
from planbus.runs.world_keys import covers
from planbus_schemas import events as e
from planbus_schemas.errors import BadInput, NotGranted
from planbus_schemas.messages import Fork, Submit
from planbus_schemas.names import checked
from planbus_schemas.outcomes import ForkPreview
from planbus_schemas.plans import ANY_SIZE, Limits, Plan, Problem

routes = Routes()

Name = Annotated[str, Meta(min_length=1, max_length=200)]
Reason = Annotated[str, Meta(max_length=10_000)]
_MAX_PROBLEMS = 20


class NewRun(Struct, kw_only=True, forbid_unknown_fields=True):
    """A goal, a plan or both. A plan is an object, or text in YAML or JSON."""

    goal: str | None = None
    plan: dict[str, Any] | str | None = None
    input: dict[str, Any] = {}
    app: str = "default"
    run_id: str | None = None
    principal: dict[str, Any] = {}
    limits: dict[str, int | float] = {}
    tools: list[str] | None = None
    follows: str | None = None
    world: dict[str, list[str]] | None = None


class NewFork(Struct, kw_only=True, forbid_unknown_fields=True):
    """`input` and `limits` replace the source's, name by name."""

    before: str | None = None
    version: int | None = None
    plan: dict[str, Any] | str | None = None
    input: dict[str, Any] = {}
    limits: dict[str, int | float] = {}
    run_id: str | None = None


class Submitted(Struct, kw_only=True):
    """What a run was started with. `plan` is YAML. `masked` is true if a secret in it has been hidden."""

    app: str
    goal: str | None
    plan: str | None
    input: dict[str, Any]
    principal: dict[str, Any]
    limits: dict[str, int | float]
    tools: list[str] | None
    masked: bool
    #: For a fork whose source is still there: how it was asked to differ, apart from its plan.
    fork: NewFork | None = None


class CheckedPreview(ForkPreview, kw_only=True):
    """`problems` are those for which a router would reject the fork's plan."""

    problems: list[Problem]


class Attribution(Struct, kw_only=True, forbid_unknown_fields=True):
    """`by` is the token's name. Only the console's own token may state another."""

    by: Name | None = None
    reason: Reason = ""


class Started(Struct):
    run_id: str
    trace_id: str


@asynccontextmanager
async def masking_errors(backend: Backend, run_id: str) -> AsyncIterator[None]:
    """Masks the run's secrets in the errors of the block, which may quote the run."""
    try:
        yield
    except (BadInput, Conflict, NotGranted) as error:
        raise type(error)((await backend.masks.of(run_id)).text(str(error))) from None


def _plan(backend: Backend, app: str, given: dict[str, Any] | str | None) -> Any:
    """The plan's shape is checked here, and that the caller reaches its apps. The router checks the rest."""
    if given is None:
        return None
    backend.caller.require_plans()
    if (plan := parse_document(given, "plan") if isinstance(given, str) else given) is None:
        return None
    parsed, problems = parse_plan(plan, ANY_SIZE)
    if problems or parsed is None:
        raise BadInput("\n".join(f"plan: {problem}" for problem in problems[:_MAX_PROBLEMS]))
    backend.caller.require_plan(app, parsed)
    return plan


async def _start(backend: Backend, new: Submit, run_id: str | None, follows: str | None = None) -> Started:
    if run_id is not None:
        run_id = checked("run id", await run_meant(backend.bus, backend.caller, checked("run id", run_id)))
    try:
        client = await submit(backend.bus, new, run_id, follows=follows)
    except BadInput as error:
        if run_id is None and follows is None:
            raise
        raise Conflict(str(error)) from None
    return Started(client.id, client.trace_id or "")


@routes.post(f"{STABLE}/runs", CLIENT, 202)
async def submit_run(backend: Backend, body: NewRun) -> Started:
    """Start a run.

    It answers once the submission is stored. The same `run_id` and submission joins that run.
    """
    backend.caller.require_app(body.app, body.tools)
    plan, principal = _plan(backend, body.app, body.plan), backend.caller.principal(body.principal)
    new = make_submission(body.goal, plan, body.input, body.app, principal, body.limits, body.tools)
    new.world = backend.caller.keys(body.world)
    follows = None if body.follows is None else (await backend.find_run(body.follows)).id
    return await _start(backend, new, body.run_id, follows)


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
        masked=shown != given,
        fork=fork and masked(mask, fork),
    )


@routes.post(f"{STABLE}/runs/{{run}}/cancel", CLIENT, 202)
async def cancel_run(backend: Backend, run: str, body: Attribution) -> None:
    """Cancel a run.

    It answers once the request is stored. A run that has ended stays as it is.
    """
    await (await backend.find_run(run)).cancel(by=backend.caller.signer(body.by), reason=body.reason)


async def _forked(backend: Backend, source: RunClient, body: NewFork) -> tuple[Submit, ForkPreview]:
    async with backend.open_run(source) as cached:
        old, caller = cached.run.submission, backend.caller
    # A fork keeps its source's principal. In another's name, a caller could approve its own request.
    if caller.identity.name is not None and not same(old.principal, caller.identity.principal):
        raise NotGranted(
            f'Run "{source.id}" has another principal, which its fork would keep. Start a new run.'
        )
    if body.input:
        caller.require_plans()
    plan = _plan(backend, old.app, body.plan)
    if MASK in compact([plan, body.input]) and await backend.masks.of(source.id):
        raise BadInput(
            f"The fork has {MASK} where the run has a secret, and would pass on those very characters. "
            "Put the value in its place, or a reference to an input."
        )
    async with masking_errors(backend, source.id):
        return await source.prepare_fork(
            Fork(source.id, body.before, body.version), plan, body.input, body.limits
        )


@routes.post(f"{STABLE}/runs/{{run}}/fork", CLIENT, 202)
async def fork_run(backend: Backend, run: str, body: NewFork) -> Started:
    """Start a run that reuses this one's results.

    A side effect that it would repeat needs a new approval.
    """
    submission, _ = await _forked(backend, await backend.find_run(run), body)
    if not covers(own := backend.caller.identity.world, submission.world):
        submission.world = own
    return await _start(backend, submission, body.run_id)


@routes.post(f"{STABLE}/runs/{{run}}/fork/preview", CLIENT, 200)
async def preview_fork(backend: Backend, run: str, body: NewFork) -> CheckedPreview:
    """Preview what a fork would reuse, run and repeat, and validate its plan. Nothing starts."""
    submission, preview = await _forked(backend, source := await backend.find_run(run), body)
    problems = await _problems(backend, source, submission)
    shown = CheckedPreview(**msgspec.structs.asdict(preview), problems=problems[:_MAX_PROBLEMS])
    return masked(await backend.masks.of(run), shown)


async def _problems(backend: Backend, source: RunClient, fork: Submit) -> list[Problem]:
    async with backend.open_run(source) as cached:
        records, limits = list(cached.records), cached.timeline.limits or Limits()
    given: dict[str, Any] = {key: most for key, most in fork.limits.items() if hasattr(limits, key)}
    limits = msgspec.structs.replace(limits, **given)
    pools = visible_pools(fork.private, backend.bus.registry.pools)
    reaches = backend.caller.identity.reaches_app
    # A problem may suggest another tool, which must be one that the caller reaches.
    tools = {pool: spec for pool, spec in pools.items() if ":@" not in pool and reaches(spec.app)}
    edited = None if fork.plan is None else parse_plan(fork.plan, ANY_SIZE)[0]
    async with masking_errors(backend, source.id):
        return problems_of(cut(records, fork, edited), fork, tools, limits)
