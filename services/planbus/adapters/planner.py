"""An agent as a planner: each consult lets it go on until it wants calls made, or has its answer."""

import logging
from functools import partial
from typing import Any

import msgspec

from planbus.adapters.base import Adapter, Refusal, ResultLost, Stop, Turn
from planbus.adapters.deps import Deps
from planbus.adapters.patches import diff, fold, unfold
from planbus.adapters.snapshot import Memory, Pending, Snapshot, text_for, without_error
from planbus.adapters.usage import Meter, Price
from planbus.common.errors import clip, crash_text
from planbus.common.json_values import as_text, compact, json_copy
from planbus.common.serialize.encoder import to_answer
from planbus.models.chat import ModelError, TextSink
from planbus.models.coercion import coerced
from planbus.plans.parse import plan_data
from planbus.plans.references import literal
from planbus.runs.secrets import takes_secrets
from planbus.runs.views import quotes_an_error
from planbus.telemetry.logs import log_exception, redact_text
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import Answer, Checkpoint, Continue, GiveUp, Propose, State, WireIntent
from planbus_schemas.messages import Decided, Stumbled
from planbus_schemas.outcomes import Cost
from planbus_schemas.plans import Plan, Step
from planbus_schemas.tools import ToolSpec

log = logging.getLogger("planbus.planner")

_FATES = {"took_effect": "done", "unknown": "may have been done", "undone": "undone"}


