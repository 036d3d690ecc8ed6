"""The model planner: sends prompts, adds up their cost, and parses the replies."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, TypeVar

from planbus.common.cost import COST_METER, CostMeter, total_cost
from planbus.common.json_values import as_text, compact
from planbus.common.text import listing, preview
from planbus.models import interruptions
from planbus.models.blanks import Blanks
from planbus.models.calling import Model
from planbus.models.chat import Chat, InvalidReply, ModelError, Prompt, PromptTooLong, Reply, TextSink
from planbus.models.drafts import Draft
from planbus.models.filling import Declined, fill_prompt, read_filled
from planbus.models.grounding import awaiting_reads, has_new_message, may_answer
from planbus.models.guidance import MEMORY_TOKENS, TOOL_TOKENS, Guidance, Planning, guidance_of
from planbus.models.lookups import LOOKUPS, Lookup
from planbus.models.parsing import parse, without_pending
from planbus.models.prompt import planning_prompt, search_before_giving_up
from planbus.models.prompt_steps import PromptCall, prompt_for, read_result
from planbus.models.reply_repair import Rejected
from planbus.models.scope import in_scope
from planbus.models.secrets import (
    RedactedBlanks,
    RedactedState,
    without_errors,
    without_notes,
    without_secret_arguments,
)
from planbus.plans.parse import parse_plan, plan_data
from planbus.plans.secrets import Mask
from planbus.runs.views import quotes_an_error
from planbus.telemetry.logs import current_mask
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import (
    Answer,
    Ask,
    Continue,
    GiveUp,
    Intent,
    Propose,
    State,
    Unusable,
    WireIntent,
)
from planbus_schemas.messages import Decided, Stumbled
from planbus_schemas.outcomes import Cost
from planbus_schemas.plans import Limits

T = TypeVar("T")
_REPLY_REPAIRS = 2
_HALVINGS = 3


class ModelPlanner:
    """Plans with a language model, over its app's tools and whatever the app `uses`."""

    def __init__(
        self,
        model: str | Chat,
        *,
        planning: Planning = "auto",
        instructions: str = "",
        description: str = "",
        examples: Sequence[Mapping[str, Any]] = (),
        fallback: str | Sequence[str] = (),
        fill_model: str | Chat | None = None,
        memory_tokens: int = MEMORY_TOKENS,
        tool_tokens: int = TOOL_TOKENS,
    ) -> None:
        chat = _chat(model, fallback)
        fill_chat = chat if fill_model is None else _chat(fill_model, ())
        guidance = guidance_of(instructions, examples, memory_tokens, tool_tokens, planning)
        self._engine = ModelEngine(chat, fill_chat, guidance, _policy_model, description)

    async def __call__(self, state: State) -> Intent | Unusable:
        """The model's intent for the state. Nothing is repaired here, and a plan is not validated."""
        meter = COST_METER.get() or CostMeter(needs_price=False)
        session = _ModelSession(self._engine.model, self._engine.guidance, meter.needs_price)
        try:
            intent = await _consult(state, session)
        finally:
            meter.costs.append(session.cost)
        if not isinstance(intent, Propose):
            return intent
        plan, problems = parse_plan(intent.plan, Limits())
        if plan is None or problems:
            return Unusable(compact(intent.plan), list(map(str, problems)))
        return plan


