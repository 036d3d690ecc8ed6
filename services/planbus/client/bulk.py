"""Retries, cancels or deletes many runs. Each action is idempotent, so the whole may be repeated."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from planbus.client.filters import ALL_RUNS, RunFilter
from planbus.client.listing import each_of, find_runs
from planbus.client.retries import NotRetryable, Retry, retry, top_run_of
from planbus.client.run_client import RunClient
from planbus.insight.display import counted
from planbus_bus.bus import Bus
from planbus_bus.stores.run_entries import UNSUCCESSFUL
from planbus_schemas.codes import Code, RunStatus
from planbus_schemas.errors import BadInput, NotGranted, Overloaded, PlanbusError, StorageFull, Unreachable
from planbus_schemas.outcomes import BulkItem, BulkResult, Summary


class Skipped(Exception):
    """The action does not apply to a run, for the reason that is its text."""


async def act_on_each(
    items: Sequence[BulkItem], action: Callable[[BulkItem], Awaitable[None]], *, dry_run: bool = False
) -> BulkResult:
    """An error of one run stops no other. One that every run would meet, as an outage, is raised."""
    result = BulkResult(dry_run=dry_run)

    async def attempt(item: BulkItem) -> list[BulkItem]:
        try:
            await action(item)
        except (Skipped, NotRetryable) as why:
            item.note = str(why)
            return result.skipped
        except PlanbusError as error:
            # Deleting another run may free the storage that this one needs.
            if isinstance(error, Unreachable | NotGranted | Overloaded) and type(error) is not StorageFull:
                raise
            item.note = str(error)
            return result.failed
        return result.done

    for item, group in zip(items, await each_of(items, attempt), strict=True):
        group.append(item)
    return result


def require_filter(where: RunFilter) -> RunFilter:
    if where == ALL_RUNS:
        raise BadInput("That would act on every run. Name a run, or give a filter such as `status` or `app`.")
    return where


def retryable(where: RunFilter) -> RunFilter:
    """Cancelled runs are retried only where the filter asks for them."""
    if require_filter(where).status not in (None, *UNSUCCESSFUL):
        raise BadInput(
            f"Only failed or cancelled runs can be retried, and the filter asks for {where.status}."
        )
    default = RunStatus.CANCELLED if where.error is Code.CANCELLED else RunStatus.FAILED
    return replace(where, status=where.status or default)


async def select(bus: Bus, where: RunFilter) -> list[Summary]:
    """Oldest first. All are found before any is acted on, so that an action never meets its own effects."""
    return (await find_runs(bus, require_filter(where)))[::-1]


async def retry_runs(bus: Bus, runs: Sequence[Summary], *, again: bool = False, dry_run: bool) -> BulkResult:
    """For a child run, its top run is retried. A run that is itself a retry needs `again`."""
    tops = {run.run_id: run for run in runs if not run.parent}
    children = [run for run in runs if run.parent and run.parent not in tops]
    left = {}
    for child, top in zip(children, await each_of(children, lambda run: _top_of(bus, run)), strict=True):
        # A parent that fails cancels its children, and one that succeeds has made up for their failure.
        if top and top.status is child.status:
            tops.setdefault(top.run_id, top)
        else:
            left[child.run_id] = f"It is a child run, and its top run is gone or is not {child.status}."

    async def action(item: BulkItem) -> None:
        if item.run_id in left:
            raise Skipped(left[item.run_id])
        item.retried_as = (run := tops[item.run_id]).retried_as
        if run.retry_of and not (again or item.retried_as):
            raise Skipped(f'It is itself a retry, of run "{run.retry_of}". Name it, or ask for `again`.')
        made = None if item.retried_as else await retry(bus, item.run_id, dry_run=dry_run)
        item.retried_as = made.retried_as if made else item.retried_as
        if not (made and made.is_new):
            raise Skipped("It has been retried already.")
        item.note = needs_of(made)

    return await act_on_each([BulkItem(run_id=each) for each in (*tops, *left)], action, dry_run=dry_run)


async def _top_of(bus: Bus, child: Summary) -> Summary | None:
    return await bus.indexes.summaries.of(await top_run_of(bus, child.run_id))


def needs_of(made: Retry) -> str:
    """What a retry will need of a person, or nothing."""
    needs = []
    if made.preview and (count := len(made.preview.repeats)):
        needs.append(f"It asks for approval before it repeats {counted(count, 'side effect')}.")
    if made.submission and made.submission.private:
        needs.append("A command hosted its app, so it needs `planbus wait` with --app.")
    return " ".join(needs)


async def cancel_runs(
    bus: Bus, runs: Sequence[Summary], *, by: str | None = None, reason: str = "", dry_run: bool
) -> BulkResult:
    """Runs that have ended are left out."""
    live = {run.run_id: run for run in runs if not run.status.ended}

    async def action(item: BulkItem) -> None:
        # Otherwise the parent might see its child fail first, and plan around that.
        if (parent := live[item.run_id].parent) in live:
            raise Skipped(f'It is cancelled with its parent, run "{parent}".')
        if not dry_run:
            await RunClient(bus, item.run_id).cancel(by=by, reason=reason)

    return await act_on_each([BulkItem(run_id=each) for each in live], action, dry_run=dry_run)


async def delete_runs(
    bus: Bus, runs: Sequence[Summary], *, by: str | None = None, dry_run: bool
) -> BulkResult:
    chosen = {run.run_id: run for run in runs}
    parents = await bus.log.heads(list({run.parent for run in runs if run.parent}))

    async def action(item: BulkItem) -> None:
        run = chosen[item.run_id]
        if run.parent in parents and not parents[run.parent].deleted:
            raise Skipped(f'It is deleted only with its parent, run "{run.parent}".')
        if not run.status.ended:
            raise Skipped(f"It is {run.status}. Cancel it first.")
        try:
            if not dry_run:
                await RunClient(bus, run.run_id).delete(by=by)
        except BadInput:
            if (head := (await bus.log.heads([run.run_id])).get(run.run_id)) is None or head.deleted:
                raise Skipped("It has been deleted already.") from None
            raise

    return await act_on_each([BulkItem(run_id=each) for each in chosen], action, dry_run=dry_run)
