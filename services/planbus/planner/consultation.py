"""Answers a request with an app's planner, checks or rules. No I/O of its own."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from planbus.adapters.planner import AgentPlanner
from planbus.adapters.snapshot import snapshot_of
from planbus.app.annotations import accepts
from planbus.app.context import ToolError
from planbus.app.definition import AppDefinition
from planbus.common.cost import COST_METER, CostMeter, total_cost
from planbus.common.errors import clip, crash_text, error_text
from planbus.common.json_values import json_copy
from planbus.common.serialize.encoder import BadResult, to_answer, to_json
from planbus.common.text import preview
from planbus.models.chat import TextSink
from planbus.models.planner import engine_of
from planbus.plans.parse import plan_data
from planbus.policy.key_acl import visible_facts
from planbus.runs.progress import Progress
from planbus.runs.state import Run
from planbus.runs.views import state_of
from planbus.telemetry.logs import log_exception, redact_text
from planbus.world.beliefs import chosen_value
from planbus.world.reader import read_facts
from planbus.world.store import FactStore
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import (
    Answer,
    Ask,
    Continue,
    GiveUp,
    Propose,
    State,
    Unusable,
    WireIntent,
)
from planbus_schemas.messages import Checked, ConsultResult, Decided, Stumbled
from planbus_schemas.plans import Plan
from planbus_schemas.stored import ThreadEntry
from planbus_schemas.tools import PLANNER, RULE, ToolSpec

log = logging.getLogger("planbus.planner")

#: Calls a user's function, plain or async, with these arguments, wherever such code should run.
Caller = Callable[..., Awaitable[Any]]


def planner_pool_specs(app: AppDefinition, names: Iterable[str]) -> list[ToolSpec]:
    """A planner's docstring tells other planners what its app is for."""
    about = inspect.getdoc(app.planner) if inspect.isroutine(app.planner) else None
    about = app.planner.description if isinstance(app.planner, AgentPlanner) else about
    about = engine.description if (engine := engine_of(app.planner)) else about
    spec = partial(ToolSpec, app=app.name, effect="read", idempotent=True)
    planner = spec(name=PLANNER, description=(about or "")[:1000], args=app.input)
    return [planner if name == PLANNER else spec(name=name) for name in names]


async def call_here(fn: Callable[..., Any], *args: Any) -> Any:
    value = fn(*args)
    return await value if inspect.isawaitable(value) else value


async def consult_planner(
    app: AppDefinition,
    request: str,
    state: State,
    call: Caller = call_here,
    model: str | None = None,
    needs_price: bool = False,
    sink: TextSink | None = None,
) -> Decided | Stumbled:
    token = COST_METER.set(meter := CostMeter(needs_price))
    try:
        reply = await _ask_planner(app, request, state, call, model, needs_price, sink)
    finally:
        COST_METER.reset(token)
    if meter.costs:
        reply.cost = total_cost(meter.costs)
    return reply


async def _ask_planner(
    app: AppDefinition,
    request: str,
    state: State,
    call: Caller,
    model: str | None,
    needs_price: bool,
    sink: TextSink | None,
) -> Decided | Stumbled:
    assert app.planner
    try:
        if engine := engine_of(app.planner):
            reply: Decided | Stumbled = await call(engine.decide, request, state, model, needs_price, sink)
            return reply
        intent = await call(app.planner, state)
    except (Exception, SystemExit) as error:
        return stumbled(request, error)
    try:
        return Decided(request=request, intent=_to_wire(intent))
    except Exception as error:
        why = f"the answer {error}" if isinstance(error, BadResult) else error_text(error)
        return Stumbled(request=request, message=clip(redact_text(f"what it returned cannot be used: {why}")))


