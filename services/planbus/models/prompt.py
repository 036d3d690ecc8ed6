"""Builds the planning prompt from a State. What changes least comes first, so that a server can cache it."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import takewhile

from planbus.common.json_values import compact
from planbus.models import functions, grounding, memory, system_prompt
from planbus.models.chat import Function, Prompt, Turn
from planbus.models.examples import example_turns, nearest_examples
from planbus.models.functions import Names
from planbus.models.guidance import Example, Guidance
from planbus.models.history import history_of
from planbus.models.intent_repair import intent_repair_turns
from planbus.models.lookups import FindTools, Lookup, lookup_turn
from planbus.models.previews import shown
from planbus.models.quoting import BYTES_PER_TOKEN, data, paragraphs, quote, size
from planbus.models.relevance import Selection, named, search, select
from planbus.models.signatures import signature
from planbus_schemas.codes import Code, Reason, StepStatus
from planbus_schemas.intents import GiveUp, Message, State
from planbus_schemas.tools import ToolSpec

_APPS = 12
#: From a tool's name, and whether `again` is offered.
_FunctionOf = Callable[[str, bool], Function]


def planning_prompt(state: State, guidance: Guidance, lookups: Sequence[Lookup] = ()) -> Prompt:
    budget, names = guidance.memory_tokens * BYTES_PER_TOKEN, Names(state)
    planning = "ahead" if state.ahead else guidance.planning
    examples, function_of = nearest_examples(state, guidance), _tool_functions(state, guidance, names)
    tools = _selection(state, guidance, lookups, names, examples, function_of)
    notes = [_hidden(tools, names), _server_notes(state, tools, guidance.tool_tokens * BYTES_PER_TOKEN // 4)]
    is_dispute = grounding.settles_dispute(state)
    # A follow-up or a dispute may need no function, and examples show better what to call.
    is_guided = examples or state.thread or grounding.split_conversation(state)[0] or is_dispute
    rule = system_prompt.AHEAD_AFTER_GOAL if planning == "ahead" else system_prompt.AFTER_GOAL
    history = history_of(state, names, budget, planning, paragraphs(notes), "" if is_guided else rule)
    can_continue = bool(grounding.unfinished_steps(state)) and not grounding.why_cannot_continue(state)
    is_paused = can_continue and not grounding.is_interrupted(state)
    again = _was_stopped_for_repeat(state)

    # In a thread, words alone ask or decline. Given `ask_user`, a model parks the run even for a greeting.
    offered = [] if state.thread else [functions.ASK_FUNCTION, functions.GIVE_UP_FUNCTION]
    apps = sorted(state.apps)[:_APPS]
    if planning == "ahead":
        targets = [*map(names.of_tool, tools.shown), *map(names.of_app, apps)]
        offered.append(
            functions.plan_function(detailed=True, again=again, tools=targets, every_kind=bool(examples))
        )
    elif planning == "auto" or is_paused:
        offered.append(
            functions.plan_function(detailed=bool(examples), again=again, every_kind=bool(examples))
        )
    offered += [functions.FIND_TOOLS_FUNCTION] * bool(tools.hidden)
    if planning != "ahead":
        offered += [function_of(name, again) for name in tools.shown]
        offered += [
            functions.app_function(
                names.of_app(app),
                state.apps[app],
                state.app_inputs.get(app),
                _each_tool_bytes(guidance),
                again=again,
            )
            for app in apps
        ]
    offered += [functions.VIEW_FUNCTION] * (not history.complete)
    system = [
        system_prompt.RULES,
        system_prompt.AHEAD * (planning == "ahead"),
        guidance.instructions,
        _signatures(state, tools, apps, guidance, names) if planning == "ahead" else "",
    ]
    latest = paragraphs(
        [
            memory.events(state, budget // 4),
            system_prompt.PAUSED * is_paused,
            system_prompt.TAKEN_BACK * _was_taken_back(state),
            system_prompt.REPLACED * _was_replaced(state),
            system_prompt.DISPUTE * is_dispute,
        ]
    )
    if isinstance(last := history.turns[-1], Message) and last.role == "assistant":
        since = memory.progress(state, budget // 4, only={step.id for step in grounding.plan_steps(state)})
        latest = paragraphs([since.text, latest, system_prompt.RESUMED])
    turns: list[Turn] = [
        *example_turns(examples, state, names, planning, budget),
        *history.turns,
        *[Message("user", latest)] * bool(latest),
        *intent_repair_turns(state, names, budget, planning),
        *(lookup_turn(each, state, names, budget // 2) for each in lookups),
    ]
    return Prompt(paragraphs(system), turns, functions=tuple(offered), dated=True)


def search_before_giving_up(
    read: object, state: State, guidance: Guidance, lookups: Sequence[Lookup]
) -> FindTools | None:
    """If a model gives up without searching for tools, search for hidden ones that match its reason."""
    if not isinstance(read, GiveUp) or lookups or grounding.unresolved_failures(state):
        return None
    names, examples = Names(state), nearest_examples(state, guidance)
    tools = _selection(state, guidance, (), names, examples, _tool_functions(state, guidance, names))
    unseen = set(search(state.tools, read.reason)) - set(tools.shown)
    return FindTools(read.reason) if unseen else None


def _was_stopped_for_repeat(state: State) -> bool:
    """Only then is `again` offered, since a small model sets any flag that it is shown."""
    rejected = any(it.reason is Reason.REJECTED and "`again: true`" in it.message for it in state.triggers)
    return rejected or any(failure.code is Code.REPEATS_EFFECT for failure in state.failures.values())


def _was_taken_back(state: State) -> bool:
    statuses = (state.statuses.get(step.id) for step in grounding.unfinished_steps(state))
    return grounding.has_new_message(state) and StepStatus.CANCELLED in statuses


def _was_replaced(state: State) -> bool:
    """A step that is dropped before it starts leaves no turn, so a model could take its work for done."""
    return bool(state.thread and grounding.versions_of(state).keys() - state.statuses.keys())


def _each_tool_bytes(guidance: Guidance) -> int:
    return max(guidance.tool_tokens * BYTES_PER_TOKEN // 4, 600)


def _tool_functions(state: State, guidance: Guidance, names: Names) -> _FunctionOf:
    """A tool's function is built once, though it is both measured and offered."""
    budget, outline = _each_tool_bytes(guidance), guidance.planning != "stepwise"

    @cache
    def function_of(name: str, again: bool) -> Function:
        tool = state.tools[name]
        return functions.tool_function(names.of_tool(name), tool, budget, outline=outline, again=again)

    return function_of


