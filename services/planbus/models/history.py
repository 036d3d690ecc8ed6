"""A run so far as a conversation: recent calls as the model's own turns, and older ones as a digest.

A turn is written in the same way at every consultation, so that a provider can cache all but the last.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from planbus.models import memory, system_prompt
from planbus.models.chat import Exchange, FunctionCall, Turn
from planbus.models.functions import PLAN, Names
from planbus.models.grounding import split_conversation, steps_of, unfinished_steps, versions_of
from planbus.models.previews import length, shares, shown
from planbus.models.quoting import paragraphs, prose, quote, quote_json, size
from planbus.models.steps import is_plain_call, written_call, written_step
from planbus.plans.references import Reference
from planbus_schemas.codes import Code, StepStatus
from planbus_schemas.intents import Message, State
from planbus_schemas.plans import Step

# A turn with more steps is shown only in the digest.
_MAX_STEPS = 32
# At most twice this many turns are recent.
_WINDOW = 32
# What a call and its result take besides their values.
_CALL_BYTES = 200
# What a chat template writes around them.
_FRAME_BYTES = 80
_UNFINISHED: dict[StepStatus | None, str] = {
    StepStatus.RUNNING: system_prompt.RUNNING,
    StepStatus.WAITING: system_prompt.WAITING,
    StepStatus.CANCELLED: system_prompt.CANCELLED,
    StepStatus.SKIPPED: system_prompt.SKIPPED,
}


@dataclass
class PromptHistory:
    turns: list[Turn]
    #: No value that the model could look at was cut or left out.
    complete: bool


@dataclass
class _Entry:
    """A version's steps, or a question to the user with its reply."""

    steps: list[Step] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    complete: bool = True


