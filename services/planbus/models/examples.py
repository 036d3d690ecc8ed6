"""Picks the user's examples that are nearest to the goal, and writes them for the prompt."""

from planbus.models import memory, system_prompt
from planbus.models.chat import Exchange, FunctionCall, Turn
from planbus.models.functions import ASK, GIVE_UP, PLAN, Names
from planbus.models.guidance import Example, Guidance
from planbus.models.quoting import paragraphs, prose, quote
from planbus.models.relevance import nearest
from planbus.models.steps import Written, is_plain_call, written_call, written_step
from planbus.plans.references import dependencies
from planbus_schemas.intents import Answer, Ask, GiveUp, Message, State
from planbus_schemas.plans import Plan

_SHOWN = 3


def nearest_examples(state: State, guidance: Guidance) -> list[Example]:
    """An example is left out if it would tempt the model with a tool that this run may not use."""
    usable = [example for example in guidance.examples if example.tools <= state.tools.keys()]
    return [usable[at] for at in sorted(nearest([each.goal for each in usable], state.goal)[:_SHOWN])]


def example_turns(
    examples: list[Example], state: State, names: Names, planning: str, budget: int
) -> list[Turn]:
    """A small model follows a turn of its own, and overlooks the same example in the system prompt."""
    turns: list[Turn] = []
    for example in examples:
        given = memory.digest(State(input=example.input, results=example.results), budget, ()).text
        asked = Message("user", paragraphs([system_prompt.EXAMPLE, given, prose(example.goal, budget)]))
        if isinstance(example.reply, Answer):
            value = example.reply.value
            turns += [
                asked,
                Message("assistant", prose(value, budget) if isinstance(value, str) else quote(value)),
            ]
        elif calls := [
            FunctionCall(name, quote(args)) for name, args in _calls(example.reply, state, names, planning)
        ]:
            turns += [asked, Exchange(calls, [system_prompt.EXAMPLE_RESULT] * len(calls))]
    return turns


def _calls(
    reply: Plan | Ask | GiveUp, state: State, names: Names, planning: str
) -> list[tuple[str, Written]]:
    if isinstance(reply, Ask):
        return [(ASK, {"question": reply.text})]
    if isinstance(reply, GiveUp):
        return [(GIVE_UP, {"reason": reply.reason})]
    ids = {step.id for step in reply.steps}
    is_plain = reply.answer is None and all(is_plain_call(step, ids) for step in reply.steps)
    if planning == "stepwise" or (planning == "auto" and is_plain):
        first = [
            step for step in reply.steps if is_plain_call(step, ids) and ids.isdisjoint(dependencies(step))
        ]
        return [written_call(step, state, names) for step in first]
    steps = [written_step(step, state, names) for step in reply.steps]
    return [(PLAN, {"steps": steps} | ({} if reply.answer is None else {"answer": reply.answer}))]
