"""Finds a failure's root cause. The last error often is not it: a planner gives up on a broken tool."""

from collections import Counter

from planbus.common.text import abridged, preview
from planbus.insight.advice import RUN_ADVICE, STEP_ADVICE
from planbus.insight.critical_path import Family, critical_path
from planbus.insight.delays import slowest
from planbus.insight.findings import SUBMITTED_PLAN, Finding, brief, sentence
from planbus.insight.formatting import format_cost, format_duration, format_times
from planbus.insight.spans import Kind, Party
from planbus.insight.timeline import StepFailure, Timeline
from planbus.plans.references import BadReference
from planbus.runs.world_keys import REFUSED
from planbus_schemas.codes import LAYERS, Code, StepStatus
from planbus_schemas.events import RunStopping

_MAX_NAMED = 3
# These lie in the planner's layer with its model, whoever wrote the plan.
_OF_THE_MODEL = (Code.FILL_FAILED, Code.PROMPT_FAILED)


def root_cause(family: Family, run_id: str) -> Finding | None:
    """None unless the run has begun to stop."""
    timeline = family[run_id]
    run = timeline.run
    if run.stop is None:
        return None
    found = _explain_stop(family, timeline, run.stop)
    succeeded = (undo for undo in run.effects.undos if undo.status is StepStatus.SUCCEEDED)
    if undone := [f'"{undo.undoes.key}"' for undo in succeeded if undo.undoes]:
        found.evidence.append(f"Undone: {abridged(undone, _MAX_NAMED)}.")
    # The final error adds what a person must clean up: effects that remain, and undos that failed.
    if run.end and run.end.error and run.end.error != run.stop.error:
        added = run.end.error.message.removeprefix(f"{run.stop.error.message.rstrip('.')}.")
        found.evidence.append(f"Left behind: {brief(added, 1000)}.")
    return found


def _explain_stop(family: Family, timeline: Timeline, stop: RunStopping) -> Finding:
    error = stop.error
    if error.code is Code.CANCELLED and error.step is None:
        return _cancelled(timeline, stop)
    if stop.rule.startswith("limits.") and stop.rule != "limits.replans":
        return _over_budget(family, timeline, stop)
    if stop.rule.startswith("budgets["):
        return Finding(
            layer=Party.ROUTER,
            cause=Code.BUDGET_EXCEEDED.value,
            summary=brief(error.message, 1000),
            advice=f"See `planbus usage`. Retry the run once the budget resets, or raise `{stop.rule}`.",
            run_id=timeline.run.id,
            step=error.step,
        )
    if error.step and (failed := _latest(timeline, error.step)):
        found = _explain_step(family, timeline, failed)
        if error.code is Code.NO_PROGRESS:
            found.evidence.append("The planner kept offering the same call, so the router stopped the run.")
        return found
    # The failure that the planner had been asked to work around, if any.
    before = next(filter(None, (_latest(timeline, t.step) for t in timeline.unanswered if t.message)), None)
    if before and (error.code in (Code.GAVE_UP, Code.NO_PROGRESS) or stop.rule == "limits.replans"):
        found = _explain_step(family, timeline, before)
        how = "ran out of replans" if stop.rule == "limits.replans" else "found no way round it"
        found.evidence.append(f"The planner was told of it, and {how}.")
        return found
    return _explain_run(timeline, stop, before)


def _latest(timeline: Timeline, key: str | None) -> StepFailure | None:
    task = timeline.run.tasks.get(key or "")
    if task is None or task.failure is None:
        return None
    return next((each for each in reversed(timeline.failures) if each.task is task), None)


def _describe(failed: StepFailure) -> str:
    failure = failed.failure
    return f'"{failed.key}" ({failed.tool}) failed with {failure.code}: {brief(failure.message)}'


def _explain_step(family: Family, timeline: Timeline, last: StepFailure) -> Finding:
    own = [each for each in timeline.failures if each.task is last.task]
    # A fallback is only tried because the step's own tool has failed.
    first = next(each for each in reversed(own) if each.fallback_index == own[0].fallback_index)
    child = first.span.child if first.span else None
    if child and child in family and (found := root_cause(family, child)):
        found.evidence.append(
            f'That was in run {child}, which step "{first.key}" of {timeline.run.id} started.'
        )
    else:
        found = _finding_for(timeline, first)
        found.evidence += _circumstances(timeline, first)
    fallbacks = {each.fallback_index: each for each in own if each.fallback_index != first.fallback_index}
    found.evidence += [f"Then its fallback in {_describe(each)}." for each in fallbacks.values()]
    origin = next(each for each in timeline.failures if not each.task.tolerated or each.task is last.task)
    if origin.task.version < last.task.version and origin.task.failure and origin.tool != first.tool:
        found.evidence.append(f"The trouble began in plan v{origin.task.version}, where {_describe(origin)}.")
    return found


