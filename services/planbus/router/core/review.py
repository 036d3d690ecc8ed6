"""Review: whether a call goes through, is denied, or waits for an approval of its exact arguments."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec

from planbus.common.json_values import digest, same
from planbus.common.jsonschema.defaults import effective_args
from planbus.common.text import listing
from planbus.plans.references import BadReference, roots
from planbus.policy.rule import RuleInput
from planbus.router.core import conditions, step_outcomes
from planbus.router.core.turn import Turn
from planbus.runs.approvals import Approval
from planbus.runs.side_effects import FATES, call_digest, name_of
from planbus.runs.tasks import UNSTARTED, Task, step_id_of
from planbus.runs.verdicts import Approvers
from planbus_schemas import events as e
from planbus_schemas.codes import Code, QuestionKind
from planbus_schemas.names import USER, principal_value
from planbus_schemas.outcomes import Failure, Question, Reviewed, SideEffect
from planbus_schemas.tools import ToolSpec, among, is_stricter

_MAX_ITEMS_LISTED = 1000
# Each listed call is hashed, and all in one turn.
_MAX_LISTED_BYTES = 32 << 20
_SOURCE_LIVE = "its source or another fork had not ended"


def approval_of(turn: Turn, task: Task, spec: ToolSpec, args: dict[str, Any]) -> Approval | None:
    if not task.root.review.approvals:
        return None
    approval = task.root.review.approvals.get(_digest(task, spec, args))
    return approval if approval and (approval.until is None or turn.now <= approval.until) else None


def _digest(task: Task, spec: ToolSpec, args: dict[str, Any]) -> str:
    return digest([task.key, task.fallback_index, spec.pool, args])


def review(turn: Turn, task: Task, call: RuleInput) -> str | None:
    """The rule that lets the call go now. With None, the task has been denied or is waiting."""
    spec, args = call.tool, call.args
    assert spec is not None and args is not None
    # Starting a child run changes nothing by itself. Each of the child's own calls is reviewed there.
    is_child = task.kind == "child"
    verdict, rule = ("allow", "default review") if is_child else turn.policy.setting("review", call)
    allowed, list_rule = turn.setting("allowed_tools")
    # The list may have changed since the plan was accepted.
    if task.kind == "tool" and not among(turn.run.app, spec.pool, allowed):
        verdict, rule = "deny", list_rule
    if verdict == "deny":
        failure = Failure(Code.DENIED, f"the policy denies this call ({rule})")
        step_outcomes.tolerate(turn, task, failure, rule)
        return None
    approval = approval_of(turn, task, spec, args)
    outdated = approval and approval.defaults and approval.defaults != effective_args(spec.args, args).digest
    if approval and not outdated:
        if not is_stricter(spec, approval.effect, approval.idempotent):
            return "approval"
        message = (
            f"the tool changed after it was approved: it was {_kind(approval)}, and is now {_kind(spec)}. "
            "Plan the step again to have it reviewed as it is"
        )
        step_outcomes.fall_back(turn, task, Failure(Code.TOOL_CHANGED, message))
        return None
    if outdated:
        verdict, rule = "ask", "the tool's defaults have changed"
    elif spec.effect != "read" and not (task.root.review.plan_approved or task.undoes or is_child):
        review_plan, plan_rule = turn.setting("review_plan")
        if review_plan and task.fallback_index:
            # No review of a plan lists fallbacks, and this one's step may have been only a read.
            verdict, rule = "ask", plan_rule
        elif review_plan:
            _ask_about_plan(turn, plan_rule)
            turn.emit(e.StepHeld(step=task.key, until="plan_reviewed"))
            return None
    elif task.root.review.plan_approved and _has_own_approvers(turn, spec, args):
        verdict, rule = "ask", turn.setting("review_plan")[1]
    stale = _outdated_by_correction(turn, task, args)
    if stale:
        verdict, rule = "ask", "the call that it undoes was corrected"
    if earlier := _repeated(turn, task, spec, args):
        verdict, rule = "ask", "it repeats a side effect"
    elif (forked := turn.run.fork.event) and forked.source_live and spec.effect != "read" and not task.undoes:
        verdict, rule = "ask", _SOURCE_LIVE
    if verdict == "allow":
        return rule
    if refusal := turn.policy.approvers_refusal(call):
        step_outcomes.tolerate(turn, task, Failure(Code.DENIED, refusal.message), refusal.rule)
        return None
    why = f" Reason: {task.step.why}" if task.step.why else ""
    if earlier:
        fate = FATES[earlier.fate] + (f" ({'; '.join(earlier.within)})" if earlier.within else "")
        why = f' It repeats step "{earlier.step}" of run {earlier.run_id}, which {fate}.{why}'
    elif rule == _SOURCE_LIVE:
        source = "This fork's source, or another fork of it,"
        why = f" {source} was still at work, and may make the same call.{why}"
    if outdated:
        why = f" The tool's defaults have changed since it was last approved.{why}"
    if stale:
        why = f" It has the value of {listing(stale)} from before an approver corrected that call.{why}"
    entry, who = reviewed(task, spec, args, resolved=True), approvers(turn, call)
    what = f'the child run of app "{spec.app}"' if is_child else f"the {spec.effect} call to {task.tool}"
    turn.ask(
        QuestionKind.APPROVAL,
        f'Approve {what} in step "{task.key}"?{why}',
        rule,
        step=task.key,
        tool=task.tool,
        args=entry.args,
        effect=spec.effect,
        calls=[entry],
        expires_at=expiry(turn, turn.policy.setting("approval_expires", call)[0]),
        approvers=who.names,
        requester=who.requester,
    )
    return None


def approvers(turn: Turn, call: RuleInput) -> Approvers:
    """Who may approve the call or, if it names no tool, the plan."""
    may_self_approve = turn.policy.setting("self_approval", call)[0]
    requester = None if may_self_approve else principal_value(call.principal, USER) or None
    return Approvers(turn.policy.setting("approvers", call)[0], requester)


def _outdated_by_correction(turn: Turn, undo: Task, args: dict[str, Any]) -> list[str]:
    """The corrected arguments of the undone call whose planned values the undo still has."""
    if not ((done := undo.undoes) and done.correction):
        return []
    planned = turn.args_of(replace(done, corrections={})) or {}
    return [
        name
        for name, value in done.correction.items()
        if name in planned and not same(planned[name], value) and _contains(args, planned[name])
    ]


def _contains(value: Any, part: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return same(value, part) or any(_contains(each, part) for each in inner)


def _repeated(turn: Turn, task: Task, spec: ToolSpec, args: dict[str, Any]) -> SideEffect | None:
    """What the very same call did before a fork, or what this step did before."""
    done = turn.run.fork.effects
    if not done or spec.effect == "read" or task.undoes:
        return None
    return done.get(call_digest(spec.pool, args)) or done.get(name_of(spec.pool, args)) or done.get(task.key)


def _kind(tool: ToolSpec | Approval) -> str:
    return f"{tool.effect} and {'' if tool.idempotent else 'not '}idempotent"


def expiry(turn: Turn, seconds: float | None) -> float | None:
    return None if seconds is None else turn.now + seconds


def reviewed(task: Task, spec: ToolSpec, args: dict[str, Any], *, resolved: bool) -> Reviewed:
    effective = effective_args(spec.args, args, () if resolved else task.step.fill)
    return Reviewed(
        step=task.key,
        tool=task.tool,
        args=effective.args,
        effect=spec.effect,
        idempotent=spec.idempotent,
        digest=_digest(task, spec, args) if resolved else None,
        unstated=effective.unstated,
        defaults=effective.digest,
    )


def _ask_about_plan(turn: Turn, rule: str) -> None:
    run = turn.run
    if run.questions.plan_review:
        return
    calls = [
        entry
        for task in run.unfinished.values()
        if not (task.review.plan_approved or task.review.refusal or task.fallback_index)
        and (task.status in UNSTARTED or task.fan_out)
        if (spec := turn.env.pools.get(run.pool(task))) and spec.effect != "read"
        for entry in _entries(turn, task, spec)
    ]
    later = sum(call.digest is None for call in calls)
    text = f"Approve version {run.version} of the plan? Calls with side effects: {len(calls)}."
    if later and turn.policy.names_approvers:
        text += f" {later} lack arguments or have other approvers, and are reviewed later."
    elif later and run.fork.event:
        text += f" {later} repeat what was done before the fork, or lack arguments, and are reviewed later."
    elif later:
        text += f" The arguments of {later} are not known yet, so the policy reviews those when they are."
    expires_at = expiry(turn, turn.setting("approval_expires")[0])
    names, requester = approvers(turn, RuleInput(run.submission.principal))
    details = {"calls": calls, "expires_at": expires_at, "approvers": names, "requester": requester}
    turn.ask(QuestionKind.APPROVAL, text, rule, **details)


def _entries(turn: Turn, task: Task, spec: ToolSpec) -> Iterator[Reviewed]:
    """The step's calls that no approval covers yet, resolved where all that they refer to is there."""
    step = task.step
    if conditions.will_be_skipped(turn, task):
        return
    needs = [task.inputs[root] for root in roots([step.args, step.for_each]) if root in task.inputs]
    try:
        if not all(source.released for source in needs):
            raise BadReference
        each = [task]
        if fan := task.fan_out:
            each = [item for item in fan.items if item.status in UNSTARTED and not item.fallback_index]
        elif step.for_each is not None:
            if not isinstance(values := turn.items_of(task), list):
                raise BadReference
            conditions.require_same_length(task, len(values))
            each = [
                replace(task, key=f"{task.key}[{i}]", parent=task, item=value, position=i)
                for i, value in enumerate(values)
            ]
    except BadReference:
        each = []
    if not each or len(each) > _MAX_ITEMS_LISTED:
        yield reviewed(task, spec, step.args, resolved=False)
        return
    for one in each:
        if turn.args_bytes > _MAX_LISTED_BYTES:
            yield reviewed(task, spec, step.args, resolved=False)
            return
        if one.parent and conditions.will_be_skipped(turn, one):
            continue
        if one.unfilled or (args := turn.args_of(one)) is None:
            yield reviewed(one, spec, step.args, resolved=False)
            continue
        turn.args_bytes += len(msgspec.json.encode(args))
        if _repeated(turn, one, spec, args) or _has_own_approvers(turn, spec, args):
            yield reviewed(one, spec, args, resolved=False)
        elif not approval_of(turn, one, spec, args):
            yield reviewed(one, spec, args, resolved=True)