class AgentPlanner:
    def __init__(self, adapter: Adapter, deps: Any, price: Price | None, specs: list[ToolSpec]) -> None:
        self.description = adapter.description
        self._adapter, self._deps, self._price = adapter, deps, price
        self._tools = {tool.name: tool for tool in adapter.tools}
        #: Only their arguments are known to hold no secret of an earlier run.
        self._plain_pools = {spec.pool for spec in specs if not takes_secrets(spec)}
        self._streams = True

    def __call__(self, state: State) -> None:
        raise BadInput("An agent goes on from its run's log, not from a State. Test it with `simulate`.")

    async def decide(self, run: Snapshot, sink: TextSink | None) -> Decided | Stumbled:
        meter = Meter(self._price, needs_price=run.needs_price)
        reply: Decided | Stumbled
        try:
            reply = await self._decide(run, meter, sink)
        except Refusal as refusal:
            reply = Decided(request=run.request, intent=GiveUp(clip(str(refusal)), ""))
        except ModelError as error:
            reply = error.as_reply(run.request)
        except (Exception, SystemExit) as error:
            log_exception(log, error, "The agent raised.")
            reply = Stumbled(request=run.request, message=redact_text(crash_text(error)))
        finally:
            meter.close()
        reply.cost = None if meter.cost == Cost() else meter.cost
        return reply

    async def _decide(self, run: Snapshot, meter: Meter, sink: TextSink | None) -> Decided:
        memory = run.memory
        if memory and memory.framework != self._adapter.framework:
            raise ModelError(f"The run was begun by an agent of {memory.framework}.", final=True)
        new_messages = [each.content for each in run.conversation[memory.heard if memory else 0 :]]
        if new_messages and run.under_way:
            # The rest is dropped, and the agent hears the user once it can be told how these calls ended.
            return Decided(request=run.request, intent=Propose(plan_data(Plan(run.under_way))))
        if (run.has_plan and not memory) or (not new_messages and (run.under_way or run.unstarted)):
            return Decided(request=run.request, intent=Continue())
        if not memory:
            new_messages += _input_and_effects(run, self._plain_pools)
        prompt = "\n\n".join(new_messages) if new_messages else None
        turn, deps, stop = await self._advance(run, prompt, meter, sink)
        if not stop.calls and quotes_an_error(run.errors, as_text(to_answer(stop.output))):
            # The end user would be given no reply at all.
            plain = {step: without_error(each) for step, each in run.outcomes.items()}
            if plain != run.outcomes:
                run.outcomes = plain
                turn, deps, stop = await self._advance(run, prompt, meter, None)
        return self._reply(run, turn, stop, deps.changed())

    async def _advance(
        self, run: Snapshot, prompt: str | None, meter: Meter, sink: TextSink | None
    ) -> tuple[Turn, Deps, Stop]:
        resumes, streams = prompt is None, self._streams
        while True:
            turn, deps = await self._turn(run, meter, resumes=resumes)
            turn.prompt, turn.sink = prompt, sink if streams else None
            try:
                stop = await self._adapter.advance(turn)
                if stop.calls:
                    turn.drop_outcomes()
            except ResultLost:
                resumes = False
            except (NotImplementedError, AssertionError):
                # That is how a model says that it cannot stream.
                if turn.sink is None or meter.replies:
                    raise
                streams = False
            else:
                self._streams &= streams
                return turn, deps, stop

    async def _turn(self, run: Snapshot, meter: Meter, *, resumes: bool) -> tuple[Turn, Deps]:
        history, last = self._history(run)
        last = run if run.memory else last or run
        deps = await Deps.make(self._deps, run.principal, last.memory.deps if last.memory else {})
        steps = {call.key: call.step for call in last.memory.pending} if last.memory else {}

        def apply_changes(key: str) -> None:
            deps.apply(last.deps_changes.get(steps[key], []))

        state = json_copy(last.memory.state) if last.memory else None
        turn = Turn(history, state, history, deps.value, meter, None, run.thread)
        if run.memory and resumes:
            turn.messages, turn.resumes = unfold(run.memory.messages, history), True
            turn.outcomes, turn.on_take = {k: run.outcomes[step] for k, step in steps.items()}, apply_changes
        else:
            turn.messages = self._closed(run, history) if run.memory else history
            for key in steps:
                apply_changes(key)
        turn.messages = json_copy(turn.messages)
        return turn, deps

    def _history(self, run: Snapshot) -> tuple[list[Any], Snapshot | None]:
        """The conversation before this run, and the last run that this framework had a part in."""
        adapter, last = self._adapter, None
        history = [adapter.message(each.role, each.content) for each in run.given]
        for past in run.earlier:
            if past.memory and past.memory.framework == adapter.framework:
                history, last = self._closed(past, history), past
                if not past.succeeded:
                    history.append(adapter.message("assistant", past.conversation[-1].content))
            elif past.succeeded:
                # Another planner's run. One that failed may hold a message that a guardrail stopped.
                history += [adapter.message(each.role, each.content) for each in past.conversation]
        return history, last

    def _closed(self, run: Snapshot, history: list[Any]) -> list[Any]:
        assert run.memory
        messages = unfold(run.memory.messages, history)
        texts = partial(text_for, run, withhold=self._adapter.screens_results)
        return self._adapter.closed(messages, texts) if run.memory.pending else messages

    def _reply(self, run: Snapshot, turn: Turn, stop: Stop, deps: dict[str, Any]) -> Decided:
        before, messages = run.memory, fold(stop.messages, turn.history)
        first = before.steps if before else 0
        pending = [Pending(c.key, c.id, c.tool, f"s{first + n}") for n, c in enumerate(stop.calls, 1)]
        nested = [*before.nested, *before.pending] if before and before.messages == messages else []
        memory = Memory(
            framework=self._adapter.framework,
            messages=messages,
            state=stop.state,
            deps=deps,
            pending=pending,
            nested=nested,
            steps=first + len(pending),
            heard=len(run.conversation),
        )
        contexts, steps = {}, list[Step]()
        for name in {call.tool for call in stop.calls} - self._tools.keys():
            raise ModelError(f'The agent has gained the tool "{name}" since app.agent took it.', final=True)
        in_order = any(self._tools[call.tool].sequential for call in stop.calls)
        for call, each in zip(stop.calls, pending, strict=True):
            contexts[each.step] = {"id": call.id, "deps": deps, "state": call.state, "thread": run.thread}
            args = coerced(literal(call.args), self._tools[call.tool].schema)
            after = [steps[-1].id] if in_order and steps else []
            # Optional, so that the agent hears of a failure or a denial along with the other results.
            steps.append(Step(each.step, call.tool, args, after=after, optional=True, again=True))
        intent: WireIntent = Propose(plan_data(Plan(steps))) if steps else Answer(to_answer(stop.output))
        changes = list(diff(run.stored, json_copy(msgspec.to_builtins(memory))))
        return Decided(request=run.request, intent=intent, checkpoint=Checkpoint(changes, contexts))


def _input_and_effects(run: Snapshot, plain_pools: set[str]) -> list[str]:
    """What follows the goal in the agent's first message."""
    made = []
    for effect in run.effects:
        args = f" {effect.args}" if effect.pool in plain_pools else ""
        made.append(f"{effect.pool.partition(':')[2]}{args}: {_FATES[effect.fate]}")
    calls = ["\n".join(["Calls that were made earlier:", *made])] if made else []
    return [f"Input: {compact(run.input)}"] * bool(run.input) + calls
