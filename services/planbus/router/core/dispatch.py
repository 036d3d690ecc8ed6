"""Starts what is ready. Each step goes as soon as its own dependencies are met."""

from collections.abc import Iterable
from dataclasses import replace
from typing import assert_never

import msgspec

from planbus.common.jsonschema.tighten import tight_violations
from planbus.common.jsonschema.validate import violations
from planbus.common.text import preview
from planbus.plans.references import BadReference, list_reference
from planbus.plans.secrets import Mask
from planbus.policy.rule import RuleInput
from planbus.router.core import (
    assumptions,
    budget,
    children,
    conditions,
    fact_waits,
    fills,
    repeats,
    step_outcomes,
    unknown_outcomes,
)
from planbus.router.core.results import unserved
from planbus.router.core.review import approval_of, refuse_task, review
from planbus.router.core.turn import Turn, failure_of
from planbus.runs.private import queue_of
from planbus.runs.secrets import secrets_passed
from planbus.runs.tasks import Task
from planbus_schemas import events as e
from planbus_schemas.codes import Code, Layer, StepStatus
from planbus_schemas.outcomes import Failure
from planbus_schemas.plans import Limits
from planbus_schemas.tools import pool_of

#: The most calls of one run to one tool that are queued or running at once.
WINDOW = 512
#: The most tools that one run has calls in flight to. Each costs the server a synced write a second.
MAX_POOLS = 128
_MAX_QUESTIONS = 1000
# Arguments are checked and hashed for each call, and a router's other runs wait for that.
_TURN_BYTES = 2 << 20
# With the rest of its call, this fits a direct call's 16 KiB.
_DIRECT_BYTES = 12 << 10
_MAY_HAVE_RUN = "its run was restored from a backup, and may have made this call after that"


def start_ready(turn: Turn) -> None:
    run, phase, blocked = turn.run, turn.run.phase, turn.run.blocked_pools
    while run.phase is phase and len(run.questions) < _MAX_QUESTIONS:
        for pool in _open_pools(turn):
            waits = pool in blocked or pool in turn.awaiting_budget or pool in turn.awaiting_balance
            if run.calls.window[pool] < WINDOW and not waits and not _waits_for_slot(turn, pool):
                break
        else:
            return
        task = next(iter(run.ready[pool]))
        if turn.question_capacity < 0:
            if any(isinstance(event, e.QuestionClosed) for event in turn.events):
                turn.check_at(turn.now)
            return
        # A task that has just read its facts must start in this turn, or it would have to read them again.
        if (turn.args_bytes >= _TURN_BYTES or turn.exhausted) and task not in turn.read_facts:
            turn.check_at(turn.now)
            return
        _start(turn, task, pool)


def _waits_for_slot(turn: Turn, pool: str) -> bool:
    run = turn.run
    if not (turn.slots and turn.slots.must_wait(queue_of(run.submission.private, pool))):
        return False
    if any(task in run.ready[pool] for task in turn.read_facts):
        return False
    turn.awaits_slots = True
    return True


def _executor_for(turn: Turn, task: Task, pool: str, args_bytes: int) -> str | None:
    """A task gets one direct call at most, so an executor cannot turn it away again and again."""
    run = turn.run
    if not turn.slots or task.last_call or run.restored_from or args_bytes > _DIRECT_BYTES:
        return None
    return turn.slots.assign(queue_of(run.submission.private, pool))


def _open_pools(turn: Turn) -> Iterable[str]:
    """The pools whose ready tasks may start. A task that has just read its facts already had its place."""
    run = turn.run
    if len(run.calls.window) < MAX_POOLS:
        return run.ready
    with_facts = sorted({run.queue(task) for task in turn.read_facts})
    return (pool for pool in ("", *run.calls.window, *with_facts) if pool in run.ready)


