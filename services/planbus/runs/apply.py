"""`apply`: which handler each event goes to. Handlers decide nothing, so replays ignore the policy."""

from collections.abc import Callable
from typing import Any, TypeVar, assert_never

from planbus.runs import revisions, steps
from planbus.runs.state import Run
from planbus.runs.transitions import next_phase
from planbus_schemas import events as e

E = TypeVar("E", bound=e.Event)
_Handler = Callable[[Run, E, float], object]
# A `match` tries its cases one by one, which would slow a replay by half. So it runs once for each type.
_handlers: dict[type, _Handler[Any]] = {}


def replay(run: Run, record: e.Record) -> None:
    run.trace_id = record.trace_id
    for event in record.events:
        apply(run, event, record.at)


def apply(run: Run, event: e.Event, at: float) -> None:
    run.phase = next_phase(run.phase, kind := type(event))
    if (handler := _handlers.get(kind)) is None:
        handler = _handlers[kind] = _handler_for(event)
    handler(run, event, at)


def _on(event: E, handler: _Handler[E]) -> _Handler[Any]:
    """Has mypy check the handler against the type of the event."""
    return handler


def _handler_for(event: e.Event) -> _Handler[Any]:
    match event:
        case e.Dispatched():
            return _on(event, steps.on_dispatched)
        case e.StepSucceeded():
            return _on(event, lambda run, event, at: steps.on_succeeded(run, event))
        case e.Worked():
            return _on(event, lambda run, event, at: None)  # Only readers of the log use it.
        case e.TimerSet():
            return _on(event, lambda run, event, at: run.on_timer_set(event))
        case e.RunStarted():
            return _on(event, lambda run, event, at: run.on_started(event, at))
        case e.PlanAccepted():
            return _on(event, lambda run, event, at: revisions.on_accepted(run, event))
        case e.RunEnded():
            return _on(event, lambda run, event, at: run.on_ended(event))
        case e.Spent():
            return _on(event, lambda run, event, at: run.usage.on_spent(event, at))
        case e.AwaitingBudget():
            return _on(event, lambda run, event, at: run.usage.on_awaiting(event, at))

        case e.Reconsidering():
            return _on(event, lambda run, event, at: run.planning.triggers.append(event.trigger))
        case e.MessageReceived():
            return _on(event, lambda run, event, at: run.planning.on_message(event))
        case e.Consulted():
            return _on(event, lambda run, event, at: run.planning.on_consulted(run, event, at))
        case e.ConsultFailed():
            return _on(event, lambda run, event, at: run.planning.on_consult_failed(event))
        case e.IntentOutdated():
            return _on(event, lambda run, event, at: run.planning.close_request())
        case e.PlanProposed():
            return _on(event, lambda run, event, at: run.planning.on_proposed(event, at))
        case e.PlanRejected():
            return _on(event, lambda run, event, at: run.planning.on_rejected(run, event))
        case e.Checkpointed():
            return _on(event, lambda run, event, at: run.planning.add_checkpoint(event.checkpoint))
        case e.Continued():
            return _on(event, lambda run, event, at: run.planning.on_continued(run, event))
        case e.Concluded():
            return _on(event, lambda run, event, at: revisions.on_concluded(run, event))

        case e.StepExpanded():
            return _on(event, lambda run, event, at: revisions.on_expanded(run, event))
        case e.StepSkipped():
            return _on(event, lambda run, event, at: steps.on_skipped(run, event))
        case e.WaitBegan():
            return _on(event, lambda run, event, at: steps.on_wait_began(run, event))
        case e.WaitChecked():
            return _on(event, lambda run, event, at: run.fact_waits.on_checked(run.waits, event))
        case e.WaitDue():
            return _on(event, steps.on_wait_due)
        case e.Unwatched():
            return _on(event, lambda run, event, at: run.fact_waits.on_unwatched())
        case e.StepDelayed():
            return _on(event, lambda run, event, at: steps.on_delayed(run, event))
        case e.StepWoke():
            return _on(event, lambda run, event, at: steps.on_woke(run, event))
        case e.StepHeld():
            return _on(event, lambda run, event, at: steps.on_held(run, event))
        case e.Looking():
            return _on(event, lambda run, event, at: steps.on_fact_read(run, event))
        case e.FactsSeen():
            return _on(event, lambda run, event, at: steps.on_facts_seen(run, event))
        case e.Retrying():
            return _on(event, steps.on_retrying)
        case e.FellBack():
            return _on(event, lambda run, event, at: steps.on_fell_back(run, event))
        case e.StepFailed():
            return _on(event, lambda run, event, at: steps.on_failed(run, event))
        case e.OutcomeUnknown():
            return _on(event, steps.on_unknown)
        case e.StepDropped():
            return _on(event, lambda run, event, at: steps.on_dropped(run, event))
        case e.StepCancelled():
            return _on(event, lambda run, event, at: steps.on_cancelled(run, event))
        case e.UndoBegan():
            return _on(event, lambda run, event, at: steps.on_undo_began(run, event))

        case e.Probing():
            return _on(event, lambda run, event, at: run.calls.on_probing(event, at))
        case e.Withdrawing():
            return _on(event, lambda run, event, at: run.calls.on_withdrawing(event))
        case e.Withdrawn():
            return _on(event, lambda run, event, at: steps.on_withdrawn(run, event))
        case e.FoundStarted():
            return _on(event, lambda run, event, at: run.calls.on_found_started(event))
        case e.SettleFailed():
            return _on(event, lambda run, event, at: steps.on_settle_failed(run, event))
        case e.LateResult():
            return _on(event, lambda run, event, at: run.effects.on_late_result(event.result))

        case e.QuestionAsked():
            return _on(event, lambda run, event, at: run.questions.on_asked(run, run.planning, event, at))
        case e.QuestionClosed():
            return _on(event, lambda run, event, at: run.questions.on_closed(run, run.planning, event))
        case e.WordPassed():
            return _on(event, lambda run, event, at: run.questions.on_forwarded(run, event))
        case e.Filling():
            return _on(event, lambda run, event, at: run.fills.on_filling(run, event, at))
        case e.Filled():
            return _on(event, lambda run, event, at: run.fills.on_filled(run, event))
        case e.FillFailed():
            return _on(event, lambda run, event, at: run.fills.on_failed(run, event))

        case e.ChildHeard():
            return _on(event, lambda run, event, at: steps.on_child_report(run, event))
        case e.ChildrenSought():
            return _on(event, lambda run, event, at: run.children.on_polled(run.waits, event, at))
        case e.AllowanceGiven():
            return _on(event, lambda run, event, at: run.children.on_allowance_given(run.waits, event))
        case e.AllowanceReceived():
            return _on(event, lambda run, event, at: run.usage.receive(event.allowance))
        case e.ParentTold():
            return _on(event, lambda run, event, at: run.on_reported(event))
        case e.Forked():
            return _on(event, lambda run, event, at: run.fork.on_forked(run.planning, event))
        case e.StepReused():
            return _on(event, lambda run, event, at: run.fork.on_step_reused(run, event))

        case e.RunStopping():
            return _on(event, lambda run, event, at: run.on_stopping(event))
        case e.RunDeleted():
            return _on(event, lambda run, event, at: run.on_deleted(event))
        case e.RunRestored():
            return _on(event, lambda run, event, at: run.on_restored(event))
        case e.RunHosted():
            return _on(event, lambda run, event, at: run.on_hosted(event))
        case _:
            assert_never(event)
