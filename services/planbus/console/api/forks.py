"""Forking a run, and previewing the fork."""

from typing import Any

import msgspec
from msgspec import Struct

from planbus.client.run_client import RunClient
from planbus.common.json_values import compact, same
from planbus.common.text import MASK
from planbus.console.access import CLIENT
from planbus.console.api.steering import MAX_PROBLEMS, Started, checked_plan, masking_errors, start
from planbus.console.backend import Backend
from planbus.console.routing import STABLE, Routes, masked
from planbus.plans.parse import parse_plan
from planbus.runs.forks.cut import cut
from planbus.runs.forks.preview import problems_of
from planbus.runs.private import visible_pools
from planbus.runs.world_keys import covers
from planbus_schemas.errors import BadInput, NotGranted
from planbus_schemas.messages import Fork, Submit
from planbus_schemas.outcomes import ForkPreview
from planbus_schemas.plans import ANY_SIZE, Limits, Problem

routes = Routes()


class NewFork(Struct, kw_only=True, forbid_unknown_fields=True):
    """`input` and `limits` replace the source's, name by name."""

    before: str | None = None
    version: int | None = None
    plan: dict[str, Any] | str | None = None
    input: dict[str, Any] = {}
    limits: dict[str, int | float] = {}
    run_id: str | None = None


class CheckedPreview(ForkPreview, kw_only=True):
    """`problems` are those for which a router would reject the fork's plan."""

    problems: list[Problem]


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
    plan = checked_plan(backend, old.app, body.plan)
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
    return await start(backend, submission, body.run_id)


@routes.post(f"{STABLE}/runs/{{run}}/fork/preview", CLIENT, 200)
async def preview_fork(backend: Backend, run: str, body: NewFork) -> CheckedPreview:
    """Preview what a fork would reuse, run and repeat, and validate its plan. Nothing starts."""
    submission, preview = await _forked(backend, source := await backend.find_run(run), body)
    problems = await _problems(backend, source, submission)
    shown = CheckedPreview(**msgspec.structs.asdict(preview), problems=problems[:MAX_PROBLEMS])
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