def _start(turn: Turn, task: Task, pool: str) -> None:
    """Every path through here takes the task out of `ready`, has its pool wait, or ends the phase."""
    step, parent, args_bytes = task.step, task.parent, turn.args_bytes
    if parent and parent.fan_out and parent.fan_out.halted and not task.attempts:
        turn.emit(e.StepCancelled(step=task.key))
    elif conditions.stops(turn, task):
        pass
    elif assumptions.needs_fact_read(turn, task):
        # Budget first: the facts count for one turn only, so the step cannot wait for budget afterwards.
        if not pool or budget.affords(turn, task):
            turn.args_bytes += len(msgspec.json.encode(turn.args_of(task))) if pool else 0
            assumptions.request_fact_read(turn, task)
    elif task.next_wait == "delay":
        turn.emit(e.StepDelayed(step=task.key, until=turn.now + step.delay))
        # Its facts were only noted, and a delay may be short enough to end in this very turn.
        turn.read_facts.discard(task)
    elif step.for_each is not None and not parent:
        _expand(turn, task)
    elif task.kind == "wait":
        fact_waits.begin(turn, task)
    elif task.root.review.refusal and not task.fallback_index:
        refuse_task(turn, task, task.root.review.refusal)
    elif turn.run.has_unknown_outcome(pool):
        turn.emit(e.StepHeld(step=task.key, until="outcome_settled"))
    elif isinstance(call := _prepare(turn, task, pool), Failure):
        step_outcomes.fall_back(turn, task, call)
    elif refusal := turn.policy.refusal(call, turn.env.pools):
        step_outcomes.tolerate(turn, task, Failure(Code.DENIED, refusal.message), refusal.rule)
    elif not task.unfilled and (repeat := repeats.failure_for(turn, task, call)):
        # A fallback would make the same effect another way.
        step_outcomes.tolerate(turn, task, repeat, "again")
    elif not (task.undoes or budget.affords(turn, task)):
        return
    elif task.unfilled:
        fills.ask(turn, task, call)
    elif rule := review(turn, task, call):
        match task.kind:
            case "tool":
                _dispatch(turn, task, call, rule, turn.args_bytes - args_bytes)
            case "child":
                children.start(turn, task, rule)
            case "prompt":
                fills.ask(turn, task, call)
            case "wait":
                raise AssertionError("a wait makes no call")
            case kind:
                assert_never(kind)


def _prepare(turn: Turn, task: Task, pool: str) -> RuleInput | Failure:
    run = turn.run
    if (spec := turn.spec_of(task, pool)) is None:
        return Failure(Code.UNAVAILABLE, f'"{task.tool}" is no longer in the registry')
    try:
        args = turn.args(task)
    except BadReference as error:
        return failure_of(error)
    turn.args_bytes += len(msgspec.json.encode(args))
    # The executor checks again, but a rule about arguments means nothing on ones of the wrong type.
    if broken := violations(fills.partial_schema(spec.args) if task.unfilled else spec.args, args):
        why = Mask.of(spec.args, args).message("; ".join(broken))
        if approval_of(turn, task, spec, args):
            return Failure(Code.TOOL_CHANGED, f"the tool's schema changed after approval: {why}")
        return Failure(Code.INVALID_ARGUMENTS, why)
    for tool in spec.requires:
        if pool_of(spec.app, tool) not in run.calls.succeeded_pools:
            message = f'"{spec.name}" may only follow a call to "{tool}", and none succeeded'
            return Failure(Code.PREREQUISITE, message)
    if turn.env.only_refused(pool, turn.setting("unavailable_after", pool)[0]):
        return unserved(turn, task, 0)
    return RuleInput(run.submission.principal, spec, args)