def _finding_for(timeline: Timeline, failed: StepFailure) -> Finding:
    failure, span = failed.failure, failed.span
    what, advice = STEP_ADVICE.get(failure.code, ("failed", ""))
    layer = Party(failure.layer or LAYERS[failure.code])
    if failure.code is Code.APPROVAL_EXPIRED:
        layer = Party.PERSON
    elif timeline.run.submission.world and REFUSED in failure.message:
        what = "waited in vain" if span and span.kind is Kind.WAIT else "was refused"
        layer = Party.PLANNER if span and span.kind is Kind.WAIT else layer
        advice = (
            "If the run should reach that key, add it to the `world` of its token, submission or trigger. "
            "If not, fix the plan or the tool that names it."
        )
    elif span and span.kind is Kind.WAIT:
        layer, what = Party.PERSON, "waited in vain"
        advice = "Look at whatever should write the fact, or give the step more time, or a fallback."
    elif failure.code is Code.CANCELLED and span and not span.child:
        layer = Party.EXECUTOR
    elif failure.code is Code.DENIED and failed.rule.removeprefix("optional (").startswith("denial"):
        layer, what = Party.PERSON, "was refused"
        advice = "Ask them why, and plan a call that they will approve."
    elif failure.code is Code.CONTRADICTION and failed.rule == "assumes":
        what = "rested on an assumption that did not hold"
        advice = (
            "See who changed the fact with `planbus world history KEY`, and have the planner allow for it."
        )
    elif failure.code is Code.UNAVAILABLE and span:
        phase = next(iter(timeline.children.get(span.id, [])), None)
        if phase and phase.kind is Kind.THROTTLE and "queue_seconds" in failure.message:
            layer, what = Party.ROUTER, f"was held back by the policy's `{phase.rule}` until it was too late"
            advice = "Raise that setting or `queue_seconds`, or plan fewer calls."
    in_plan = layer is Party.PLANNER and failure.code not in _OF_THE_MODEL and not (span and span.child)
    return Finding(
        layer=layer,
        cause=failure.code.value,
        summary=f'Step "{failed.key}" ({failed.tool}) {what}: {sentence(failure.message)}',
        advice=advice,
        run_id=timeline.run.id,
        step=failed.key,
        who=SUBMITTED_PLAN if in_plan and timeline.was_submitted(failed.task.version) else "",
    )


def _circumstances(timeline: Timeline, failed: StepFailure) -> list[str]:
    task, found = failed.task, []
    calls = [s for s in timeline.spans.values() if s.kind is Kind.ATTEMPT and s.name == failed.tool]
    bad = [span for span in calls if span.failed]
    if failed.span and failed.span.kind is Kind.ATTEMPT:
        codes = ", ".join(f"{n:,} {code}" for code, n in Counter(span.outcome for span in bad).items())
        worked = sum(span.outcome == "ok" for span in calls)
        agents = list(dict.fromkeys(span.agent for span in bad if span.agent))
        others = " and others" if len(agents) > _MAX_NAMED else ""
        where = f" on {', '.join(agents[:_MAX_NAMED])}{others}" if agents else ""
        rest = f"succeeded {format_times(worked)}" if worked else "never succeeded"
        if bad:
            found.append(
                f"In this run {failed.tool} failed {format_times(len(bad))} ({codes}){where}, and {rest}."
            )
        if failed.failure.code is Code.UNAVAILABLE:
            found.append(
                f"The call was queued for {format_duration(failed.span.until(0) - failed.span.start)}."
            )
    if task.step.args or task.step.fill:
        found.append(f"Plan v{task.version} gave it {_arguments(timeline, failed)}.")
    if failed.failure.code is Code.CONTRADICTION and task.took_effect:
        found.append(f"The call itself succeeded, and returned {preview(task.value, 200)}.")
    if failed.failure.code in (Code.INVALID_ARGUMENTS, Code.BAD_REFERENCE):
        for source in [each for each in task.inputs.values() if each.tolerated and each.failure][:_MAX_NAMED]:
            if cause := _latest(timeline, source.key):
                found.append(f"The plan does not allow for a null from an optional step: {_describe(cause)}.")
    return found


def _arguments(timeline: Timeline, failed: StepFailure) -> str:
    task = failed.task
    try:
        # Arguments that were too large are not built a second time.
        if not task.unmet and failed.failure.code is not Code.TOO_LARGE:
            args = (
                timeline.run.resolve(task.step.args, task) if task.fallback_index else timeline.run.args(task)
            )
            return preview(args, 200)
    except BadReference:
        pass
    return preview(task.step.args, 200)