def _has_own_approvers(turn: Turn, spec: ToolSpec, args: dict[str, Any]) -> bool:
    """Whether an approval of the plan cannot stand for one of this call."""
    principal = turn.run.submission.principal
    call = RuleInput(principal, spec, args)
    return turn.policy.names_approvers and (
        approvers(turn, call) != approvers(turn, RuleInput(principal))
        or turn.policy.approvers_refusal(call) is not None
    )


def outdates_plan_review(turn: Turn, question: Question) -> bool:
    """Whether a call that the question covers has got approvers of its own since it was asked."""
    run = turn.run
    for call in question.calls if turn.policy.names_approvers else ():
        spec = turn.env.pools.get(run.pool(run.tasks[step_id_of(call.step)]))
        if call.digest and spec and _has_own_approvers(turn, spec, call.args):
            return True
    return False


def refuse(turn: Turn, question: Question, closed: e.QuestionClosed) -> None:
    """Close a denied or expired approval. What it covered fails, with no retry and no fallback."""
    run = turn.run
    turn.emit(closed)
    if question.step is not None:
        refuse_task(turn, run.tasks[question.step], closed)
        return
    for key in dict.fromkeys(step_id_of(call.step) for call in question.calls):
        task = run.tasks[key]
        # An optional step is refused when its turn comes, so that what comes after it stays in order.
        if not task.step.optional:
            for each in task.fan_out.items[: task.fan_out.admitted] if task.fan_out else [task]:
                if each.status in UNSTARTED and not each.fallback_index:
                    turn.void(each.question)
                    refuse_task(turn, each, closed)


def refuse_task(turn: Turn, task: Task, closed: e.QuestionClosed) -> None:
    if closed.how == "expired":
        failure, rule = Failure(Code.APPROVAL_EXPIRED, "nobody approved the call in time"), "approval_expires"
    else:
        message = f"denied by {closed.by}" + (f": {closed.reason}" if closed.reason else "")
        failure, rule = Failure(Code.DENIED, message), "denial"
    step_outcomes.tolerate(turn, task, failure, rule)
