"""Starting and cancelling runs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from msgspec import Meta, Struct

from planbus.client.submission import make_submission
from planbus.client.submit import submit
from planbus.common.documents import parse_document
from planbus.console.access import CLIENT
from planbus.console.backend import Backend
from planbus.console.routing import STABLE, Conflict, Routes
from planbus.gateways.reach import run_meant
from planbus.plans.parse import parse_plan
from planbus_schemas.errors import BadInput, NotGranted
from planbus_schemas.messages import Submit
from planbus_schemas.names import checked
from planbus_schemas.plans import ANY_SIZE

routes = Routes()

Name = Annotated[str, Meta(min_length=1, max_length=200)]
Reason = Annotated[str, Meta(max_length=10_000)]
MAX_PROBLEMS = 20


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


class Attribution(Struct, kw_only=True, forbid_unknown_fields=True):
    """`by` is the token's name. Only the operator's token may state another."""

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


def checked_plan(backend: Backend, app: str, given: dict[str, Any] | str | None) -> Any:
    """The plan's shape is checked here, and that the caller reaches its apps. The router checks the rest."""
    if given is None:
        return None
    backend.caller.require_plans()
    if (plan := parse_document(given, "plan") if isinstance(given, str) else given) is None:
        return None
    parsed, problems = parse_plan(plan, ANY_SIZE)
    if problems or parsed is None:
        raise BadInput("\n".join(f"plan: {problem}" for problem in problems[:MAX_PROBLEMS]))
    backend.caller.require_plan(app, parsed)
    return plan


async def start(backend: Backend, new: Submit, run_id: str | None, follows: str | None = None) -> Started:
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
    plan, principal = checked_plan(backend, body.app, body.plan), backend.caller.principal(body.principal)
    new = make_submission(body.goal, plan, body.input, body.app, principal, body.limits, body.tools)
    new.world = backend.caller.keys(body.world)
    follows = None if body.follows is None else (await backend.find_run(body.follows)).id
    return await start(backend, new, body.run_id, follows)


@routes.post(f"{STABLE}/runs/{{run}}/cancel", CLIENT, 202)
async def cancel_run(backend: Backend, run: str, body: Attribution) -> None:
    """Cancel a run.

    It answers once the request is stored. A run that has ended stays as it is.
    """
    await (await backend.find_run(run)).cancel(by=backend.caller.signer(body.by), reason=body.reason)
