"""The small model's two jobs. It completes a call's arguments before review, so that an approval covers what
it wrote (`fill`), and it gives a step's result (`prompt`).
"""

from typing import Any

import msgspec

from planbus.common.json_values import check_json
from planbus.common.jsonschema.tighten import tight_violations
from planbus.common.jsonschema.validate import violations
from planbus.common.text import listing, preview
from planbus.plans.secrets import Mask
from planbus.policy.rule import RuleInput
from planbus.router.core import step_outcomes
from planbus.router.core.turn import Turn
from planbus.runs.fills import Fill
from planbus.runs.tasks import Task
from planbus_schemas import events as e
from planbus_schemas.codes import Code
from planbus_schemas.intents import Answer
from planbus_schemas.messages import ConsultResult, Decided, Stumbled
from planbus_schemas.outcomes import Failure
from planbus_schemas.tools import FILL, prompt_spec


def ask(turn: Turn, task: Task, call: RuleInput) -> None:
    run = turn.run
    request, model = f"{run.nonce}-f{run.fills.asked + 1}", turn.policy.setting("fill_model", call)[0]
    pool, needs_price = f"{run.app}:{FILL}", turn.needs_price
    asked = e.Filling(step=task.key, request=request, pool=pool, model=model, needs_price=needs_price)
    if task.kind == "prompt":
        asked.prompt, asked.rate = True, turn.policy.setting("rate", call)[0]
        asked.quotas = turn.policy.quotas(call)
    # Prompts and fills share a queue, and a queue has one limit.
    asked.concurrency = turn.policy.setting("concurrency", RuleInput(call.principal, prompt_spec(run.app)))[0]
    turn.emit(asked)
    turn.check_at(turn.now + min(turn.setting(name)[0] for name in ("unavailable_after", "queue_seconds")))


def on_reply(turn: Turn, reply: ConsultResult, sender: str) -> None:
    fill = turn.run.fills[reply.request]
    if fill.event.pool != sender:
        return
    turn.record_work(reply.request, reply.work)
    if not fill.active:
        turn.emit(e.FillFailed(step=fill.event.step, request=reply.request, message="no longer wanted"))
    elif isinstance(reply, Stumbled):
        fail(turn, fill, reply.message, final=reply.final, after=reply.retry_after)
    elif not (isinstance(reply, Decided) and isinstance(reply.intent, Answer)):
        fail(turn, fill, "the reply is no answer")
    elif fill.event.prompt:
        _on_prompt_reply(turn, fill, reply.intent.value)
    elif isinstance(args := _accepted_args(turn, fill.task, reply.intent.value), str):
        fail(turn, fill, args)
    else:
        turn.emit(e.Filled(step=fill.task.key, request=reply.request, args=args))


def _on_prompt_reply(turn: Turn, fill: Fill, value: Any) -> None:
    """A reply that does not fit `expect` says nothing about the world, so it is no contradiction."""
    expect = fill.task.step.expect
    if flaw := _flaw(turn, value):
        fail(turn, fill, flaw)
    elif broken := tight_violations({"type": "string"} if expect is None else expect, value):
        fail(turn, fill, f"the reply does not fit: {'; '.join(broken)}")
    else:
        turn.emit(e.Filled(step=fill.task.key, request=fill.event.request, args={}))
        step_outcomes.succeed(turn, fill.task, value)


def _flaw(turn: Turn, value: Any) -> str | None:
    if flaw := check_json(value, nesting=turn.limits.nesting):
        return flaw
    size, most = len(msgspec.json.encode(value)), turn.limits.value_bytes
    return f"the reply comes to {size} bytes, and limits.value_bytes is {most}" if size > most else None


def _accepted_args(turn: Turn, task: Task, offered: Any) -> dict[str, Any] | str:
    """Only the arguments named in `fill`, or why they are refused. An optional one may be absent."""
    if not isinstance(offered, dict):
        return f"the reply must be an object of arguments, not {preview(offered, 60)}"
    args = {name: offered[name] for name in task.step.fill if name in offered}
    if flaw := _flaw(turn, args):
        return flaw
    spec = turn.env.pools.get(turn.run.pool(task))
    joined = (turn.args_of(task) or {}) | args
    if spec and (broken := violations(spec.args, joined)):
        return Mask.of(spec.args, joined).message("; ".join(broken))
    return args


def fail(
    turn: Turn, fill: Fill, why: str, *, final: bool = False, after: float | None = None, silent: bool = False
) -> None:
    task, request = fill.task, fill.event.request
    if fill.event.prompt:
        turn.emit(e.FillFailed(step=task.key, request=request, message=why, silent=silent))
        if final:
            step_outcomes.fall_back(turn, task, Failure(Code.PROMPT_FAILED, why))
        else:
            step_outcomes.retry(turn, task, Failure(Code.PROMPT_FAILED, why), after)
        return
    retry = turn.request_retry(len(task.filled.faults), request, final, after)
    at = None if isinstance(retry, str) else retry
    turn.emit(e.FillFailed(step=task.key, request=request, message=why, retry_at=at, silent=silent))
    if isinstance(retry, str):
        failure = Failure(Code.FILL_FAILED, f"{listing(task.step.fill)} could not be filled: {why}")
        step_outcomes.fall_back(turn, task, failure, retry)


def partial_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """What a tool's schema asks of each argument alone, so that no model is paid to fill a doomed call."""
    return {key: schema[key] for key in ("$schema", "$defs", "definitions", "properties") if key in schema}
