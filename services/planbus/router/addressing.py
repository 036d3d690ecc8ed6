"""Distinguishes a misaddressed message, which is dead-lettered, from a late or repeated one."""

from planbus.common.json_values import same
from planbus.common.text import preview
from planbus.runs.questions import response_error
from planbus.runs.state import Run
from planbus_bus.stores.inbox import ROUTER
from planbus_schemas import messages as m


def misaddressed(run: Run, envelope: m.Envelope) -> str | None:
    """Why the message is misaddressed, or None. `run` is the state after the turn that read it."""
    payload, sender = envelope.payload, envelope.sender
    if sender == ROUTER:
        return None
    if run.deleted_by is not None:
        return "its run was deleted, and the id is still taken" if isinstance(payload, m.Submit) else None
    if isinstance(payload, m.CallResult):
        in_flight = run.calls.in_flight.get(payload.call)
        return _check_reply(run, payload.call, in_flight.call.pool if in_flight else sender, sender)
    if isinstance(payload, m.ConsultResult):
        awaited = (
            run.planning.consult
            if run.planning.consult and run.planning.consult.request == payload.request
            else None
        )
        return _check_reply(run, payload.request, awaited.pool if awaited else sender, sender)
    if isinstance(payload, m.Verdict | m.Reply):
        if question := run.questions.get(payload.question):
            return response_error(question, payload)
        number = payload.question.removeprefix("q")
        well_formed = payload.question[:1] == "q" and number.isdecimal() and len(number) < 10
        if not (well_formed and 0 < int(number) <= run.questions.asked):
            return f"its run has never asked a question {preview(payload.question)}"
    if isinstance(payload, m.Submit):
        first = run.submission
        if (payload.app, payload.goal) != (first.app, first.goal) or not same(payload.input, first.input):
            return "there is already a run by that id, with another submission"
    return None


def _check_reply(run: Run, request: str, pool: str, sender: str) -> str | None:
    if not request.startswith(f"{run.nonce}-"):
        return f"it answers {preview(request)}, which is no request of its run"
    return None if pool == sender else f"it is from {preview(sender)}, and the request went to {pool}"