def _signatures(state: State, tools: Selection, apps: list[str], guidance: Guidance, names: Names) -> str:
    """A model that is to plan ahead gets no function for a tool, or it would call that."""
    lines = [
        signature(names.of_tool(name), state.tools[name], _each_tool_bytes(guidance)) for name in tools.shown
    ]
    for app in apps:
        about, args = f"(another agent) {state.apps[app]}", functions.app_arguments(state.app_inputs.get(app))
        spec = ToolSpec(name=app, description=about, args=args, effect="write")
        lines.append(signature(names.of_app(app), spec, _each_tool_bytes(guidance)))
    return data(system_prompt.TOOLS, lines)


def _selection(
    state: State,
    guidance: Guidance,
    lookups: Sequence[Lookup],
    names: Names,
    examples: list[Example],
    function_of: _FunctionOf,
) -> Selection:
    """Results, which are untrusted, do not affect the choice."""

    def bytes_of(name: str) -> int:
        function = function_of(name, False)
        return size(compact([function.name, function.description, function.parameters]))

    in_examples = [name for example in examples for name in sorted(example.tools)]
    first = [*named(state.tools, state.goal), *named(state.tools, guidance.instructions), *in_examples]
    queries = [each.query for each in lookups if isinstance(each, FindTools)]
    reply = quote(state.rejected)
    rejected = named({names.of_tool(name): tool for name, tool in state.tools.items()}, reply)
    added = [
        *(step.tool for step in grounding.steps_of(state).values()),
        *named(state.tools, reply),
        *(names.target(function)[1] for function in rejected),
        *(name for query in queries for name in search(state.tools, query)),
    ]
    return select(state.tools, _topic(state), first, added, guidance.tool_tokens * BYTES_PER_TOKEN, bytes_of)


def _topic(state: State) -> str:
    """A follow-up such as "and close it" says little without the turns before it."""
    earlier = state.messages if state.thread else grounding.split_conversation(state)[0]
    turns = [each.content[:2_000] for each in earlier[:-9:-1] if each.role == "user"]
    return "\n".join(dict.fromkeys([state.goal[:2_000], *turns]))


def _hidden(tools: Selection, names: Names) -> str:
    if not tools.hidden:
        return ""
    title = system_prompt.MORE_TOOLS.format(count=tools.hidden)
    among = ", among them:" if len(tools.listed) < tools.hidden else ":"
    return data(title + among, [" ".join(map(names.of_tool, tools.listed))]) or f"{title}."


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
    """The start that their functions' names share. The name of a server may have dots too."""
    columns = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return "_".join([*(each[0] for each in takewhile(lambda each: len(set(each)) == 1, columns)), "*"])
