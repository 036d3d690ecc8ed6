"""Builds the planning prompt from a State. What changes least comes first, so that a server can cache it."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from planbus.models import grounding, system_prompt
from planbus.models.chat import Prompt
from planbus.models.dialect import message_for_model, reply_for_model
from planbus.models.guidance import Example, Guidance, guidance_of
from planbus.models.memory import digest
from planbus.models.parsing import FindTools, Lookup, ViewResult
from planbus.models.previews import shown
from planbus.models.quoting import BYTES_PER_TOKEN, data, prose, quote
from planbus.models.relevance import Selection, named, search, select
from planbus.models.reply_schema import reply_schema
from planbus.plans.references import INPUT, BadReference, resolve, whole_reference
from planbus_schemas.codes import Code, Reason
from planbus_schemas.intents import GiveUp, Message, State

#: How many times a model may look something up in one consultation.
LOOKUPS = 3

_PROBLEMS = 12
_APPS = 30
_SAMPLES = guidance_of(examples=system_prompt.SAMPLES).examples


def planning_prompt(state: State, guidance: Guidance, lookups: Sequence[Lookup] = ()) -> Prompt:
    budget = guidance.memory_tokens * BYTES_PER_TOKEN
    tools = _selection(state, guidance, lookups)
    looked = [_view_result(each, state, budget // 2) for each in lookups if isinstance(each, ViewResult)]
    memory = digest(state, guidance.memory_tokens)

    apps = sorted(state.apps)[:_APPS]
    may_look = len(lookups) < LOOKUPS
    offered = {
        "plan": bool(tools.shown or apps),
        "answer": not grounding.why_cannot_answer(state),
        "continue": not grounding.why_cannot_continue(state),
        "ask": True,
        "find_tools": may_look and tools.hidden > 0,
        "look": may_look and not memory.complete,
        "give_up": True,
    }
    searches = [quote(each.query) for each in lookups if isinstance(each, FindTools)]
    parts = [
        _tools(tools),
        _server_notes(state, tools, guidance.tool_tokens * BYTES_PER_TOKEN // 4),
        data(system_prompt.APPS, [f"{quote(app)} {shown(state.apps[app], 300)}" for app in apps]),
        f"Goal: {prose(state.goal, 4 * budget)}",
        memory.text,
        data("You looked at:", looked),
        data("The tools above now include the best matches for:", searches),
        " ".join(_advice(state, offered)),
    ]
    turns = [
        *_examples(_usable(state, guidance), guidance),
        Message("user", _join(parts)),
        *_repair_turns(state, budget),
    ]
    system = _join([system_prompt.RULES, guidance.instructions and f"Instructions:\n{guidance.instructions}"])
    intents = [intent for intent, possible in offered.items() if possible]
    return Prompt(system, turns, reply_schema(state, tools.shown, apps, intents))


def search_before_giving_up(
    read: object, state: State, guidance: Guidance, lookups: Sequence[Lookup]
) -> FindTools | None:
    """If a model gives up without searching for tools, search for hidden ones that match its reason."""
    if not isinstance(read, GiveUp) or lookups or grounding.unresolved_failures(state):
        return None
    unseen = set(search(state.tools, read.reason)) - _selection(state, guidance, ()).shown.keys()
    return FindTools(read.reason) if unseen else None


def _selection(state: State, guidance: Guidance, lookups: Sequence[Lookup]) -> Selection:
    return select(state.tools, _topic(state), _needed(state, guidance, lookups), guidance.tool_tokens)


def _usable(state: State, guidance: Guidance) -> list[Example]:
    """An example would tempt the model with a tool that this run may not use."""
    return [example for example in guidance.examples if example.tools <= state.tools.keys()]


def _join(parts: Sequence[str]) -> str:
    return "\n\n".join(filter(None, parts))


def _topic(state: State) -> str:
    """A follow-up such as "and close it" says little without the turns before it."""
    turns = [each.content[:2_000] for each in state.messages[:-9:-1] if each.role == "user"]
    return "\n".join(dict.fromkeys([state.goal[:2_000], *turns]))


def _needed(state: State, guidance: Guidance, lookups: Sequence[Lookup]) -> list[str]:
    """The tools to show before any others. Results, which are untrusted, do not affect the choice."""
    queries = [each.query for each in reversed(lookups) if isinstance(each, FindTools)]
    steps = grounding.plan_steps(state)
    problems = [trigger.message for trigger in state.triggers if trigger.reason is Reason.REJECTED]
    return [
        *(name for query in queries for name in search(state.tools, query)),
        *named(state.tools, quote(state.rejected)),
        *(step.tool for step in steps if step.id not in state.results),
        *named(state.tools, state.goal),
        *(step.tool for step in steps),
        *named(state.tools, " ".join([*problems, guidance.instructions])),
        *(name for example in _usable(state, guidance) for name in sorted(example.tools)),
    ]


def _tools(tools: Selection) -> str:
    described = data("Tools:", tools.shown.values()) or "There are no tools."
    if not tools.hidden:
        return described
    title = f"There are {tools.hidden:,} more tools"
    among = ", among them:" if len(tools.listed) < tools.hidden else ":"
    return _join([described, data(title + among, [" ".join(tools.listed)]) or f"{title}."])


def _server_notes(state: State, tools: Selection, budget: int) -> str:
    """The instructions of the MCP servers whose tools are shown. They share the budget."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name in sorted(tools.shown):
        if notes := state.tools[name].instructions:
            groups.setdefault((name.partition(".")[0], notes), []).append(name)
    lines = [
        f"{quote(_pattern_of(names))} {shown(notes, budget // len(groups))}"
        for (_, notes), names in groups.items()
    ]
    return data(system_prompt.SERVER_NOTES, lines)


