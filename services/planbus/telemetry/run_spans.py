"""Exports a run's spans from its log. They and their ids are the same whichever router reads it."""

from contextlib import suppress
from typing import Any

from planbus.insight.spans import Kind, Party, Span
from planbus.insight.timeline import Timeline
from planbus.plans.references import BadReference
from planbus.plans.secrets import Mask
from planbus.telemetry import names as n
from planbus.telemetry.ids import Parent, span_id_of, work_id
from planbus.telemetry.spans import root_parent
from planbus.telemetry.tracer import Tracer
from planbus_schemas import events as e
from planbus_schemas.codes import Code

# Every request has these, so only one that is long enough to matter is worth a span.
_BRIEF = (Kind.QUEUE, Kind.THROTTLE, Kind.INBOX)
_BRIEF_SECONDS = 0.05
_CALLS = (Kind.ATTEMPT, Kind.SETTLE)
_CONSULTS = {Kind.CONSULT: n.PLAN, Kind.CHECK: n.CHECK, Kind.FILL: n.FILL, Kind.PROMPT: n.FILL}
# A worker may have begun such a request and died, leaving spans whose parent it never sent.
_NO_REPLY = (Code.LOST, Code.TIMEOUT, Code.UNKNOWN_OUTCOME, Code.PLANNER_ERROR)
_MAX_CONTENT = 16_000


def export(tracer: Tracer, timeline: Timeline, record: e.Record, ended: list[Span], mask: Mask | None) -> int:
    """`ended` is what `record` ended. Content is exported only with a mask. Returns the number of spans."""
    run, origin = timeline.run, root_parent(timeline.run)
    if not origin.sampled:
        return 0
    work = {event.request: event.work for event in record.events if type(event) is e.Worked}
    count = 0

    def emit(name: str, span: Span, id: str, parent: str | None, kind: str, more: dict[str, Any]) -> None:
        nonlocal count
        place = Parent(origin.trace_id, span_id_of(run, parent), True) if parent else origin
        attributes = {n.RUN_ID: run.id, n.STEP_ID: span.step, n.WORKER: span.agent, **more}
        error = None
        if span.failed:
            message = run.end.error.message if not parent and run.end and run.end.error else span.error
            error = span.outcome or "", _masked(mask, message) if message else None
        tracer.add_ended(name, place, attributes, kind, id, span.start, span.until(0), error)
        count += 1

    for span in ended:
        if span.kind is Kind.WORK or (span.kind in _BRIEF and span.until(0) - span.start < _BRIEF_SECONDS):
            continue
        is_request = span.kind in _CALLS or span.kind in _CONSULTS
        more = _attributes(timeline, span)
        if mask is not None:
            more |= _content(timeline, record, span, mask)
        kind = "CLIENT" if is_request else "INTERNAL"
        emit(_name(run.app, span), span, span_id_of(run, span.id), span.parent, kind, more)
        worked = work.get(span.id)
        if is_request and (not worked.traced if worked else span.outcome in _NO_REPLY):
            # Stands in for the span of a worker that exports nothing, or died first.
            verb, subject = (
                (n.EXECUTE_TOOL, span.name) if span.kind in _CALLS else (_CONSULTS[span.kind], run.app)
            )
            about = (
                {n.OPERATION: verb, n.TOOL_NAME: subject, n.CALL_ID: span.id} if span.kind in _CALLS else {}
            )
            work_span = timeline.spans.get(f"{span.id}/{Kind.WORK}", span)
            emit(f"{verb} {subject}", work_span, work_id(span.id), span.id, "SERVER", about)
    return count


def _name(app: str, span: Span) -> str:
    match span.kind:
        case Kind.RUN:
            return f"{n.INVOKE_AGENT} {app}"
        case Kind.STEP | Kind.ITEM | Kind.UNDO:
            # The items of a step share a name.
            step, is_item, _ = span.name.partition("[")
            return f"{n.STEP} {step}{'[]' if is_item else ''}"
        case Kind.ATTEMPT | Kind.SETTLE | Kind.CHILD:
            return f"{n.CALL} {span.name}"
        case Kind.CONSULT | Kind.CHECK | Kind.FILL | Kind.PROMPT:
            return f"{n.CONSULT} {span.name.partition(':')[0]}"
        case Kind.WAIT:
            return f"{n.WAIT} fact"
        case Kind.QUESTION:
            return f"{n.WAIT} {span.name.partition(': ')[2]}"
    return f"{n.WAIT} {span.kind}"


def _attributes(timeline: Timeline, span: Span) -> dict[str, Any]:
    run = timeline.run
    layer: Party | str | None = span.layer
    found: dict[str, Any] = {n.OUTCOME: span.outcome, n.RULE: span.rule, n.CHILD: span.child}
    if span.kind is Kind.RUN:
        found |= {n.OPERATION: n.INVOKE_AGENT, n.AGENT_NAME: run.app}
        layer = run.end.error.layer if run.end and run.end.error else None
    if span.cost and (span.cost.usd or span.cost.tokens):
        found |= {n.USD: span.cost.usd, n.TOKENS: min(span.cost.tokens, 2**63 - 1)}
    found[n.LAYER] = layer and str(layer)
    return found


def _content(timeline: Timeline, record: e.Record, span: Span, mask: Mask) -> dict[str, Any]:
    run, found = timeline.run, dict[str, Any]()
    if span.kind is Kind.RUN and run.end:
        return {
            n.GOAL: run.goal and _masked(mask, run.goal),
            n.ANSWER: mask.preview(run.end.answer, _MAX_CONTENT),
        }
    if span.kind in _CALLS and (task := run.tasks.get(span.step or "")):
        tools = [task.step.tool, *(each.tool for each in task.step.fallbacks)]
        with suppress(BadReference, ValueError):
            found[n.ARGUMENTS] = run.args(task, tools.index(span.name) if span.outcome != "ok" else None)
        for event in record.events:
            if isinstance(event, e.StepSucceeded) and event.step == span.step and span.outcome == "ok":
                found[n.RESULT] = event.value
    return {name: mask.preview(value, _MAX_CONTENT) for name, value in found.items()}


def _masked(mask: Mask | None, text: str) -> str | None:
    return None if mask is None else mask.text(text, _MAX_CONTENT)[:_MAX_CONTENT]