@dataclass(frozen=True)
class ModelEngine:
    """What services use of a `ModelPlanner`. A separate class keeps these methods out of the API."""

    model: Chat
    fill_model: Chat
    guidance: Guidance
    #: Gives the model that a policy names.
    named_model: Callable[[str], Chat]
    #: What the app is for, as other planners and the clients of MCP and A2A are told.
    description: str

    def check(self) -> None:
        """Raise `BadInput` if a package, a provider or a key is missing. No model is asked."""
        for model in (self.model, self.fill_model):
            if isinstance(model, Model):
                model.check()

    async def decide(
        self,
        request: str,
        state: State,
        model: str | None,
        needs_price: bool = False,
        sink: TextSink | None = None,
    ) -> Decided | Stumbled:
        try:
            chat = self.named_model(model) if model else self.model
            session = _ModelSession(chat, self.guidance, needs_price)
            return Decided(request=request, intent=await _consult(state, session, sink), cost=session.cost)
        except ModelError as error:
            return error.as_reply(request)

    async def fill(self, blanks: Blanks, model: str | None) -> tuple[dict[str, Any], Cost]:
        """The arguments that `blanks` names, and no others."""
        chat = self.named_model(model) if model else self.fill_model
        session = _ModelSession(chat, self.guidance, blanks.needs_price)
        redacted = RedactedBlanks(replace(blanks, state=without_notes(blanks.state) or blanks.state))
        shown = redacted.blanks()

        def read(reply: Reply) -> dict[str, Any]:
            try:
                return read_filled(reply, blanks, redacted.restored)
            except Declined as why:
                message = (
                    f"Model {preview(reply.model)} was shown only part of what it needs ({why}). "
                    "Work in smaller pieces, or raise the planner's memory_tokens."
                )
                raise ModelError(message, final=True, cost=session.cost) from None

        return await session.ask_until_valid(
            lambda last: session.ask(partial(fill_prompt, shown, last=last)),
            read,
            f"could not fill {listing(blanks.names)}",
        )

    async def reply(self, call: PromptCall, model: str | None) -> tuple[Any, Cost]:
        """The result of a step's `prompt`."""
        chat = self.named_model(model) if model else self.fill_model
        session, mask = _ModelSession(chat, self.guidance, call.needs_price), current_mask() or Mask()
        return await session.ask_until_valid(
            lambda last: session.ask_whole(prompt_for(call, mask, last)),
            partial(read_result, expect=call.expect),
            "gave no usable reply",
        )


def engine_of(planner: object) -> ModelEngine | None:
    """None for a planner that is code."""
    return planner._engine if isinstance(planner, ModelPlanner) else None


def wrap_models(planner: ModelPlanner, wrap: Callable[[Chat], Chat]) -> ModelPlanner:
    """A copy that asks `wrap(model)` in place of every model, including those that a policy names."""
    engine, wrapped = planner._engine, copy(planner)
    wrapped._engine = replace(
        engine,
        model=wrap(engine.model),
        fill_model=wrap(engine.fill_model),
        named_model=lambda name: wrap(engine.named_model(name)),
    )
    return wrapped