def history_of(
    state: State, names: Names, budget: int, planning: str, notes: str, rule: str
) -> PromptHistory:
    """`notes` go before the goal, and `rule` after it."""
    earlier, later = split_conversation(state)
    calls = _past_turns(state, names, planning)
    said = sum(size(each.content) for each in earlier[-200:]) + sum(map(_size, calls.values()))
    needs = [said, size(memory.context(state, budget).text)]
    for_earlier, for_context = shares(needs, budget // 2)
    context = memory.context(state, for_context + 8)
    opening = _latest(earlier, calls, for_earlier, budget)
    # The goal is never cut. If it does not fit, the run fails and says so.
    parts = [notes, context.text, prose(state.goal, size(state.goal)) or "Go on.", rule]
    goal = Message("user", paragraphs(parts))
    budget -= _size(opening) + size(context.text)

    entries = list(_entries(state, later))
    writer = _Writer(state, names, budget * 3 // 4, planning)
    recent = _recent(entries, writer)
    turns = [turn for entry in recent for turn in entry.turns]
    # With no recent turn there is no prefix to keep, so the digest has the whole budget.
    older = memory.progress(
        state,
        budget // 4 if recent else budget,
        without={step.id for entry in recent for step in entry.steps},
        messages=[each for entry in entries[: len(entries) - len(recent)] for each in entry.messages],
    )
    digest = [Message("user", older.text)] * bool(older.text)
    complete = context.complete and older.complete and all(entry.complete for entry in recent)
    return PromptHistory([*opening, goal, *digest, *turns], complete)


def _past_turns(state: State, names: Names, planning: str) -> dict[int, list[Turn]]:
    """The calls of a thread's earlier runs, by the place of the message that follows them."""
    turns: dict[int, list[Turn]] = {}
    for past in state.past_calls:
        name, args = names.of_tool(past.tool), past.args
        if planning == "ahead":
            name, args = PLAN, {"steps": [{"id": "s", "tool": name, "args": args}]}
        result = system_prompt.PAST_FAILURE if past.result is None else quote_json(past.result)
        turns.setdefault(past.message, []).append(Exchange([FunctionCall(name, quote(args))], [result]))
    return turns


def _latest(messages: Sequence[Message], calls: dict[int, list[Turn]], budget: int, whole: int) -> list[Turn]:
    """As many of the last messages as fit, from one of the user's, with the calls that led to them."""
    kept: list[Turn] = []
    left, count = budget, 0
    for at, message in reversed(list(enumerate(messages))):
        text = prose(message.content, max(left, budget // 4)) or "…"
        if kept and size(text) > left:
            break
        left, count = left - size(text), count + 1
        kept.append(Message(message.role, text))
        for turn in reversed(calls.get(at, [])):
            # One large result must not push out the conversation before it.
            if (need := _size([turn])) <= min(left, whole // 4):
                left -= need
                kept.append(turn)
    if kept and (count < len(messages) or not isinstance(kept[-1], Message) or kept[-1].role != "user"):
        kept.append(Message("user", "(Earlier messages are not shown.)"))
    return [*reversed(kept)]


def _entries(state: State, later: list[Message]) -> Iterator[_Entry]:
    """In the order in which they happened. An unfinished step counts as part of the latest version."""
    steps = steps_of(state)
    last = max(len(state.versions) - 1, 0)
    version_of = versions_of(state) | {step.id: last for step in unfinished_steps(state)}
    groups: dict[int, list[Step]] = {}
    for key in dict.fromkeys([*version_of, *steps]):
        if key in steps:
            groups.setdefault(version_of.get(key, 0), []).append(steps[key])
    said = 0
    for at in sorted(groups):
        before = state.versions[at].messages - (len(state.messages) - len(later)) if state.versions else 0
        if before > said:
            yield _Entry(messages=later[said:before])
            said = before
        yield _Entry(groups[at])
    if later[said:]:
        yield _Entry(messages=later[said:])


def _recent(entries: list[_Entry], writer: "_Writer") -> list[_Entry]:
    """When the turns outgrow their budget, half of it is freed at once, so the prefix seldom changes."""
    recent: list[_Entry] = []
    sizes: list[int] = []
    for entry in entries[max(len(entries) // _WINDOW - 1, 0) * _WINDOW :]:
        writer.write(entry)
        if not entry.turns:
            recent, sizes = [], []
            continue
        recent.append(entry)
        sizes.append(_size(entry.turns))
        if sum(sizes) > writer.budget:
            while len(recent) > 1 and sum(sizes) > writer.budget // 2:
                del recent[0], sizes[0]
    return recent


def _size(turns: Sequence[Turn]) -> int:
    return sum(
        size(turn.content)
        if isinstance(turn, Message)
        else sum(size(call.name + call.arguments) + _FRAME_BYTES for call in turn.calls)
        + sum(map(size, turn.results))
        for turn in turns
    )


class _Writer:
    """Writes an entry's turns within `budget`, or none if they cannot fit."""

    def __init__(self, state: State, names: Names, budget: int, planning: str) -> None:
        self._state = state
        self._names = names
        self._planning = planning
        self.budget = budget

    def write(self, entry: _Entry) -> None:
        ids = {step.id for step in entry.steps}
        if entry.messages:
            given = shares([size(each.content) for each in entry.messages], self.budget)
            entry.turns = [
                Message(each.role, prose(each.content, share) or "…")
                for each, share in zip(entry.messages, given, strict=True)
            ]
        elif len(ids) > min(_MAX_STEPS, self.budget // (2 * _CALL_BYTES)):
            return
        elif self._planning != "ahead" and all(is_plain_call(step, ids) for step in entry.steps):
            self._calls(entry)
        else:
            self._plan(entry, ids)

    def _calls(self, entry: _Entry) -> None:
        calls = [written_call(step, self._state, self._names) for step in entry.steps]
        values: list[Any] = [
            *(args for _, args in calls),
            *(self._state.results.get(it.id) for it in entry.steps),
        ]
        needs = [length(value, self.budget) for value in values]
        given = shares(needs, self.budget - _CALL_BYTES * len(calls))
        written = [
            FunctionCall(name, quote(shortened(args, share)))
            for (name, _), args, share in zip(calls, values, given, strict=False)
        ]
        results = [self._result(*each) for each in zip(entry.steps, given[len(calls) :], strict=True)]
        entry.turns, entry.complete = [Exchange(written, results)], needs[len(calls) :] == given[len(calls) :]

    def _result(self, step: Step, budget: int) -> str:
        state = self._state
        if failure := state.failures.get(step.id):
            error = f"Error ({failure.code}): {shown(failure.message, self.budget // _MAX_STEPS + 600)}"
            return f"{error} {self._advice(step.id)}"
        if step.id not in state.results:
            return _UNFINISHED.get(state.statuses.get(step.id), system_prompt.NOT_RUN)
        text = shown(value := state.results[step.id], budget)
        is_cut = length(value, budget) > budget
        if not isinstance(value, dict | list):
            # Given a bare value, a small model takes the call for unanswered and repeats it.
            text = f'{{"result":{text}}}'
        if changed := state.corrections.get(step.id):
            text += f" {system_prompt.CORRECTED.format(args=shown(changed, 600))}"
        return f"{text} {system_prompt.CUT.format(reference=Reference(step.id))}" if is_cut else text

    def _advice(self, key: str) -> str:
        if self._state.failures[key].code in (Code.DENIED, Code.NOT_GRANTED):
            return system_prompt.DENIED
        can_replace = self._planning != "stepwise" and len(self._state.tools) > 1
        return " ".join([system_prompt.FAILED, *[system_prompt.REPLACE.format(id=key)] * can_replace])

    def _plan(self, entry: _Entry, ids: set[str]) -> None:
        state, share = self._state, self.budget // (3 * len(ids))
        steps = [written_step(step, state, self._names) for step in entry.steps]
        plan: dict[str, Any] = {"steps": [shortened(step, share) for step in steps]}
        call = FunctionCall(PLAN, quote(plan))
        digest = memory.progress(state, self.budget - size(call.arguments) - _CALL_BYTES * 2, only=ids)
        advice = [self._advice(step.id) for step in entry.steps if step.id in state.failures][:1]
        entry.turns, entry.complete = [Exchange([call], ["\n".join([digest.text, *advice])])], digest.complete


def shortened(members: dict[str, Any], budget: int) -> dict[str, Any]:
    """A call's arguments must stay an object, so a long one is replaced with its preview, as text."""
    if length(members, budget) <= budget:
        return members
    names = list(members)[: max(budget // 40, 1)]
    given = shares([length(members[name], budget) for name in names], budget - 20 * len(names))
    return {
        name[:64]: value if length(value := members[name], share) <= share else shown(value, share * 2 // 3)
        for name, share in zip(names, given, strict=True)
    }