def _dispatch(turn: Turn, task: Task, call: RuleInput, rule: str, args_bytes: int) -> None:
    run, spec, setting = turn.run, call.tool, turn.policy.setting
    assert spec
    not_after = turn.now + setting("queue_seconds", call)[0]
    rate, concurrency = setting("rate", call)[0], setting("concurrency", call)[0]
    quotas = turn.policy.quotas(call)
    # Only the queue can keep to a limit.
    is_limited = quotas or rate is not None or concurrency is not None
    executor = None if is_limited else _executor_for(turn, task, spec.pool, args_bytes)
    turn.emit(
        e.Dispatched(
            step=task.key,
            call=run.next_call,
            pool=spec.pool,
            effect=spec.effect,
            idempotent=spec.idempotent,
            timeout=spec.timeout,
            not_after=not_after,
            rule=rule,
            rate=rate,
            concurrency=concurrency,
            quotas=quotas,
            cancels=spec.cancels,
            relied_on=task.assumed.versions(),
            fingerprints=repeats.fingerprints_of(spec, call.args or {}),
            unmatched=turn.policy.unmatched(call, approved=rule == "approval"),
            secrets=secrets_passed(run, task, turn.env.pools),
            executor=executor,
        )
    )
    turn.check_at(min(turn.now + turn.setting("unavailable_after", spec.pool)[0], not_after + spec.timeout))
    if run.restored_from and not spec.idempotent and task.uncertain.fallback_index != task.fallback_index:
        # In this very turn, so that the call is never sent.
        unknown_outcomes.mark_unknown(turn, task, Failure(Code.LOST, _MAY_HAVE_RUN, Layer.ROUTER))


def _advice_on_lists(turn: Turn, task: Task) -> str:
    """An MCP server sends a list of one item as that item. Such a tool is `server.tool`, with no schema."""
    reference = list_reference(task.step)
    source = turn.run.tasks.get(reference.root) if reference and not reference.path else None
    spec = turn.env.pools.get(turn.run.pool(source)) if source else None
    if spec is None or spec.result or "." not in spec.name:
        return ""
    return f'. If "{spec.name}" is an MCP tool that returns a list, set "list": true in its override'


def _expand(turn: Turn, task: Task) -> None:
    run = turn.run
    try:
        values = turn.items_of(task)
        if not isinstance(values, list):
            why = f"for_each needs a list, and {task.step.for_each} is {preview(values)}"
            raise BadReference(why + _advice_on_lists(turn, task))
        conditions.require_same_length(task, len(values))
    except BadReference as error:
        step_outcomes.tolerate(turn, task, failure_of(error), "not retried")
        return
    reused = _reusable(turn, task, values)
    # Neither a wait nor an item that is skipped is counted. The default limit still bounds their number.
    may_be_free = len(values) <= Limits().steps and (task.step.wait or conditions.may_skip_items(turn, task))
    if run.usage.steps + len(values) - len(reused) > turn.limits.steps and not may_be_free:
        facts = f'Step "{task.key}" has {len(values)} items after {run.usage.steps} steps have started'
        budget.exceed(turn, "steps", facts, task.key)
    else:
        turn.emit(e.StepExpanded(step=task.key, items=len(values), reused=reused))


def _reusable(turn: Turn, task: Task, values: list[object]) -> dict[int, int]:
    """Items of a redefined step keep what was done for the very same call: work is never redone."""
    earlier: dict[str | None, list[int]] = {}
    # Each item takes from the end of its list: finished work before interrupted, and else in order.
    reusable = enumerate(turn.run.reusable_items.get(task.key, ()))
    for index, item in sorted(reusable, key=lambda each: (each[1].status is StepStatus.SUCCEEDED, -each[0])):
        interrupted = item.status is StepStatus.CANCELLED and item.attempts and not item.fallback_index
        succeeded, expect = item.status is StepStatus.SUCCEEDED, task.step.expect
        if interrupted or (succeeded and (expect is None or not tight_violations(expect, item.value))):
            earlier.setdefault(step_outcomes.first_call_digest(turn, item), []).append(index)
    earlier.pop(None, None)
    reused = {}
    for index, value in enumerate(values if earlier else ()):
        item = replace(task, parent=task, item=value, position=index)
        places = earlier.get(step_outcomes.first_call_digest(turn, item))
        if places and not conditions.will_be_skipped(turn, item):
            reused[index] = places.pop()
    return reused
