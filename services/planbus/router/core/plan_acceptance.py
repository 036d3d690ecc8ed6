"""Takes a plan or a revision through validation and the app's checks, to acceptance or rejection."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from planbus.common.json_values import json_copy
from planbus.plans.context import ValidationContext
from planbus.plans.fields import unchanged
from planbus.plans.parse import parse_plan
from planbus.plans.references import dependencies, roots
from planbus.plans.validate import validate
from planbus.router.core import budget, messages, repeats
from planbus.router.core.interrupts import reconsider, stop
from planbus.router.core.turn import Turn
from planbus.runs.fills import Fill
from planbus.runs.forks.cut import cut
from planbus.runs.past import PastSteps
from planbus.runs.questions import OpenQuestion
from planbus.runs.state import Run
from planbus.runs.tasks import InFlightCall, Task
from planbus_schemas import events as e
from planbus_schemas.codes import Code, Reason, RunStatus, StepStatus
from planbus_schemas.errors import BadInput
from planbus_schemas.events import Record
from planbus_schemas.intents import Propose, Trigger, WireIntent
from planbus_schemas.outcomes import SideEffect
from planbus_schemas.plans import Plan, Problem, Step
from planbus_schemas.tools import CHECK, FILL, PLANNER, ToolSpec, planning_apps, typed_apps

#: How long a run's first plan waits for a tool, or its goal for a planner, to be registered.
GRACE_SECONDS = 3.0
RECHECK_SECONDS = 0.25
_MAY_APPEAR = {"unknown_tool", "unknown_app", "no_model"}
# The largest rejected intent that the log keeps, for the planner or the submitter to repair.
_KEPT_BYTES = 64 << 10


class _Tools(Mapping[str, ToolSpec]):
    """The pools that a step may call: all but those of planners and the like."""

    def __init__(self, pools: Mapping[str, ToolSpec]) -> None:
        self._pools = pools

    def __getitem__(self, pool: str) -> ToolSpec:
        if ":@" in pool:
            raise KeyError(pool)
        return self._pools[pool]

    def __iter__(self) -> Iterator[str]:
        return (pool for pool in self._pools if ":@" not in pool)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def consider(turn: Turn, data: Any, *, checked: bool = False) -> None:
    run = turn.run
    plan, problems = parse_plan(data, turn.limits)
    well_formed = not problems
    if plan is not None:
        problems += validate(plan, _validation_context(turn, plan))
        problems += _cut_short(run, plan) + messages.problems_with_dropped(run, plan)
        if not problems and (run.repeats.made or run.repeats.followed):
            problems += repeats.problems(turn, _fresh(run, plan))
    since = run.planning.proposed_at if run.planning.proposal else turn.now
    first = not run.version and not run.planning.rejections
    if problems and first and turn.now < since + GRACE_SECONDS and {p.kind for p in problems} <= _MAY_APPEAR:
        _propose(turn, data)
        turn.check_at(turn.now + RECHECK_SECONDS)
    elif problems or plan is None:
        reject(turn, problems, Propose(data), well_formed=well_formed)
    elif not checked and turn.app_has(CHECK):
        _propose(turn, data)
        if budget.affords(turn, CHECK):
            consult(turn, CHECK)
    elif run.submission.plan_only:
        _end_with_plan(turn, plan)
    else:
        _accept(turn, plan)


def _propose(turn: Turn, data: Any) -> None:
    if not turn.run.planning.proposal or turn.run.planning.consult:
        turn.emit(e.PlanProposed(plan=data))


def consult(turn: Turn, whom: str) -> None:
    run = turn.run
    turn.emit(
        e.Consulted(
            request=f"{run.nonce}-p{run.planning.consults + 1}",
            pool=f"{run.app}:{whom}",
            model=turn.setting("planning_model")[0] if whom == PLANNER else None,
            allowed=turn.setting("allowed_tools")[0],
            deepest=run.depth >= turn.limits.depth,
            needs_price=turn.needs_price,
            ahead=run.submission.plan_only or turn.setting("review_plan")[0],
        )
    )
    turn.check_at(turn.now + turn.setting("unavailable_after")[0])


def _validation_context(turn: Turn, plan: Plan) -> ValidationContext:
    run, pools = turn.run, turn.env.pools
    # A namespace may have thousands of pools, and only a step that starts a child run needs a look at all.
    has_children = any(step.app is not None for step in plan.steps)
    narrowed = run.submission.tools is not None or turn.setting("allowed_tools")[0] is not None
    return ValidationContext(
        app=run.app,
        tools=_Tools(pools),
        input=run.submission.input,
        limits=turn.limits,
        allowed=turn.allows if narrowed else None,
        past=PastSteps(run),
        succeeded_pools=run.calls.succeeded_pools,
        steps_used=run.usage.steps,
        spent=run.usage.spent,
        elapsed=turn.now - run.started_at,
        apps=[app for app in planning_apps(pools) if turn.app_has(PLANNER, app)] if has_children else None,
        inputs=typed_apps(pools) if has_children else {},
        depth=run.depth,
        can_fill=turn.app_has(FILL) or any(each.fill_model for each in (turn.policy, *turn.policy.rules)),
    )


def _cut_short(run: Run, plan: Plan) -> list[Problem]:
    """A `for_each` that a revision leaves out loses its remaining items, so it will have no result."""
    running = (task for task in run.unfinished.values() if task.status is StepStatus.RUNNING)
    fans = {task.key: task.fan_out for task in running if task.fan_out}
    if not fans:
        return []
    listed = {step.id for step in plan.steps}
    cut = {key: None for key, fan in fans.items() if not fan.complete and (fan.halted or key not in listed)}
    message = (
        "its remaining items have been withdrawn, and others are still under way. "
        "Leave it out, or use a new id for the items that are left."
    )
    problems = [Problem("cut_short", message, key) for key in cut if key in listed and run.tasks[key].started]
    needs = [(step.id, dependencies(step)) for step in plan.steps] + [(None, roots(plan.answer))]
    message = (
        "has items left, and a plan that leaves it out withdraws them. "
        "Keep that step in every version, or do not refer to it."
    )
    for step_id, keys in needs:
        problems += [Problem("cut_short", f'"{key}" {message}', step_id) for key in keys if key in cut]
    return problems


def reject(turn: Turn, problems: list[Problem], intent: WireIntent, *, well_formed: bool = False) -> None:
    """A submitted plan is kept only if it is `well_formed`, or its secrets could not be found and masked."""
    run = turn.run
    keep = (run.planning.planned or well_formed) and len(msgspec.json.encode(intent)) <= _KEPT_BYTES
    turn.emit(e.PlanRejected(problems=problems, intent=msgspec.to_builtins(intent) if keep else None))
    repairs, rule = turn.setting("repairs")
    listing = "\n".join(map(str, problems))
    if not run.planning.planned:
        stop(turn, Code.INVALID_PLAN, listing, "validation")
    elif run.planning.rejections > repairs:
        message = f"The planner was turned down {run.planning.rejections} times in a row:\n{listing}"
        stop(turn, Code.INVALID_PLAN, message, rule)


def _end_with_plan(turn: Turn, plan: Plan) -> None:
    """A run that was only to plan ends with the plan as its answer, and never holds a step."""
    goal = plan.goal or turn.run.submission.goal
    turn.emit(e.Concluded(answer=msgspec.to_builtins(msgspec.structs.replace(plan, goal=goal))))
    turn.emit(e.RunEnded(status=RunStatus.SUCCEEDED, answer=turn.run.planning.conclusion[0], planned=True))


def _fresh(run: Run, plan: Plan) -> dict[str, Step]:
    """The steps that the plan adds or redefines."""
    return {step.id: step for step in plan.steps if not run.tasks or not _keeps(run.tasks.get(step.id), step)}


def _accept(turn: Turn, plan: Plan) -> None:
    run = turn.run
    fresh = _fresh(run, plan)
    listed = {step.id: step for step in plan.steps}
    redefined = list(fresh) if run.tasks else []
    while redefined:
        # A failed optional step or a skipped one is redefined, so what has not started waits for its result.
        old = run.tasks.get(redefined.pop())
        for each in old.dependents if old and old.released else ():
            key = each.key
            # A `for_each` can succeed without starting anything.
            is_open = not each.started and each.status is not StepStatus.SUCCEEDED
            if is_open and key in listed and key not in fresh and run.tasks.get(key) is each:
                fresh[key] = listed[key]
                redefined.append(key)
    if not fresh and plan.answer is None and run.planning.has_trigger(Reason.FINISHED):
        message = (
            "No progress: every step is done, and the planner's new plan has no new step and no answer. "
            'Have it return Answer(...) when state.reason is "finished".'
        )
        stop(turn, Code.NO_PROGRESS, message, "nothing new")
        return
    for_message = run.planning.has_trigger(Reason.MESSAGE)
    turn.emit(
        e.PlanAccepted(
            version=run.version + 1,
            steps=list(fresh.values()),
            dropped=[step_id for step_id in run.listed if step_id not in listed],
            kept=[step_id for step_id in listed if step_id not in run.listed and step_id not in fresh],
            goal=plan.goal,
            answer=plan.answer,
        )
    )
    if run.version > 1:
        cancel_dropped(turn, for_message=for_message)
    elif run.fork.event and turn.has_planner:
        for trigger in run.fork.event.unseen:
            reconsider(turn, trigger, "the source's planner had not seen it")


def _keeps(task: Task | None, step: Step) -> bool:
    if task is None or not unchanged(task.step, step):
        return False
    if step.fill and step.why != task.step.why and not task.started:
        # The model fills the arguments from the step's `why`.
        return False
    is_optional = task.tolerated and not task.dropped
    return is_optional or task.status not in (StepStatus.FAILED, StepStatus.CANCELLED)


def cancel_dropped(turn: Turn, *, for_message: bool) -> None:
    """After a revision or an answer, void the questions of dropped steps and withdraw their items' calls."""
    run = turn.run
    turn.void(run.questions.plan_review)
    for wait in list(run.waits.of(OpenQuestion).values()):
        if wait.task and wait.task.status is StepStatus.CANCELLED:
            turn.void(wait.name)

    def unwanted(sent: InFlightCall) -> bool:
        fan = sent.task.root.fan_out
        return bool(fan and fan.halted and sent.task.attempts == 1)

    turn.withdraw_queued(unwanted, "revised")
    for fill in list(run.waits.of(Fill).values()):
        if fill.event.prompt and (fan := fill.task.root.fan_out) and fan.halted:
            turn.emit(e.StepCancelled(step=fill.task.key))
    if for_message:
        messages.drop_unwanted(turn)


def begin_fork(
    turn: Turn, source: Sequence[Record], others: Sequence[SideEffect], data: Any, *, others_live: bool
) -> None:
    """The shell brings the source's log. All that the fork keeps is copied, so it outlives its source."""
    submission, edited = turn.run.submission, None
    if data is not None:
        edited, problems = parse_plan(data, turn.limits)
        if problems:
            reject(turn, problems, Propose(data))
            return
    try:
        made = cut(source, submission, edited, others)
        if made.plan is None and not submission.goal:
            raise BadInput("The source never had a valid plan, and has no goal. Give the fork a plan.")
    except BadInput as error:
        stop(turn, Code.INVALID_SUBMISSION, str(error), "validation")
        return
    made.forked.source_live |= others_live
    turn.emit(made.forked)
    for event in made.reused:
        turn.emit(event)
    if made.plan is None:
        reconsider(turn, Trigger(Reason.START), "the fork keeps no plan")
    else:
        consider(turn, json_copy(made.plan))
