"""Summarises a run's state for a model, within a budget of bytes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import msgspec

from planbus.models.grounding import (
    lookup_in,
    plan_steps,
    skipped_steps,
    split_conversation,
    steps_of,
    tolerated,
)
from planbus.models.previews import length, shares, shown
from planbus.models.quoting import data, size
from planbus.plans.references import BadReference, dependencies, resolve, roots
from planbus.runs.side_effects import FATES
from planbus.runs.tasks import step_id_of
from planbus_schemas.codes import Reason, StepStatus
from planbus_schemas.intents import Message, State, Trigger
from planbus_schemas.plans import Step

# An entry is left out rather than shown in fewer bytes than this.
_MIN_ENTRY_BYTES = 240
_LABEL_BYTES = 140
_FOOTNOTE_BYTES = 48
# The longest `for_each` that is shown item by item, and the most results that are shown with their calls.
_MAX_PAIRED = 12
_MAX_DETAILED = 200


@dataclass(frozen=True)
class Digest:
    text: str
    #: Nothing was cut or left out.
    complete: bool


class _Entry(NamedTuple):
    name: str | None
    value: Any
    note: str = ""

    def label(self) -> str:
        name = "" if self.name is None else shown(self.name, _LABEL_BYTES)
        return f"{name} {self.note.strip()}".strip() + ": "


class _Section(NamedTuple):
    title: str
    #: The most important first.
    entries: list[_Entry]
    #: The entries are printed in reverse, as for a conversation, whose latest turn matters most.
    backwards: bool = False


def context(state: State, budget: int) -> Digest:
    """What the run was given."""
    return _render(_given(state), budget)


def progress(
    state: State,
    budget: int,
    *,
    only: Collection[str] | None = None,
    without: Collection[str] = (),
    messages: Sequence[Message] = (),
) -> Digest:
    """What has become of some of the steps. `messages` are questions to the user and the replies."""

    def is_wanted(key: str) -> bool:
        step = step_id_of(key)
        return step not in without and (only is None or step in only)

    sections = [
        _Section("Results:", _results(state, is_wanted, (), with_calls=only is None)),
        _Section(
            "Arguments that an approver changed before the call:",
            [_Entry(key, args) for key, args in state.corrections.items() if is_wanted(key)],
        ),
        _Section("Failed steps:", _failures(state, is_wanted)),
        _Section("Unfinished steps:", _unfinished(state, is_wanted)),
        _Section("Skipped, as a condition did not hold:", _skipped(state, is_wanted)),
        _Section("Your questions, and the replies:", _turns(messages), backwards=True),
    ]
    return _render(sections, budget)


def events(state: State, budget: int) -> str:
    """Rejections, replies and failures are left out, since the turns show them."""
    wanted = (Reason.CONTRADICTION, Reason.REPLAN)
    entries = [_event(trigger, state) for trigger in state.triggers if trigger.reason in wanted]
    return _render([_Section("What has just happened:", entries)], budget).text


def digest(state: State, budget: int, focus: Sequence[str]) -> Digest:
    """The whole state, for a fill or an example. `focus` names the steps whose results matter most."""
    earlier, later = split_conversation(state)
    sections = [
        _Section("Earlier conversation:", _turns(earlier), backwards=True),
        *_given(state),
        _Section("Results:", _results(state, lambda _: True, focus)),
        _Section("Your questions, and the replies:", _turns(later), backwards=True),
    ]
    return _render(sections, budget)


def _given(state: State) -> list[_Section]:
    return [
        _Section("Side effects of earlier runs:", _effects(state)),
        _Section("Input:", [_Entry(name, value) for name, value in state.input.items()]),
        _Section("Facts:", _facts(state)),
    ]


def _render(sections: list[_Section], budget: int) -> Digest:
    sections = [section for section in sections if section.entries]
    frames = [size(data(section.title, ["-"])) + 2 for section in sections]
    budget -= sum(frames)
    needs = [_need(section.entries, budget) for section in sections]
    blocks = []
    for section, need, share in zip(sections, needs, shares(needs, budget), strict=True):
        lines = _lines(section.entries, share, complete=need <= share)
        blocks.append(data(section.title, lines[::-1] if section.backwards else lines))
    return Digest("\n\n".join(blocks), complete=not needs or sum(needs) <= budget)


def _need(entries: list[_Entry], most: int) -> int:
    total = 0
    for entry in entries:
        if total > most:
            break
        total += size(entry.label()) + length(entry.value, most) + 1
    return total


def _lines(entries: list[_Entry], budget: int, *, complete: bool) -> list[str]:
    if complete:
        return [entry.label() + shown(entry.value, budget) for entry in entries]
    budget -= _FOOTNOTE_BYTES
    labels: list[str] = []
    needs: list[int] = []
    reserved = 0
    for entry in entries:
        label, need = entry.label(), max(length(entry.value, budget), 3)
        # The first few get enough to show their shape, however many follow.
        least = min(need, max(_MIN_ENTRY_BYTES, budget // 6) if len(labels) < 3 else _MIN_ENTRY_BYTES)
        if reserved + size(label) + 1 + (least if labels else 3) > budget:
            break
        reserved += size(label) + 1 + least
        labels.append(label)
        needs.append(need)
    budget -= sum(size(label) + 1 for label in labels)
    first = shares([min(need, max(_MIN_ENTRY_BYTES, budget // 6)) for need in needs[:3]], budget)
    floors = first + [0] * (len(needs) - len(first))
    more = shares([need - floor for need, floor in zip(needs, floors, strict=True)], budget - sum(first))
    lines = [
        label + shown(entry.value, floor + extra)
        for label, entry, floor, extra in zip(labels, entries, floors, more, strict=False)
    ]
    left_out = len(entries) - len(lines)
    return lines + [f"…({left_out:,} more are not shown)"] * (left_out > 0)


def _turns(messages: Sequence[Message]) -> list[_Entry]:
    return [_Entry(None, each.content, "user" if each.role == "user" else "you") for each in messages[::-1]]


def _effects(state: State) -> list[_Entry]:
    """The latest come first, and those that were undone last."""
    names = {tool.pool: name for name, tool in state.tools.items()}
    # A thread's earlier calls are shown as turns. Seen twice, they draw a small model from the message.
    as_turns = {call.tool for call in state.past_calls if call.result is not None}
    effects = [
        it
        for it in state.effects
        if it.needs_again or it.fate != "took_effect" or names.get(it.pool) not in as_turns
    ]
    return [
        _Entry(names.get(it.pool, it.pool), [it.args, *it.within] if it.within else it.args, FATES[it.fate])
        for it in sorted(effects, key=lambda it: it.fate != "undone")[::-1]
    ]


def _facts(state: State) -> list[_Entry]:
    entries: list[_Entry] = []
    for key, fact in state.facts.items():
        if fact.disputed and not fact.settled:
            beliefs = [
                {"author": it.author, "value": it.value, "evidence": it.evidence} for it in fact.beliefs
            ]
            entries.insert(0, _Entry(key, beliefs, "is disputed"))
        else:
            entries.append(_Entry(key, fact.value))
    return entries


def _results(
    state: State, is_wanted: Callable[[str], bool], focus: Sequence[str], *, with_calls: bool = True
) -> list[_Entry]:
    """Of many, those that the run still needs come first, then the newest and oldest alternately."""
    steps = steps_of(state)
    keys = [key for key in state.results if "[" not in key or step_id_of(key) not in state.results]
    keys = list(filter(is_wanted, keys))
    wanted = [trigger.step for trigger in state.triggers if trigger.step]
    waiting = [step for step in plan_steps(state) if step.id not in state.results]
    wanted += [key for step in waiting for key in dependencies(step)]
    wanted += roots(state.plan.answer) if state.plan else []
    if len(keys) > 20:
        keys = [*wanted, *(key for pair in zip_longest(keys[::-1], keys) for key in pair)]
    known = [key for key in dict.fromkeys([*focus, *keys]) if key in state.results and is_wanted(key)]
    detailed = [entry for key in known[:_MAX_DETAILED] for entry in _result(key, steps, state, with_calls)]
    return detailed + [_Entry(key, state.results[key]) for key in known[_MAX_DETAILED:]]


def _call_text(step: Step) -> str:
    if step.wait:
        return f"the fact {shown(step.wait.fact, 200)}"
    if step.prompt is not None:
        return f"the prompt {shown(step.prompt, 200)}"
    called = shown(step.tool, _LABEL_BYTES) if step.tool else f"the goal {shown(step.goal, 200)}"
    return f"{called} {shown(step.args, 200)}"


def _result(key: str, steps: dict[str, Step], state: State, with_call: bool) -> list[_Entry]:
    value = state.results[key]
    if (step := steps.get(key)) is None:
        return [_Entry(key, value, f"{_for_item(key, steps, state)}gave")]
    call = f"= {_call_text(step)}" if with_call else ""
    if step.for_each is None:
        return [_Entry(key, value, f"{call} gave")]
    items = _items(step, state)
    if not (isinstance(value, list) and 0 < len(items) == len(value) <= _MAX_PAIRED):
        return [_Entry(key, value, f"{call} for each item gave")]
    # A result seldom says which item it is for, and models lose count across two lists.
    entries = [_Entry(key, len(value), f"{call} for each item gave a list of length")]
    for index, (item, result) in enumerate(zip(items, value, strict=True)):
        entries.append(_Entry(f"{key}[{index}]", result, f"for {shown(item, _LABEL_BYTES)} gave"))
    return entries


def _items(step: Step, state: State) -> list[Any]:
    try:
        items = resolve(step.for_each, lookup_in(state))
    except BadReference:
        return []
    return items if isinstance(items, list) else []


def _for_item(key: str, steps: dict[str, Step], state: State) -> str:
    """Which item `id[i]` was for. After a failure, the model must tell what is done from what is not."""
    name, _, place = key.removesuffix("]").partition("[")
    items = _items(steps[name], state) if name in steps and place.isdecimal() else []
    return f"for {shown(items[int(place)], _LABEL_BYTES)} " if items and int(place) < len(items) else ""


def _failures(state: State, is_wanted: Callable[[str], bool]) -> list[_Entry]:
    steps, optional = steps_of(state), {step.id for step in tolerated(state)}
    entries: list[_Entry] = []
    for key in sorted(filter(is_wanted, state.failures), key=lambda key: ("[" in key, key in optional)):
        failure = state.failures[key]
        value: dict[str, Any] = {"error": failure.message}
        if key in state.unexpected:
            value["result"] = state.unexpected[key]
        if key in steps:
            value["step"] = msgspec.to_builtins(steps[key])
        kind = "an item" if "[" in key else "optional" if key in optional else "required"
        item = _for_item(key, steps, state) if len(entries) < _MAX_DETAILED else ""
        entries.append(_Entry(key, value, f"({kind}) {item}{failure.code}"))
    return entries


def _unfinished(state: State, is_wanted: Callable[[str], bool]) -> list[_Entry]:
    return [
        _Entry(None, msgspec.to_builtins(step), state.statuses.get(key, StepStatus.PENDING))
        for key, step in steps_of(state).items()
        if is_wanted(key) and key not in state.results and key not in state.failures
        if state.statuses.get(key) != StepStatus.SKIPPED
    ]


def _skipped(state: State, is_wanted: Callable[[str], bool]) -> list[_Entry]:
    keys = [key for key in skipped_steps(state) if is_wanted(key)]
    return [_Entry("steps", keys)] * bool(keys)


def _event(trigger: Trigger, state: State) -> _Entry:
    if change := trigger.change:
        was, now = (fact and fact.value for fact in (change.before, change.after))
        value = {"message": trigger.message, "fact": change.key, "was": was, "is": now}
        return _Entry(trigger.step, value, trigger.reason)
    failure = state.failures.get(trigger.step or "")
    repeated = not trigger.message or (failure is not None and failure.message == trigger.message)
    return _Entry(trigger.step, "see above" if repeated else trigger.message, trigger.reason)
