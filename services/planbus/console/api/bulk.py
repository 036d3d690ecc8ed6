"""Retrying and deleting runs, and acting on many runs or approvals at once."""

from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta, Struct

from planbus.client import bulk, retries
from planbus.client.filters import ALL_RUNS, Filters, RunFilter, run_filter
from planbus.client.listing import each_of, find_runs
from planbus.console.access import ADMIN, APPROVER, CLIENT
from planbus.console.api.responses import give_verdict
from planbus.console.api.steering import Attribution, Name, Reason, masking_errors
from planbus.console.backend import Backend
from planbus.console.routing import STABLE, Conflict, Routes
from planbus.console.search import words_in
from planbus.gateways.reach import origin_of
from planbus.runs.world_keys import covers
from planbus_schemas.codes import Code, RunStatus
from planbus_schemas.errors import BadInput, NotGranted
from planbus_schemas.messages import Verdict
from planbus_schemas.outcomes import BulkItem, BulkResult, Summary

routes = Routes()

_MAX_RUNS, _MAX_QUESTIONS = 10_000, 500
_CHANGED = "It has ended or been deleted, or no longer matches."
_TOO_WIDE = "Its top run has an app or keys that this token does not reach."


class RunChoice(Struct, kw_only=True, forbid_unknown_fields=True):
    """The filters of the list of runs, of which at least one is needed. A dry run changes nothing.

    With `only`, it acts on no other runs than those. Give it the ids that a dry run had under `done`.
    """

    principal: dict[str, Any] | None = None
    app: str | None = None
    status: RunStatus | None = None
    since: float | str | None = None
    until: float | str | None = None
    tool: str | None = None
    error: Code | None = None
    text: str = ""
    only: Annotated[list[str], Meta(max_length=_MAX_RUNS)] | None = None
    dry_run: bool = False

    def where(self) -> RunFilter:
        """Not yet narrowed to a tenant, or a request with no filter would take all that tenant's runs."""
        where = run_filter(**{name: getattr(self, name) for name in Filters.__annotations__})
        return where if words_in(self.text) else bulk.require_filter(where)


class Retrying(RunChoice, kw_only=True):
    """Only with `again` are runs retried that are retries themselves."""

    again: bool = False


class Deleting(RunChoice, kw_only=True):
    by: Name | None = None


class Cancelling(Deleting, kw_only=True):
    reason: Reason = ""


class QuestionId(Struct, forbid_unknown_fields=True):
    run_id: str
    question: str


class Verdicts(Attribution, kw_only=True):
    """Each question is named, so that none is approved that its approver has not seen."""

    questions: Annotated[list[QuestionId], Meta(min_length=1, max_length=_MAX_QUESTIONS)]


class Retried(Struct):
    """`run_id` is the run that was retried: for a child run, its top run."""

    run_id: str
    retried_as: str


async def _chosen(backend: Backend, body: RunChoice, where: RunFilter) -> list[Summary]:
    """Oldest first."""
    runs = await find_runs(backend.bus, backend.caller.narrowed(where), _MAX_RUNS + 1)
    words = words_in(body.text)
    if len(runs) > _MAX_RUNS:
        what = "would have to be searched" if words else "match"
        raise BadInput(f"Over {_MAX_RUNS:,} runs {what}. Take them in parts, with `since` and `until`.")
    any_secrets, only = await backend.masks.any(), None if body.only is None else set(body.only)

    async def is_chosen(run: Summary) -> bool:
        if not backend.caller.identity.reaches(run.app, run.principal):
            return False
        if only is not None:
            # A retry of a child run is one of its top run, which is what a dry run names.
            for_top = isinstance(body, Retrying) and run.parent
            if (await retries.top_run_of(backend.bus, run.run_id) if for_top else run.run_id) not in only:
                return False
        return await backend.search.match(run, words, any_secrets=any_secrets) is not None

    return [run for run, chosen in zip(runs, await each_of(runs, is_chosen), strict=True) if chosen][::-1]


def _accounted(body: RunChoice, result: BulkResult) -> BulkResult:
    """Each run of `only` is in the result, also if it has ended or gone since the dry run."""
    reported = {item.run_id for item in (*result.done, *result.skipped, *result.failed)}
    missing = [run_id for run_id in dict.fromkeys(body.only or ()) if run_id not in reported]
    result.skipped += [BulkItem(run_id=run_id, note=_CHANGED) for run_id in missing]
    return result