def _pattern_of(names: list[str]) -> str:
    """The name of a server may have dots too."""
    columns = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return ".".join([*(each[0] for each in takewhile(lambda each: len(set(each)) == 1, columns)), "*"])


def _advice(state: State, offered: dict[str, bool]) -> list[str]:
    # After a rejection the situation is still the one that the rejected reply was for.
    reasons = [trigger.reason for trigger in state.triggers if trigger.reason is not Reason.REJECTED]
    reason = min(reasons, key=list(Reason).index, default=Reason.START) if state.triggers else state.reason
    failed = grounding.unresolved_failures(state)
    advice = [system_prompt.FAILED if failed else system_prompt.situation(reason)]
    if any(failure.code in (Code.DENIED, Code.NOT_GRANTED) for failure in state.failures.values()):
        advice.append(system_prompt.DENIED)
    if state.failures:
        advice.append(system_prompt.OWN_WORDS)
    if state.plan and reason is not Reason.FINISHED:
        advice.append(system_prompt.REVISING)
    if grounding.may_repeat(state):
        advice.append(system_prompt.AGAIN)
    for ground in (grounding.CONVERSATION, grounding.FACTS):
        if offered["answer"] and ground in grounding.grounds(state):
            advice.append(f'If the answer is in the {ground} and no tool is needed, base it on "{ground}".')
    advice += [system_prompt.FIND_TOOLS] * offered["find_tools"] + [system_prompt.LOOK] * offered["look"]
    if offered["answer"] and reason is Reason.FINISHED:
        # After pages of results, a model has lost sight of the question.
        advice.append(f"{system_prompt.ANSWERING} {prose(state.goal, 600)}")
    return list(filter(None, advice))


def _examples(examples: Sequence[Example], guidance: Guidance) -> list[Message]:
    turns = []
    for example in examples or _SAMPLES:
        tools = "" if examples else _tools(select(system_prompt.SAMPLE_TOOLS, "", (), guidance.tool_tokens))
        progress = digest(example.state, guidance.memory_tokens).text
        advice = system_prompt.situation(Reason.FINISHED) if example.state.results else ""
        parts = ["An example.", tools, f"Goal: {example.state.goal}", progress, advice]
        turns += [Message("user", _join(parts)), Message("assistant", quote(reply_for_model(example.intent)))]
    return turns


def _repair_turns(state: State, budget: int) -> list[Message]:
    problems = [
        (f"step {trigger.step}: " if trigger.step else "") + message_for_model(trigger.message)
        for trigger in state.triggers
        if trigger.reason is Reason.REJECTED
    ]
    if not problems:
        return []
    if state.rejected is None:
        reply = "(a reply too long to repeat)"
    elif state.rejected.get("intent") == "unusable":
        reply = prose(str(state.rejected.get("text")), budget // 2).strip() or "(an empty reply)"
    else:
        reply = shown(reply_for_model(state.rejected), budget)
    # Escaped quotes, in a message that is all about JSON, confuse a small model.
    lines = [shown(problem.replace('"', "'"), 600) for problem in problems[:_PROBLEMS]]
    lines += [f"…({len(problems):,} problems)"] * (len(problems) > _PROBLEMS)
    return [Message("assistant", reply), Message("user", data(system_prompt.REPAIR, lines))]


def _view_result(look: ViewResult, state: State, budget: int) -> str:
    reference = look.path if whole_reference(look.path) else f"${{{look.path}}}"
    label = f"{shown(look.path, 200)} from {look.start}"
    try:
        value: Any = resolve(reference, {**state.results, INPUT: state.input}.__getitem__)
    except BadReference as error:
        return f"{label} is not there: {shown(str(error), 600)}"
    if isinstance(value, dict) and look.start:
        value = dict(list(value.items())[look.start :])
    return f"{label}: {shown(value[look.start :] if isinstance(value, str | list) else value, budget)}"
