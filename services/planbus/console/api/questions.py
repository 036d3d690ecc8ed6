"""Reading questions: the open ones of all runs, or one with how it was closed."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing, suppress
from typing import Any

import msgspec
from msgspec import Struct

from planbus.client.filters import ALL_RUNS, RunFilter, run_filter
from planbus.client.run_client import Poller, RunClient
from planbus.common.text import preview
from planbus.console.access import READER
from planbus.console.api.question_context import Earlier, earlier_approval, hidden_arguments, result_uses
from planbus.console.backend import Backend
from planbus.console.routing import PAGE, STABLE, Limit, NotFound, Position, Routes, Sent, masked
from planbus.console.run_cache import Asked, CachedRun
from planbus.plans.secrets import Mask
from planbus.runs.private import visible_pools
from planbus.runs.state import Run
from planbus_bus.stores.runlog import UnreadableLog
from planbus_schemas.codes import QuestionKind
from planbus_schemas.errors import BadInput, Unreachable
from planbus_schemas.names import TENANT, principal_value
from planbus_schemas.outcomes import Closing, Question
from planbus_schemas.tools import ToolSpec, pool_of

routes = Routes()

_POLL_SECONDS, _STORING_SECONDS = 2.0, 0.02
# How many questions of one run are taken from one read of its log.
_BATCH_SIZE = 100
# A page, or a read of one log, ends with the question that takes it past this size.
_BATCH_BYTES = 8 << 20
# Bounds the work of one request whose filter matches few questions, each of which may need a log read.
_MAX_PASSED_OVER = 1000


class OpenQuestion(Question, kw_only=True):
    """A question, with what its run is for. `why` is the plan's reason for the step.

    `earlier` is set if the call is asked about again, after a correction or an approval that did not count.
    """

    app: str
    goal: str | None
    principal: dict[str, Any]
    why: str
    asked_at: float
    earlier: Earlier | None


class QuestionList(Struct):
    """`next` is the `cursor` of the following page, or null at the end."""

    questions: list[OpenQuestion]
    next: int | None


class QuestionState(Struct):
    """`closed` is null while it is open. `asked_again` is the id of a question that has taken its place.

    `args_schema` is the tool's, and `hidden` names the arguments that are shown with stars. `result_uses`
    is what needs the result of a call whose outcome is unknown.
    """

    question: OpenQuestion
    closed: Closing | None
    asked_again: str | None
    args_schema: dict[str, Any] | None
    hidden: list[str]
    result_uses: list[str]


def opened(cached: CachedRun, question: Question) -> OpenQuestion:
    run, task = cached.run, cached.run.asker(question.id)
    return OpenQuestion(
        **msgspec.structs.asdict(question),
        app=run.app,
        goal=run.goal,
        principal=run.submission.principal,
        why=task.step.why if task else "",
        asked_at=cached.asked[question.id].at,
        earlier=earlier_approval(cached, question),
    )


def first_of(questions: Iterable[Question]) -> list[Question]:
    """As many of the questions as fit in one response."""
    found, size = list[Question](), 0
    for question in questions:
        found.append(question)
        if (size := size + len(msgspec.json.encode(question))) > _BATCH_BYTES:
            break
    return found


async def _by_run(backend: Backend, after: int) -> AsyncIterator[tuple[str, dict[int, str]]]:
    last, batch = "", dict[int, str]()
    async for position, run_id, question_id in backend.bus.indexes.questions(after):
        if not await backend.owners.within(backend.caller.identity, run_id):
            continue
        if batch and (run_id != last or len(batch) == _BATCH_SIZE):
            yield last, batch
            batch = {}
        last, batch[position] = run_id, question_id
    if batch:
        yield last, batch


def _matches(where: RunFilter, run: Run, question: Question) -> bool:
    return (
        where.app in (None, run.app)
        and all(principal_value(run.submission.principal, key) == it for key, it in where.principal.items())
        and where.names_tools_of(question, run.app)
    )


async def _open_questions(
    backend: Backend, after: int, where: RunFilter = ALL_RUNS
) -> AsyncGenerator[tuple[int, OpenQuestion | None], None]:
    """Yields each index entry's position and question, which is None if it is closed or does not match."""
    async for run_id, batch in _by_run(backend, after):
        while batch:
            found: dict[int, OpenQuestion | None] = {}
            try:
                async with backend.open_run(RunClient(backend.bus, run_id)) as cached:
                    size = 0
                    for position, question_id in batch.items():
                        question = cached.run.questions.get(question_id)
                        found[position] = None
                        if question and _matches(where, cached.run, question):
                            found[position] = masked(cached.mask, opened(cached, question))
                        if (size := size + len(msgspec.json.encode(found[position]))) > _BATCH_BYTES:
                            break
            except (UnreadableLog, NotFound, BadInput):
                # One run's damaged log must not hide the questions of the others.
                found = dict.fromkeys(batch)
            for position, listed in found.items():
                del batch[position]
                yield position, listed


