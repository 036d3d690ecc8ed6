"""A run as readable text. Lines with `>` are messages to the router, and indented ones are its decisions."""

from collections import Counter

from planbus.common.text import preview, printable
from planbus.insight.narration import closing_text
from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.codes import Code
from planbus_schemas.intents import Answer, Ask, GiveUp, Propose, Unusable, WireIntent
from planbus_schemas.tools import tool_of

_PREVIEW = 60
_MAX_STEPS = 12


class Transcript:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._prefix = ""
        self._attempts: Counter[str] = Counter()
        # For each call, its step and its name in the transcript.
        self._calls: dict[str, tuple[str, str]] = {}

    def for_child(self, step: str) -> "Transcript":
        """The transcript of a step's child run, whose lines are interleaved with these."""
        inner = Transcript()
        inner.lines, inner._prefix = self.lines, f"{self._prefix}  {step} | "
        return inner

    def add_message(self, payload: m.Inbound) -> None:
        if line := self._message_line(payload):
            self.lines.append(printable(f"{self._prefix}> {line}", 400))

    def add_event(self, event: e.Event, at: float) -> None:
        if isinstance(event, e.MessageReceived):
            self.lines.append(printable(f"{self._prefix}> user wrote: {event.text}", 400))
        if line := self._call_line(event) or _step_line(event, at) or _run_line(event):
            indent = "" if isinstance(event, e.PlanAccepted | e.RunEnded) else "  "
            self.lines.append(printable(self._prefix + indent + line, 400))

    def _name(self, call: str) -> str:
        return self._calls.get(call, (call, call))[1]

    def _message_line(self, payload: m.Inbound) -> str | None:
        match payload:
            case m.Returned():
                return f"{self._name(payload.call)} returned {preview(payload.value, _PREVIEW)}"
            case m.Failed():
                failure = payload.failure
                outcome = {Code.TIMEOUT: "timed out", Code.LOST: "was lost"}.get(failure.code)
                return f"{self._name(payload.call)} {outcome or f'failed: {failure.message}'}"
            case m.Clarify():
                return f"{self._name(payload.call)} asked: {payload.text}"
            case m.Decided(intent=Answer() as answer) if payload.request in self._calls:
                return f"model offered {preview(answer.value, _PREVIEW)}"
            case m.Stumbled() if payload.request in self._calls:
                return f"model failed: {payload.message}"
            case m.ChildReport() if payload.outcome or not payload.standing:
                status = payload.outcome.status if payload.outcome else "is gone"
                return f"{self._name(payload.child)} {status}"
            case m.Decided():
                return f"planner {_intent_text(payload.intent)}"
            case m.Checked():
                return f"checks {'objected' if payload.objections else 'passed'}"
            case m.Stumbled():
                return f"planner or check failed: {payload.message}"
            case m.Verdict():
                return f"{payload.by} {'approved' if payload.approved else 'denied'} {payload.question}"
            case m.Reply():
                return f"{payload.by} answered {payload.question}: {preview(payload.value, _PREVIEW)}"
            case m.Submit() if payload.thread:
                return f"user wrote: {payload.goal}"
            case m.Cancel():
                return f"{payload.by} cancelled"
        return None

    def _call_line(self, event: e.Event) -> str | None:
        if isinstance(event, e.Dispatched):
            self._attempts[event.step] += not event.settle
            name = f"{event.step}#{'settle' if event.settle else self._attempts[event.step]}"
            self._calls[event.child or event.call] = event.step, name
            if event.child:
                return f"start {name}: app {event.pool.partition(':')[0]}"
            return f"call {name}: {event.pool.partition(':')[2]}"
        if isinstance(event, e.Filling):
            self._calls[event.request] = event.step, event.step
            return f"{'prompt' if event.prompt else 'fill'} {event.step}"
        if isinstance(event, e.Withdrawn):
            step, name = self._calls[event.call]
            self._attempts[step] -= 1
            return f"withdraw {name}"
        if isinstance(event, e.PlanAccepted):
            for each in event.steps:
                del self._attempts[each.id]
        return None


