"""`retry`, and the forms of `cancel`, `delete`, `approve` and `deny` that take filters."""

from collections.abc import Awaitable, Callable

from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.cli.render.pages import emit_table
from planbus.cli.render.questions import describe
from planbus.cli.run import forks, prompts
from planbus.cli.values import text_of
from planbus.client import bulk, retries
from planbus.client.approvals import find_approvals, respond_to_all
from planbus.client.filters import RunFilter
from planbus.insight.display import counted, visible
from planbus_bus.bus import Bus
from planbus_schemas.errors import BadInput
from planbus_schemas.outcomes import BulkItem, BulkResult, Question

_PAST = {
    "retry": "retried",
    "cancel": "cancelled",
    "delete": "deleted",
    "approve": "approved",
    "deny": "denied",
}


def retry_one(server: ConnectionOptions, run_id: str, *, dry_run: bool, json: bool) -> None:
    async def main(bus: Bus) -> None:
        made = await retries.retry(bus, run_id, dry_run=dry_run)
        item = BulkItem(run_id=made.run_id, retried_as=made.retried_as, note=bulk.needs_of(made))
        result = BulkResult(dry_run=dry_run)
        (result.done if made.is_new else result.skipped).append(item)
        if made.preview and made.submission and not json:
            output.note(forks.describe(made.preview, made.submission.app))
        verb = "has already been" if not made.is_new else "would be" if dry_run else "is"
        output.emit_result(result, f"Run {made.run_id} {verb} retried as {made.retried_as}.", json=json)
        if made.is_new and not dry_run:
            app = "FILE" if made.submission and made.submission.private else None
            does = "hosts its app and follows it" if app else "follows it"
            output.note(f"`{server.command('wait', made.retried_as, app=app)}` {does}.")

    server.execute(main)


def retry(server: ConnectionOptions, where: RunFilter, *, again: bool, dry_run: bool, json: bool) -> int:
    async def act(bus: Bus) -> BulkResult:
        runs = await bulk.select(bus, bulk.retryable(where))
        return await bulk.retry_runs(bus, runs, again=again, dry_run=dry_run)

    return _execute(server, "retry", act, json=json)


def cancel(
    server: ConnectionOptions, where: RunFilter, by: str | None, reason: str, *, dry_run: bool, json: bool
) -> int:
    async def act(bus: Bus) -> BulkResult:
        runs, author = await bulk.select(bus, where), by and text_of(by)
        return await bulk.cancel_runs(bus, runs, by=author, reason=text_of(reason), dry_run=dry_run)

    return _execute(server, "cancel", act, json=json)


def delete(server: ConnectionOptions, where: RunFilter, by: str | None, *, dry_run: bool, json: bool) -> int:
    async def act(bus: Bus) -> BulkResult:
        runs = await bulk.select(bus, where)
        return await bulk.delete_runs(bus, runs, by=by and text_of(by), dry_run=dry_run)

    return _execute(server, "delete", act, json=json)


def approve_or_deny(
    server: ConnectionOptions,
    where: RunFilter,
    by: str | None,
    reason: str,
    *,
    approved: bool,
    yes: bool,
    dry_run: bool,
    json: bool,
) -> int:
    verb = "approve" if approved else "deny"

    async def act(bus: Bus) -> BulkResult:
        questions = await find_approvals(bus, where)
        for question in questions:
            (output.note if json else output.emit)(
                visible(f"Run {question.run_id}\n{describe(question)}\n\n")
            )
        if dry_run:
            items = [BulkItem(run_id=question.run_id, question=question.id) for question in questions]
            return BulkResult(dry_run=True, done=items)
        if questions and not yes:
            await _confirm(verb, questions)
        author, why = by and text_of(by), text_of(reason)
        return await respond_to_all(bus, questions, approved=approved, by=author, reason=why)

    return _execute(server, verb, act, json=json)


async def _confirm(verb: str, questions: list[Question]) -> None:
    if not prompts.is_interactive():
        raise BadInput(
            f"Nothing was {_PAST[verb]}, as there is no terminal to ask at. Add --yes to {verb} these."
        )
    if not await prompts.confirm(f"{verb.capitalize()} {counted(len(questions), 'question')}, as above?"):
        raise BadInput(f"Nothing was {_PAST[verb]}.")


def _execute(
    server: ConnectionOptions, verb: str, act: Callable[[Bus], Awaitable[BulkResult]], *, json: bool
) -> int:
    async def main(bus: Bus) -> int:
        result = await act(bus)
        if json:
            output.emit_json(result)
        else:
            _print(result, verb)
        if result.done and not result.dry_run and not await bus.has_router():
            output.note("No router is running. The requests are stored, and take effect when one starts.")
        return 1 if result.failed else 0

    return server.execute(main)


def _print(result: BulkResult, verb: str) -> None:
    done = f"would {verb}" if result.dry_run else _PAST[verb]
    groups = {done: result.done, "skipped": result.skipped, "FAILED": result.failed}
    if rows := [[item.run_id, word, _details(item)] for word, items in groups.items() for item in items]:
        emit_table(["RUN", "RESULT", "DETAILS"], rows)
    total = counted(len(result.done), "question" if verb in ("approve", "deny") else "run")
    output.emit(
        f"{done.capitalize()} {total}. Skipped: {len(result.skipped):,}. Failed: {len(result.failed):,}."
    )


def _details(item: BulkItem) -> str:
    return " ".join(filter(None, [item.question, item.retried_as and f"as {item.retried_as}", item.note]))
