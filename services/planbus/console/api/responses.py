"""Approving, denying and answering a question."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from msgspec import Struct

from planbus.client.run_client import RunClient
from planbus.common.json_values import compact
from planbus.common.text import MASK, preview
from planbus.console.access import ANSWERER, APPROVER
from planbus.console.api.question_context import hidden_arguments
from planbus.console.api.questions import require_asked, spec_of
from planbus.console.api.steering import Attribution, Name, masking_errors
from planbus.console.backend import Backend
from planbus.console.routing import STABLE, Conflict, Routes
from planbus.console.run_cache import Asked, CachedRun
from planbus.runs.questions import response_error
from planbus.runs.verdicts import Approvers
from planbus_schemas.codes import QuestionKind
from planbus_schemas.errors import BadInput, NotGranted, PlanbusError
from planbus_schemas.messages import Reply, Verdict
from planbus_schemas.outcomes import Question

routes = Routes()

_ONE = f"{STABLE}/runs/{{run}}/questions/{{question}}"


class Approval(Attribution, kw_only=True):
    """Entries of `args` replace the call's arguments of the same names."""

    args: dict[str, Any] | None = None


class NewAnswer(Struct, kw_only=True, forbid_unknown_fields=True):
    """`value` has to fit the question's schema."""

    value: Any
    by: Name | None = None


@asynccontextmanager
async def _responding(backend: Backend, run_id: str, response: Verdict | Reply) -> AsyncIterator[RunClient]:
    """An invalid response raises BadInput. A valid one that comes too late raises Conflict."""
    client = await backend.find_run(run_id)
    async with masking_errors(backend, run_id):
        async with backend.open_run(client) as cached:
            asked = require_asked(cached, run_id, response.question)
            if isinstance(response, Verdict) and response.args:
                _refuse_stars(backend, cached, asked.question, response.args)
        if asked.question.kind is QuestionKind.UNKNOWN_OUTCOME and backend.caller.identity.goals_only:
            _require_approver(backend)
        if why := response_error(asked.question, response):
            raise BadInput(why)
        try:
            yield client
        except BadInput as error:
            raise _refusal(asked, response)(str(error)) from None


def _refuse_stars(backend: Backend, cached: CachedRun, question: Question, args: dict[str, Any]) -> None:
    """A caller that edits what it was shown would otherwise replace a secret with its mask."""
    spec = spec_of(backend, cached.run, question)
    for name in hidden_arguments(cached, question, spec.args if spec else {}):
        if MASK in compact(args.get(name)):
            raise BadInput(
                f"The argument {preview(name)} has {MASK} in place of a secret. "
                "Put the secret there, or leave that argument out of the correction."
            )


def _require_approver(backend: Backend) -> None:
    """Resolving an unknown outcome states a call's result, or has the call made again."""
    if set(APPROVER.roles).isdisjoint(backend.caller.identity.roles):
        raise NotGranted("A client for goals only may not resolve an unknown outcome. Ask an approver.")


def _refusal(asked: Asked, response: Verdict | Reply) -> type[PlanbusError]:
    if isinstance(response, Verdict) and response.approved and not asked.closed:
        if Approvers(asked.question.approvers, asked.question.requester).refusal(response.by):
            return NotGranted
        if response.args:
            return BadInput
    return Conflict


async def give_verdict(backend: Backend, run_id: str, verdict: Verdict) -> None:
    async with _responding(backend, run_id, verdict) as client:
        await client.approve_or_deny(
            verdict.question,
            approved=verdict.approved,
            by=verdict.by,
            reason=verdict.reason,
            args=verdict.args,
        )


@routes.post(f"{_ONE}/approve", APPROVER, 204)
async def approve(backend: Backend, run: str, question: str, body: Approval) -> None:
    """Approve the calls of a question, with their exact arguments or with corrected ones.

    The first response to a question counts. Repeating it is harmless, and a different one is a conflict.
    """
    by = backend.caller.signer(body.by)
    await give_verdict(
        backend, run, Verdict(question=question, approved=True, by=by, reason=body.reason, args=body.args)
    )


@routes.post(f"{_ONE}/deny", APPROVER, 204)
async def deny(backend: Backend, run: str, question: str, body: Attribution) -> None:
    """Deny the calls of a question."""
    by = backend.caller.signer(body.by)
    await give_verdict(backend, run, Verdict(question=question, approved=False, by=by, reason=body.reason))


@routes.post(f"{_ONE}/answer", ANSWERER, 204)
async def answer(backend: Backend, run: str, question: str, body: NewAnswer) -> None:
    """Answer a clarification, or resolve an unknown outcome."""
    by = backend.caller.signer(body.by)
    async with _responding(backend, run, Reply(question=question, value=body.value, by=by)) as client:
        await client.answer(question, body.value, by=by)