async def _may_retry(backend: Backend, run_id: str) -> bool:
    """A retry is of the top run, and has that run's principal and keys."""
    if not (identity := backend.caller.identity).confined and identity.world is None:
        return True
    top = await origin_of(backend.bus, await retries.top_run_of(backend.bus, run_id))
    return top is not None and identity.reaches(top.app, top.principal) and covers(identity.world, top.world)


async def _masked(backend: Backend, result: BulkResult) -> BulkResult:
    for item in result.failed:
        item.note = (await backend.masks.of(item.run_id)).text(item.note)
    return result


@routes.post(f"{STABLE}/runs/{{run}}/retry", ADMIN, 202)
async def retry_run(backend: Backend, run: str) -> Retried:
    """Retry a run that has failed or was cancelled.

    The retry is for the same principal. A repeat starts nothing, and gets the same answer.
    """
    await backend.find_run(run)
    if not await _may_retry(backend, run):
        raise NotGranted(f'Run "{run}" is not retried. {_TOO_WIDE}')
    async with masking_errors(backend, run):
        try:
            made = await retries.retry(backend.bus, run)
        except BadInput as error:
            raise Conflict(str(error)) from None
    return Retried(made.run_id, made.retried_as)


@routes.delete(f"{STABLE}/runs/{{run}}", ADMIN)
async def delete_run(backend: Backend, run: str, by: Name | None = None) -> None:
    """Delete a run that has ended, with its child runs. It answers once the request is stored."""
    client, by = await backend.find_run(run), backend.caller.signer(by)
    try:
        await client.delete(by=by)
    except BadInput as error:
        raise Conflict(str(error)) from None


@routes.post(f"{STABLE}/bulk/retry", ADMIN, 200)
async def retry_runs(backend: Backend, body: Retrying) -> BulkResult:
    """Retry the failed runs that match. One that has been retried is skipped."""
    where = body.where()
    where = replace(where, status=RunStatus.FAILED) if where == ALL_RUNS else bulk.retryable(where)
    runs = await _chosen(backend, body, where)
    pairs = list(zip(runs, await each_of(runs, lambda run: _may_retry(backend, run.run_id)), strict=True))
    allowed = [run for run, may in pairs if may]
    result = await bulk.retry_runs(backend.bus, allowed, again=body.again, dry_run=body.dry_run)
    result.skipped += [BulkItem(run_id=run.run_id, note=_TOO_WIDE) for run, may in pairs if not may]
    return await _masked(backend, _accounted(body, result))


@routes.post(f"{STABLE}/bulk/cancel", CLIENT, 200)
async def cancel_runs(backend: Backend, body: Cancelling) -> BulkResult:
    """Cancel the runs that match."""
    by, runs = backend.caller.signer(body.by), await _chosen(backend, body, body.where())
    result = await bulk.cancel_runs(backend.bus, runs, by=by, reason=body.reason, dry_run=body.dry_run)
    return _accounted(body, result)


@routes.post(f"{STABLE}/bulk/delete", ADMIN, 200)
async def delete_runs(backend: Backend, body: Deleting) -> BulkResult:
    """Delete the runs that match and have ended."""
    by, runs = backend.caller.signer(body.by), await _chosen(backend, body, body.where())
    return _accounted(body, await bulk.delete_runs(backend.bus, runs, by=by, dry_run=body.dry_run))


@routes.post(f"{STABLE}/bulk/approve", APPROVER, 200)
async def approve_many(backend: Backend, body: Verdicts) -> BulkResult:
    """Approve the questions that are named. One that is refused is under `failed`, and stops no other."""
    return await _give_all(backend, body, approved=True)


@routes.post(f"{STABLE}/bulk/deny", APPROVER, 200)
async def deny_many(backend: Backend, body: Verdicts) -> BulkResult:
    """Deny the questions that are named."""
    return await _give_all(backend, body, approved=False)


async def _give_all(backend: Backend, body: Verdicts, *, approved: bool) -> BulkResult:
    by = backend.caller.signer(body.by)

    async def action(item: BulkItem) -> None:
        verdict = Verdict(question=item.question or "", approved=approved, by=by, reason=body.reason)
        try:
            await give_verdict(backend, await backend.reached(item.run_id), verdict)
        except NotGranted as error:
            # Policy's refusal is about this question alone.
            raise BadInput(str(error)) from None

    names = dict.fromkeys((each.run_id, each.question) for each in body.questions)
    return await bulk.act_on_each([BulkItem(run_id=run, question=name) for run, name in names], action)
