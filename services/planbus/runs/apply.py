"""`apply`: which handler each event goes to. Handlers decide nothing, so no policy can alter the past."""

from typing import assert_never

from planbus.runs import revisions, schedule, steps
from planbus.runs.questions import OpenQuestion
from planbus.runs.state import Run
from planbus.runs.transitions import Move, next_phase
from planbus_schemas import events as e


def replay(run: Run, record: e.Record) -> None:
    run.trace_id = record.trace_id
    for event in record.events:
        apply(run, event, record.at)


def apply(run: Run, event: e.Event, at: float) -> None:
    run.phase = next_phase(run.phase, type(event))
    # Cases are tried in order, so the events of every call come first, and then those of every run.
    match event:
        case e.Dispatched():
            steps.on_dispatched(run, event, at)
        case e.StepSucceeded():
            steps.on_succeeded(run, event)
        case e.Worked():
            pass  # Only readers of the log use it.
        case e.TimerSet():
            run.timer_at = event.at
        case e.RunStarted():
            run.on_started(event, at)
        case e.PlanAccepted():
            revisions.on_accepted(run, event)
        case e.RunEnded():
            run.end = event
        case e.Spent():
            run.usage.on_spent(event)

        case e.Reconsidering():
            run.planning.triggers.append(event.trigger)
        case e.Consulted():
            run.planning.on_consulted(run, event, at)
        case e.ConsultFailed():
            run.planning.on_consult_failed(event)
        case e.IntentOutdated():
            run.planning.close_request()
        case e.PlanProposed():
            run.planning.on_proposed(event, at)
        case e.PlanRejected():
            run.planning.on_rejected(run, event)
        case e.Continued():
            run.planning.finish(run)
        case e.Concluded():
            revisions.on_concluded(run, event)

        case e.StepExpanded():
            revisions.on_expanded(run, event)
        case e.StepDelayed():
            steps.on_delayed(run, event)
        case e.StepWoke():
            schedule.move(run, task := run.tasks[event.step], Move.WAKE)
            schedule.make_ready(run, task)
        case e.StepHeld():
            steps.on_held(run, event)
        case e.Looking():
            steps.on_fact_read(run, event)
        case e.FactsSeen():
            steps.on_facts_seen(run, event)
        case e.Retrying():
            steps.on_retrying(run, event, at)
        case e.FellBack():
            steps.on_fell_back(run, event)
        case e.StepFailed():
            steps.on_failed(run, event)
        case e.OutcomeUnknown():
            steps.on_unknown(run, event, at)
        case e.StepCancelled():
            steps.on_cancelled(run, event)
        case e.UndoBegan():
            steps.on_undo_began(run, event)

        case e.Withdrawing():
            run.calls.on_withdrawing(event)
        case e.Withdrawn():
            steps.on_withdrawn(run, event)
        case e.FoundStarted():
            run.calls.on_found_started(event)
        case e.SettleFailed():
            if sent := run.tasks[event.step].in_flight:
                run.calls.remove_in_flight(sent)
        case e.LateResult():
            run.effects.on_late_result(event.result)

        case e.QuestionAsked():
            run.questions.on_asked(run, run.planning, event)
        case e.QuestionClosed():
            run.questions.on_closed(run, run.planning, event)
        case e.WordPassed():
            run.waits.set_needs_person(run.waits.of(OpenQuestion)[event.word.question], False)
        case e.Filling():
            run.fills.on_filling(run, event, at)
        case e.Filled():
            run.fills.on_filled(run, event)
        case e.FillFailed():
            run.fills.on_failed(run, event)

        case e.ChildHeard():
            steps.on_child_report(run, event)
        case e.ChildrenSought():
            run.children.on_polled(run.waits, event, at)
        case e.AllowanceGiven():
            run.children.on_allowance_given(run.waits, event)
        case e.AllowanceReceived():
            run.usage.receive(event.allowance)
        case e.ParentTold():
            run.reported = event.standing
        case e.Forked():
            run.fork.on_forked(run.planning, event)
        case e.StepReused():
            run.fork.on_step_reused(run, event)

        case e.RunStopping():
            run.on_stopping(event)
        case e.RunDeleted():
            run.on_deleted(event)
        case e.RunRestored():
            run.on_restored(event)
        case e.RunHosted():
            run.on_hosted(event)
        case _:
            assert_never(event)