def _intent_text(intent: WireIntent) -> str:
    if isinstance(intent, Answer):
        return f"answered {preview(intent.value, _PREVIEW)}"
    if isinstance(intent, Ask):
        return f"asked: {intent.text}"
    if isinstance(intent, Unusable):
        return f"replied {preview(intent.text, _PREVIEW)}"
    if isinstance(intent, GiveUp):
        return f"gave up: {intent.reason}"
    return "proposed a plan" if isinstance(intent, Propose) else "said to continue"


def _seconds(span: float) -> str:
    return f"{round(span, 2):.12g}s"


def _step_line(event: e.Event, at: float) -> str | None:
    match event:
        case e.StepDelayed():
            return f"delay {event.step} by {_seconds(event.until - at)}"
        case e.StepSkipped():
            return f"skip {event.step}: {event.reason}"
        case e.WaitBegan():
            limit = "" if event.deadline is None else f", at most {_seconds(event.deadline - at)}"
            return f"wait in {event.step} for {preview(event.key, _PREVIEW)}{limit}"
        case e.StepHeld():
            until = "the plan is reviewed" if event.until == "plan_reviewed" else "an outcome is settled"
            return f"hold {event.step} until {until}"
        case e.Looking():
            return f"look at {preview(event.keys, _PREVIEW)} for {event.step}"
        case e.StepExpanded():
            kept = f", {len(event.reused)} kept" if event.reused else ""
            return f"expand {event.step}: {event.items} item{'s' * (event.items != 1)}{kept}"
        case e.Retrying():
            return f"retry {event.step} in {_seconds(event.at - at)}: {event.rule}"
        case e.FellBack():
            return f"fall back to {event.tool} in {event.step}: {event.rule}"
        case e.StepFailed():
            verb = "go on without" if event.tolerated else "fail"
            return f"{verb} {event.step} ({event.failure.code}): {event.rule}"
        case e.OutcomeUnknown():
            return f"the outcome of {event.step} is unknown"
        case e.FillFailed(retry_at=float(again)):
            return f"fill {event.step} again in {_seconds(again - at)}: {event.message}"
        case e.StepReused():
            return f"reuse {event.step}" + ("" if event.whole else f", items {sorted(event.items)}")
        case e.StepDropped():
            return f"drop {event.step}"
        case e.StepCancelled():
            return f"cancel {event.step}"
    return None


def _run_line(event: e.Event) -> str | None:
    match event:
        case e.PlanAccepted():
            parts = [f"{step.id}: {tool_of(step)}" for step in event.steps]
            parts += [f"drop {name}" for name in event.dropped]
            more = f", and {len(parts) - _MAX_STEPS} more" if len(parts) > _MAX_STEPS else ""
            return f"plan {event.version}   {', '.join(parts[:_MAX_STEPS]) or 'no new step'}{more}"
        case e.PlanRejected():
            return f"reject: {' '.join(map(str, event.problems))}"
        case e.Reconsidering():
            about = f" of {event.trigger.step}" if event.trigger.step else ""
            return f"consult the planner: {event.trigger.reason}{about}"
        case e.IntentOutdated():
            return "consult the planner again: more has happened"
        case e.QuestionAsked():
            question = event.question
            return f"ask {question.id} ({question.kind} of {question.step or 'the plan'}): {event.rule}"
        case e.QuestionClosed() if event.args or (event.how == "void" and event.by):
            return f"{event.question} {closing_text(event)}"
        case e.AwaitingBudget():
            return f"{event.step or 'the planner'} waits for budget: {event.rule}"
        case e.QuestionClosed() if event.how in ("expired", "void"):
            return f"{event.question} is {event.how}"
        case e.RunStopping():
            return f"stop ({event.error.code}): {event.rule}"
        case e.RunEnded():
            detail = event.error.message if event.error else preview(event.answer, _PREVIEW)
            return f"{event.status}: {detail}"
    return None