@routes.get(f"{STABLE}/questions", READER)
async def list_questions(
    backend: Backend,
    tenant: str | None = None,
    app: str | None = None,
    tool: str | None = None,
    limit: Limit = 50,
    cursor: Position = 0,
) -> QuestionList:
    """List the open questions of all runs, oldest first.

    A child run's question is listed once, under the run that a client submitted. `tenant` and `app` are
    that run's, and `tool` is the one asked about. A page has fewer than `limit` if its questions are large,
    or if its filter has passed over 1,000.
    """
    principal = None if tenant is None else {TENANT: tenant}
    where = backend.caller.narrowed(run_filter(principal=principal, app=app, tool=tool))
    found, size, passed_over = list[OpenQuestion](), 0, 0
    async with aclosing(_open_questions(backend, cursor, where)) as entries:
        async for position, question in entries:
            if question and (len(found) == limit or size > _BATCH_BYTES):
                return QuestionList(found, position - 1)
            if question:
                found.append(question)
                size += len(msgspec.json.encode(question))
            elif (tenant or app or tool) and (passed_over := passed_over + 1) == _MAX_PASSED_OVER:
                return QuestionList(found, position)
    return QuestionList(found, None)


@routes.get(f"{STABLE}/questions/events", READER)
async def follow_questions(
    backend: Backend, last_event_id: Position = 0
) -> AsyncGenerator[Sent[OpenQuestion] | None, None]:
    """Follow questions: each that is open, and then each new one."""
    yield None
    position = last_event_id
    async with Poller(backend.bus.notifications.on_question) as poller:
        while True:
            with suppress(Unreachable):
                async for position, question in _open_questions(backend, position):  # noqa: B020
                    yield Sent(question, position) if question else None
            await poller.wait(_POLL_SECONDS, delay=_STORING_SECONDS)


def require_asked(cached: CachedRun, run_id: str, question: str) -> Asked:
    if (asked := cached.asked.get(question)) is None:
        raise NotFound(
            f'Run "{run_id}" has no question {preview(question)}. {STABLE}/questions lists the open ones.'
        )
    return asked


@routes.get(f"{PAGE}/runs/{{run}}/questions/{{question}}", READER)
async def get_question(backend: Backend, run: str, question: str) -> QuestionState:
    """Get a question, open or not, with who closed it and how."""
    async with backend.open_run(run) as cached:
        asked, _, event, _ = require_asked(cached, run, question)
        closed = None
        if event:
            closed = msgspec.convert(event, Closing, from_attributes=True)
            closed.value = Mask.of(asked.schema, event.value).value(event.value)
        later = (each.question for each in cached.asked.values() if each.previous == question)
        again = next((each.id for each in later if earlier_approval(cached, each)), None)
        spec = spec_of(backend, cached.run, asked)
        hidden = hidden_arguments(cached, asked, spec.args if spec else {})
        schema = spec.args if spec and backend.caller.identity.reaches_app(spec.app) else None
        # The rest has no value of the run's, and masking the schema could change what a form sends.
        shown, closed = masked(cached.mask, (opened(cached, asked), closed))
    is_unknown = asked.kind is QuestionKind.UNKNOWN_OUTCOME
    uses = await _result_uses(backend, run, question) if is_unknown else []
    return QuestionState(shown, closed, again, schema, hidden, uses)


def spec_of(backend: Backend, run: Run, question: Question) -> ToolSpec | None:
    pools = visible_pools(run.submission.private, backend.bus.registry.pools)
    return pools.get(pool_of(run.app, question.tool)) if question.tool else None


async def _result_uses(backend: Backend, run_id: str, name: str) -> list[str]:
    """In the run that made the call. Empty if that is a child run beyond the caller's reach."""
    with suppress(NotFound):
        async with backend.open_run(run_id) as cached:
            question = require_asked(cached, run_id, name).question
            if question.child is None:
                return result_uses(cached.run, question)
        return await _result_uses(backend, question.child.run_id, question.child.question)
    return []
