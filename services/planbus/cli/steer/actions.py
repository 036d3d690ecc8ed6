"""`approve`, `deny`, `answer`, `cancel` and `delete`. Each is stored, so none needs a running router."""

from contextlib import suppress
from typing import Any

from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.cli.run.advice import no_router
from planbus.cli.run.prompts import corrections
from planbus.cli.run.results import print_status
from planbus.cli.values import answer_to, text_of, value_of
from planbus.client.run_client import RunClient
from planbus.common.text import abridged, preview
from planbus.runs.state import Run
from planbus_bus.bus import Bus
from planbus_schemas.codes import QuestionKind, RunStatus, StepStatus
from planbus_schemas.errors import BadInput
from planbus_schemas.outcomes import BulkItem, BulkResult

_CANCEL_SECONDS = 3.0
_MAX_NAMED = 10
_EXAMPLE = """'{"amount": 20}'"""


def approve_or_deny(
    server: ConnectionOptions,
    run_id: str,
    question: str | None,
    by: str | None,
    reason: str,
    args: str | None,
    arg_pairs: list[str],
    *,
    approved: bool,
    json: bool,
) -> None:
    async def main(bus: Bus) -> None:
        client = RunClient(bus, run_id)
        author, why = by and text_of(by), text_of(reason)
        changes = _json_object(args)
        if arg_pairs:
            questions = (await client.read()).questions
            approvals = [each for each in questions.values() if each.kind is QuestionKind.APPROVAL]
            asked = next((each for each in approvals if question in (None, each.id)), None)
            changes |= corrections(asked, arg_pairs)
        picked = await client.approve_or_deny(
            question, approved=approved, by=author, reason=why, args=changes
        )
        verb = "Approved" if approved else "Denied"
        corrected = f", with {abridged(list(changes), _MAX_NAMED)} corrected" if changes else ""
        await _report(server, client, f"{verb} {picked} of run {run_id}{corrected}.", json)

    server.execute(main)


def _json_object(args: str | None) -> dict[str, Any]:
    if args is None:
        return {}
    # An empty one would approve the call as it stands, which whoever gave --args does not want.
    if not (isinstance(value := value_of(args), dict) and value):
        raise BadInput(f"--args {preview(args)} is not a JSON object of arguments, such as {_EXAMPLE}.")
    return value


def answer(
    server: ConnectionOptions, run_id: str, question: str, value: str, by: str | None, *, json: bool
) -> None:
    async def main(bus: Bus) -> None:
        client = RunClient(bus, run_id)
        asked = (await client.read()).questions.get(question)
        await client.answer(question, answer_to(asked, value), by=by and text_of(by))
        await _report(server, client, f"Answered {question} of run {run_id}.", json)

    server.execute(main)


async def _report(server: ConnectionOptions, client: RunClient, text: str, json: bool) -> None:
    await print_status(client, text, json=json)
    if not await client.bus.has_router() and not (await client.read()).end:
        output.note(no_router(server, client.id))


def cancel(server: ConnectionOptions, run_id: str, by: str | None, reason: str, *, json: bool) -> None:
    async def main(bus: Bus) -> None:
        client = RunClient(bus, run_id)
        if not (await client.read()).end:
            await client.cancel(by=by and text_of(by), reason=text_of(reason))
            if not await bus.has_router():
                await _report(server, client, f"The cancellation of run {run_id} is stored.", json)
                return
            with suppress(TimeoutError):
                await client.result(_CANCEL_SECONDS)
        await print_status(client, "\n".join(_cancellation_lines(server, await client.read())), json=json)

    server.execute(main)


def delete(server: ConnectionOptions, run_id: str, by: str | None, *, json: bool) -> None:
    async def main(bus: Bus) -> None:
        await RunClient(bus, run_id).delete(by=by and text_of(by))
        when = "now" if await bus.has_router() else "when a router next starts"
        text = f"Run {run_id} is deleted {when}, with its own keys of the world."
        output.emit_result(BulkResult(done=[BulkItem(run_id=run_id)]), text, json=json)

    server.execute(main)


def _cancellation_lines(server: ConnectionOptions, run: Run) -> list[str]:
    if run.status is RunStatus.CANCELLED:
        lines = [f"Run {run.id} is cancelled."]
    elif run.end:
        lines = [f"Run {run.id} has already {run.status}, and stays so."]
    elif run.stop:
        lines = [f"Run {run.id} is stopping. `{server.command('wait', run.id)}` follows it to its end."]
    else:
        lines = [f"The cancellation of run {run.id} is stored, but no router has acted on it yet."]
    remaining = {
        "Still running": [call.task.key for call in run.calls.in_flight.values()],
        "May have taken effect, or may yet": [
            key for key, task in run.tasks.items() if task.status is StepStatus.UNKNOWN
        ],
        "Open questions": list(run.questions),
    }
    for heading, names in remaining.items():
        lines += [f"{heading}: {abridged(names, _MAX_NAMED)}."] if names else []
    return lines
