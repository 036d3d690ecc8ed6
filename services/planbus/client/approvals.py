"""Finds open approvals, and approves or denies many of them."""

import contextlib
import time
from collections.abc import Iterable

from planbus.client.bulk import Skipped, act_on_each
from planbus.client.filters import RunFilter
from planbus.client.listing import each_of
from planbus.client.run_client import Histories, RunClient
from planbus_bus.bus import Bus
from planbus_bus.stores.run_summaries import summarize
from planbus_bus.stores.runlog import UnreadableLog
from planbus_schemas.codes import QuestionKind
from planbus_schemas.errors import BadInput
from planbus_schemas.outcomes import BulkItem, BulkResult, Question


async def find_approvals(bus: Bus, where: RunFilter) -> list[Question]:
    """Oldest run first. `where.tool` is the tool that is asked about, and the rest is about the top run."""
    histories = Histories(bus.log)
    run_ids = {run_id: None async for _, run_id, _ in bus.indexes.questions(0)}

    async def of_run(run_id: str) -> list[Question]:
        # One run's damaged log must not hide the questions of the others.
        with contextlib.suppress(UnreadableLog):
            run = await histories.read(run_id)
            summary = summarize(run.submission, run_id, run.trace_id, run.started_at)
            if where.admits(summary) and where.status in (None, run.status) and where.error is None:
                return [each for each in run.questions.values() if _is_wanted(each, run.app, where)]
        return []

    return [question for found in await each_of(list(run_ids), of_run) for question in found]


def _is_wanted(question: Question, app: str, where: RunFilter) -> bool:
    return (
        question.kind is QuestionKind.APPROVAL
        and (question.expires_at is None or question.expires_at > time.time())
        and where.names_tools_of(question, app)
    )


async def respond_to_all(
    bus: Bus, questions: Iterable[Question], *, approved: bool, by: str | None = None, reason: str = ""
) -> BulkResult:
    """Only these questions, and each only if it is still about the calls that it names."""
    given = [questions] if isinstance(questions, Question | str) else list(questions)
    if not all(isinstance(question, Question) for question in given):
        raise BadInput("Give the questions that `approvals()` returns. For one id, use its run's handle.")
    shown = {(each.run_id, each.id): each for each in given if isinstance(each, Question)}
    histories = Histories(bus.log)

    async def action(item: BulkItem) -> None:
        question = shown[item.run_id, item.question or ""]
        run = await histories.read(item.run_id)
        if (closed := run.questions.closed.get(question.id)) and closed.how == _how(approved):
            raise Skipped(f"It was already {closed.how} by {closed.by}.")
        if (current := run.questions.get(question.id)) and _digests(current) != _digests(question):
            raise BadInput(f'Question "{question.id}" is now about other calls. List it again.')
        client = RunClient(bus, item.run_id, run.trace_id or None, histories)
        await client.approve_or_deny(question, approved=approved, by=by, reason=reason)

    return await act_on_each([BulkItem(run_id=run_id, question=name) for run_id, name in shown], action)


def _how(approved: bool) -> str:
    return "approved" if approved else "denied"


def _digests(question: Question) -> list[str | None]:
    return [call.digest for call in question.calls]
