"""Closes questions: by a verdict, by a reply, or by expiry."""

from typing import Any

import msgspec

from planbus.common.json_values import check_json, same
from planbus.policy.rule import RuleInput
from planbus.router.core import review, unknown_outcomes
from planbus.router.core.turn import Turn
from planbus.runs.questions import OpenQuestion, response_error
from planbus.runs.tasks import Task
from planbus.runs.verdicts import Approvers, correction_error
from planbus_schemas import events as e
from planbus_schemas.codes import QuestionKind
from planbus_schemas.messages import Reply, Verdict
from planbus_schemas.outcomes import Question


def on_response(turn: Turn, response: Verdict | Reply) -> None:
    """The first valid response closes a question. Any other changes nothing."""
    expire(turn)
    question = turn.run.questions.get(response.question)
    if question is None or response_error(question, response):
        return
    if question.child:
        if turn.run.waits.of(OpenQuestion)[question.id].external:
            turn.emit(e.WordPassed(word=response))
        return
    task = turn.run.asker(question.id)
    if isinstance(response, Reply):
        turn.emit(
            e.QuestionClosed(question=question.id, how="answered", by=response.by, value=response.value)
        )
        if task and question.kind is QuestionKind.UNKNOWN_OUTCOME:
            unknown_outcomes.on_answer(turn, task, response.value, response.by)
    elif not response.approved:
        denied = e.QuestionClosed(question=question.id, how="denied", by=response.by, reason=response.reason)
        review.refuse(turn, question, denied)
    elif isinstance(closed := _approval(turn, question, task, response), str):
        # The question is asked again, as the policy has it now. That also tells the client and any parent.
        turn.emit(e.QuestionClosed(question=question.id, how="void", by=response.by, reason=closed))
    else:
        turn.emit(closed)


def _approval(turn: Turn, question: Question, task: Task | None, verdict: Verdict) -> e.QuestionClosed | str:
    """The event of an approval, or why it does not count. With no `task`, it is of the whole plan."""
    call = RuleInput(turn.run.submission.principal)
    if task:
        call = RuleInput(call.principal, turn.spec_of(task, turn.run.pool(task)), turn.args_of(task))
    elif review.outdates_plan_review(turn, question):
        return "the policy now has other approvers for some of the plan's calls"
    # No rule matches a tool that has left the registry, and it may be back before the call is made.
    is_gone = task and call.tool is None
    who = Approvers(question.approvers, question.requester) if is_gone else review.approvers(turn, call)
    if why := who.refusal(verdict.by):
        return why
    if refusal := turn.policy.approvers_refusal(call):
        return refusal.message
    until = review.expiry(turn, turn.policy.setting("approval_expires", call)[0])
    closed = e.QuestionClosed(
        question=verdict.question, how="approved", by=verdict.by, reason=verdict.reason, until=until
    )
    if not (task and verdict.args):
        return closed
    if call.tool is None or call.args is None or task.kind != "tool":
        return "only a call of a registered tool can be corrected"
    if not (changed := _changed(call.args, verdict.args)):
        return msgspec.structs.replace(closed, args={})
    corrected = RuleInput(call.principal, call.tool, call.args | changed)
    if why := _correction_refusal(turn, corrected):
        return why
    closed.args = changed
    # The corrected call may be for others to approve. They are then asked.
    if not review.approvers(turn, corrected).refusal(verdict.by):
        entry = review.reviewed(task, call.tool, call.args | changed, resolved=True)
        closed.corrected = msgspec.structs.replace(entry, args={})
    return closed


def _changed(args: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if not (name in args and same(args[name], value))}


def _correction_refusal(turn: Turn, call: RuleInput) -> str | None:
    assert call.tool and call.args is not None
    if flaw := check_json(call.args, nesting=turn.limits.nesting):
        return f"the corrected arguments cannot be used: {flaw}"
    if (size := len(msgspec.json.encode(call.args))) > turn.limits.value_bytes:
        return (
            f"the corrected arguments are {size} bytes, and limits.value_bytes is {turn.limits.value_bytes}"
        )
    if why := correction_error(call.tool, call.args):
        return why
    if refusal := turn.policy.refusal(call, turn.env.pools) or turn.policy.approvers_refusal(call):
        return refusal.message
    verdict, rule = turn.policy.setting("review", call)
    return f"the policy denies the corrected call ({rule})" if verdict == "deny" else None


def expire(turn: Turn) -> None:
    while wait := turn.run.waits.due(OpenQuestion, turn.now):
        review.refuse(turn, wait.event.question, e.QuestionClosed(question=wait.name, how="expired"))