async def consult(
    app: AppDefinition,
    run: Run,
    pools: Mapping[str, ToolSpec],
    store: FactStore,
    call: Caller,
    progress: Progress | None = None,
    earlier: Sequence[ThreadEntry] = (),
    sink: TextSink | None = None,
    earlier_runs: Sequence[Run] = (),
) -> ConsultResult:
    """Answer the request that the run is waiting on. Only `app.agent` needs the thread's `earlier_runs`."""
    assert run.planning.consult
    # Taken before the first await, as a later request may move the run on.
    asked, proposal, dispute = run.planning.consult, run.planning.proposal, run.submission.dispute
    request = asked.request
    # After an error, the reply must be checked whole for a quotation of it. No user reads a child run's.
    sink = None if run.errors or run.submission.parent else sink
    if isinstance(app.planner, AgentPlanner) and asked.pool.endswith(PLANNER):
        decided: ConsultResult = await call(app.planner.decide, snapshot_of(run, earlier_runs), sink)
        return decided
    state = state_of(run, pools, progress, earlier)
    state.uses = list(app.uses)
    try:
        facts = await read_facts(
            visible_facts(store, run.submission.world), run.fact_scope, run.assumed(), app.facts
        )
    except BadInput as error:
        return Stumbled(request=request, message=str(error))
    state.facts = {key: fact for key, fact in facts.items() if fact}
    if proposal:
        plan = json_copy(proposal[0], Plan)
        return await consult_checks(app, request, plan, state, call)
    if not (dispute and asked.pool.endswith(RULE)):
        return await consult_planner(app, request, state, call, asked.model, asked.needs_price, sink)
    if dispute.pattern not in app.rules or dispute.key not in state.facts:
        return Stumbled(request=request, message="the fact is gone, or this app has no function for it")
    try:
        chosen = await call(app.rules[dispute.pattern], state.facts[dispute.key].beliefs)
        return Decided(request=request, intent=Answer(chosen_value(chosen, dispute.key)))
    except (Exception, SystemExit) as error:
        return stumbled(request, error)


def stumbled(request: str, error: BaseException) -> Stumbled:
    log_exception(log, error, "A planner, a check or a rule raised.")
    return Stumbled(request=request, message=redact_text(crash_text(error)))


def _to_wire(intent: Any) -> WireIntent:
    if isinstance(intent, Plan):
        return Propose(plan_data(intent, to_json))
    if isinstance(intent, Answer):
        intent = Answer(to_answer(intent.value), intent.based_on)
    elif isinstance(intent, GiveUp):
        intent = GiveUp(clip(str(intent.reason)), None if intent.reply is None else clip(str(intent.reply)))
    elif not isinstance(intent, Ask | Continue | Unusable):
        raise BadInput(
            f"{preview(repr(intent))} is no Plan(...), Answer(...), Ask(...), Continue() or GiveUp(...)"
        )
    # Structs do not check their fields, and the router would dead-letter a malformed reply.
    checked: WireIntent = json_copy(intent, WireIntent)
    return checked


async def consult_checks(
    app: AppDefinition, request: str, plan: Plan, state: State, call: Caller = call_here
) -> Checked | Stumbled:
    objections: list[str] = []
    for check in app.checks:
        name = getattr(check, "__name__", "a check")
        try:
            returned = await call(check, *((plan, state) if _wants_state(check) else (plan,)))
        except (ValueError, AssertionError, ToolError) as error:
            returned = error_text(error) or f"it raised {crash_text(error)}"
        except (Exception, SystemExit) as error:
            return stumbled(request, error)
        if returned is False:
            returned = "it returned False"
        for reason in returned if isinstance(returned, list | tuple) else [returned]:
            if not (reason is None or returned is True or isinstance(reason, str)):
                message = (
                    f"{name} returned {preview(repr(returned))}. "
                    "Return None to accept the plan, or a reason as text to reject it"
                )
                return Stumbled(request=request, message=clip(redact_text(message)))
            if reason and returned is not True:
                objections.append(clip(redact_text(f"{name} rejects the plan: {reason}")))
    return Checked(request=request, objections=objections[:100])


def _wants_state(check: Callable[..., Any]) -> bool:
    """`check(plan, most=5)` keeps its default, and `check(plan, state=None)` gets the state."""
    return not accepts(check, 1) or list(inspect.signature(check).parameters)[1:2] == ["state"]
