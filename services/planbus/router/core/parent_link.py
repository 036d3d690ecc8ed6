"""A child's side: what it inherits from its parent, and what it reports back."""

from collections.abc import Sequence
from itertools import islice

import msgspec

from planbus.common.json_values import as_text
from planbus.router.core import allowances
from planbus.router.core.turn import Turn
from planbus.runs.children import Child
from planbus.runs.side_effects import describe_left_behind, left_behind
from planbus.runs.state import Run
from planbus.runs.views import outcome_of
from planbus_schemas import events as e
from planbus_schemas.messages import ChildReport, Parent, Submit
from planbus_schemas.outcomes import Closing, Standing
from planbus_schemas.tools import pool_of

#: A parent shows this many of one child's questions at a time, which bounds the size of a report.
MAX_RELAYED = 32


def submission_of(run: Run, child: Child) -> Submit:
    given, inherited = run.args(child.task, 0), run.submission
    goal, tools = given["goal"], inherited.tools
    return Submit(
        app=child.call.pool.partition(":")[0],
        effects=run.repeats.for_child(run, child.task),
        goal=as_text(goal),
        input=given["input"],
        principal=inherited.principal,
        limits=child.call.limits,
        # Qualified with the parent's app, since the child would read a bare name as one of its own tools.
        tools=None if tools is None else [pool_of(run.app, each) for each in tools],
        policy=inherited.policy,
        grant=inherited.grant,
        world=inherited.world,
        private=inherited.private,
        restored_from=run.restored_from,
        parent=Parent(
            run_id=run.id,
            step=child.call.step,
            depth=run.depth + 1,
            home=run.root_app,
            allowance=child.call.allowance,
        ),
    )


def report_if_changed(turn: Turn) -> None:
    """Each report is logged, so send only what the parent acts on. Counts go in steps of 1% of a limit."""
    run, last = turn.run, turn.run.reported
    if not (run.submission.parent and turn.events):
        return
    # Late results are assessed once the last is in, so that each does not cost a walk of the plan.
    is_final = run.end and not (last.status.ended and run.calls.in_flight)
    account, allowance = allowances.account(turn), run.usage.allowance
    now = Standing(
        number=last.number + 1,
        status=run.status_when(demanding=bool(account.demands)),
        stopping=run.stop is not None,
        cost=run.usage.spent,
        steps=run.usage.steps,
        calls=run.usage.calls,
        effects=left_behind(run) if is_final else last.effects,
        named=describe_left_behind(run) if is_final else last.named,
        fingerprints=run.repeats.for_parent(run) if is_final else last.fingerprints,
        account=account,
    )
    if (
        _significant(now) != _significant(last)
        or (allowance and allowance.recall and (now.calls, now.steps) != (last.calls, last.steps))
        or now.calls - last.calls >= min(max(turn.limits.calls // 100, 1), 100)
        or now.steps - last.steps >= max(turn.limits.steps // 100, 1)
        or any(isinstance(event, e.QuestionAsked | e.QuestionClosed) for event in turn.events)
    ):
        turn.emit(e.ParentTold(standing=now))


def _significant(standing: Standing) -> object:
    status = None if standing.status in ("planning", "running") else standing.status
    return status, standing.stopping, standing.cost, standing.effects, standing.account


def report(run: Run, events: Sequence[e.Event] = ()) -> ChildReport:
    closed = (event for event in events if isinstance(event, e.QuestionClosed))
    return ChildReport(
        child=run.id,
        standing=run.reported,
        questions=list(islice(run.questions.values(), MAX_RELAYED)),
        closed=[msgspec.convert(event, Closing, from_attributes=True) for event in closed],
        outcome=outcome_of(run) if run.end else None,
    )