def _explain_run(timeline: Timeline, stop: RunStopping, before: StepFailure | None) -> Finding:
    run, error = timeline.run, stop.error
    layer, advice, evidence = Party(error.layer), RUN_ADVICE.get(error.code, ""), []
    if stop.rule == "limits.replans":
        layer = Party.PLANNER
        evidence.append(f"It had made {run.version} versions of the plan, and no failure forced another.")
        advice = "Have the planner keep to a plan, or raise `limits.replans` if the job takes that many."
    elif error.code is Code.INVALID_PLAN and run.planning.planned:
        advice = (
            "Have the planner fix what `state.triggers` lists. For a model, add instructions or examples."
        )
    elif error.code is Code.INVALID_PLAN:
        evidence.append("The plan came with the submission, and no planner was asked.")
    if error.code is Code.INVALID_PLAN and "there is no tool" in error.message:
        advice += " If the tool does exist, no executor has registered it: see `planbus tools`."
    consults = [span for span in timeline.spans.values() if span.kind in (Kind.CONSULT, Kind.CHECK)]
    if faulty := [span for span in consults if span.failed and span.outcome != Code.GAVE_UP]:
        agent = f", the last on {faulty[-1].agent}" if faulty[-1].agent else ""
        evidence.append(f"{len(faulty)} of {len(consults)} consultations failed or were rejected{agent}.")
    if before:
        evidence.append(f"It had been consulted because {_describe(before)}.")
    elif tolerated := [each for each in timeline.failures if each.task.tolerated]:
        evidence.append(f"Earlier, the optional step {_describe(tolerated[-1])}.")
    elif not (run.calls.dispatched or run.history_lost):
        evidence.append("No tool was called.")
    summary = sentence(error.message, 1000)
    if error.code is Code.INVALID_PLAN and not run.planning.planned:
        summary = f"The plan was rejected: {summary}"
    in_plan = error.code in (Code.INVALID_PLAN, Code.BAD_REFERENCE) and not run.planning.planned
    return Finding(
        layer=layer,
        cause=error.code.value,
        summary=summary,
        evidence=evidence,
        advice=advice,
        run_id=run.id,
        who=SUBMITTED_PLAN if in_plan else "",
    )


def _cancelled(timeline: Timeline, stop: RunStopping) -> Finding:
    parent = timeline.run.submission.parent
    by_parent = parent is not None and f"run {parent.run_id}" in stop.error.message
    asked = stop.rule == "cancel" and not by_parent
    advice = "Run `planbus explain` on its parent." if by_parent else ""
    return Finding(
        layer=Party.PERSON if asked else Party.ROUTER,
        cause=Code.CANCELLED.value,
        summary=sentence(stop.error.message),
        advice="If it was cancelled for being slow, see where the time went." if asked else advice,
        run_id=timeline.run.id,
    )


def _over_budget(family: Family, timeline: Timeline, stop: RunStopping) -> Finding:
    """An exceeded limit is blamed on the router, unless something else used it up."""
    run, limit = timeline.run, stop.rule.removeprefix("limits.")
    facts = f"{brief(stop.error.message.partition('. Raise that limit')[0])}."
    found = Finding(
        layer=Party.ROUTER,
        cause=Code.BUDGET_EXCEEDED.value,
        summary=facts,
        advice=f"Raise `{stop.rule}` in the policy and the submission, or plan less.",
        run_id=run.id,
        step=stop.error.step,
    )
    if limit == "seconds":
        path = [part for part in critical_path(family, run.id, 0) if part.start < timeline.stopped_at]
        slow, portion = slowest(family, run.id, path)
        if slow and portion > 0.5:
            slow.summary = f"The run ran out of time. {slow.summary}"
            return slow
    elif limit == "calls":
        wasted = [each for each in timeline.failures if each.span and each.span.kind is Kind.ATTEMPT]
        if (count := len({each.span.id for each in wasted if each.span})) * 2 > run.usage.calls:
            found = _explain_step(family, timeline, wasted[-1])
            found.evidence.append(f"Failed calls used up {count:,} of the run's {run.usage.calls:,}.")
    elif limit in ("usd", "tokens"):
        costliest = sorted(timeline.costs.items(), key=lambda each: -getattr(each[1], limit))
        found.evidence += [
            f"""{f'Step "{step}"' if step else "The planner"} spent {format_cost(cost)}."""
            for step, cost in costliest[:_MAX_NAMED]
        ]
    return found