class _ModelSession:
    """The model calls of one consult, fill or prompt step. Their cost is reported however it ends."""

    def __init__(self, model: Chat, guidance: Guidance, needs_price: bool) -> None:
        self._model = model
        self._needs_price = needs_price
        self.guidance = guidance
        self.cost = Cost()

    async def ask_until_valid(
        self, ask: Callable[[Rejected | None], Awaitable[Reply]], read: Callable[[Reply], T], failed: str
    ) -> tuple[T, Cost]:
        """`read` raises InvalidReply. `failed` words the error once the tries are used up."""
        last = None
        for _ in range(1 + _REPLY_REPAIRS):
            reply = await ask(last)
            try:
                return read(reply), self.cost
            except InvalidReply as error:
                last = Rejected(reply, error.args)
        assert last
        message = f"Model {preview(reply.model)} {failed} in {1 + _REPLY_REPAIRS} tries"
        raise ModelError(f"{message}: {'; '.join(last.problems)}", final=True, cost=self.cost)

    async def ask(self, build: Callable[[Guidance], Prompt], sink: TextSink | None = None) -> Reply:
        refused: tuple[Prompt, PromptTooLong] | None = None
        for halvings in range(1 + _HALVINGS):
            if halvings:
                memory, tools = self.guidance.memory_tokens, self.guidance.tool_tokens
                self.guidance = replace(self.guidance, memory_tokens=memory // 2, tool_tokens=tools // 2)
            prompt = build(self.guidance)
            if refused and prompt == refused[0]:
                continue
            try:
                return await self.ask_whole(prompt, sink)
            except PromptTooLong as error:
                refused = prompt, error
        assert refused
        raise refused[1]

    async def ask_whole(self, prompt: Prompt, sink: TextSink | None = None) -> Reply:
        try:
            reply = await self._model.ask(replace(prompt, needs_price=self._needs_price, sink=sink))
        except ModelError as error:
            self.cost = total_cost([self.cost, error.cost or Cost()])
            error.cost = self.cost if self.cost != Cost() else None
            raise
        self.cost = total_cost([self.cost, reply.cost])
        return reply


async def _consult(state: State, session: _ModelSession, sink: TextSink | None = None) -> WireIntent:
    if plan := awaiting_reads(state):
        return Propose(plan_data(plan))
    intent = await _ask_safely(state, session, sink)
    if not interruptions.leaves_pending_open(intent, state):
        return intent
    if not has_new_message(state):
        # The message was classified before the first added read.
        if isinstance(intent, Propose) and interruptions.follows_added_read(state):
            return interruptions.with_pending(intent, state)
        return intent
    question = partial(interruptions.classifying_prompt, RedactedState(state).state())
    wanted = interruptions.is_still_wanted(await session.ask(question))
    if isinstance(intent, Propose):
        return interruptions.with_pending(intent, state) if wanted else intent
    if wanted:
        return intent
    if wanted is None:
        # Nothing starts and nothing is dropped until the user's next message.
        return Ask(_user_text(intent) or "")
    # Its words may have said that the calls will be made.
    second = await _ask_safely(interruptions.as_cancelled(state), session, None)
    return without_pending(second.reply or "", state) if isinstance(second, Continue) else second


async def _ask_safely(state: State, session: _ModelSession, sink: TextSink | None) -> WireIntent:
    """An approver's note may steer a plan. Text for the user is generated again, without the note."""
    intent = await _ask(state, session, Draft(sink) if sink and may_answer(state) else None)
    if not (words := _user_text(intent)):
        return intent
    # Words that quote an error would be withheld from the user.
    quotes = quotes_an_error([failure.message for failure in state.failures.values()], words)
    if (redacted := without_errors(state) if quotes and state.thread else without_notes(state)) is None:
        return intent
    if not isinstance(intent, GiveUp):
        return await _ask(redacted, session)
    with suppress(ModelError):
        if isinstance(second := await _ask(redacted, session), GiveUp):
            return GiveUp(intent.reason, second.reply or second.reason)
    return GiveUp(intent.reason, "")


def _user_text(intent: WireIntent) -> str | None:
    """What the user would be told."""
    match intent:
        case Answer(value):
            return as_text(value)
        case Ask(text):
            return text
        case GiveUp(reason, reply):
            return reply or reason
        case Continue(reply):
            return reply
    return None


async def _ask(state: State, session: _ModelSession, draft: Draft | None = None) -> WireIntent:
    lookups: list[Lookup] = []
    shown = in_scope(without_secret_arguments((redacted := RedactedState(state)).state()))
    for _ in range(1 + LOOKUPS):
        reply = await session.ask(partial(planning_prompt, shown, lookups=lookups), draft)
        read = parse(reply, state, session.guidance.instructions)
        read = search_before_giving_up(read, shown, session.guidance, lookups) or read
        if not isinstance(read, Lookup):
            return redacted.reject_placeholders(read)
        lookups.append(read)
        if draft:
            draft.reset()
    return Unusable(
        reply.text[:1_000], [f"at most {LOOKUPS} things can be looked up. Decide with what is shown."]
    )


def _chat(model: str | Chat, fallback: str | Sequence[str]) -> Chat:
    names = [fallback] if isinstance(fallback, str) else fallback
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise BadInput(f"fallback is a model's name or a list of names, not {preview(fallback, 60)}.")
    if isinstance(model, str):
        return Model(model, *names)
    if names or not callable(getattr(model, "ask", None)):
        raise BadInput(
            f'Give the model by name, as in ModelPlanner("openai:MODEL"), not {preview(model, 60)}.'
        )
    return model


@lru_cache(maxsize=64)
def _policy_model(name: str) -> Model:
    """A model that the policy names gets only its own fallbacks, since the planner's may be forbidden."""
    try:
        return Model(name)
    except BadInput as error:
        raise ModelError(f"The policy picks a model that cannot be used. {error}", final=True) from None
