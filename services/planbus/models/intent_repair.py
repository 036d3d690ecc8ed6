"""Shows a model its rejected plan or other intent, with the reasons, so that it can fix it."""

import re
from contextlib import suppress

import msgspec

from planbus.models import system_prompt
from planbus.models.chat import Exchange, FunctionCall, InvalidReply, Turn
from planbus.models.functions import PLAN, Names, valid_name
from planbus.models.history import shortened
from planbus.models.json_extraction import decode
from planbus.models.previews import shown
from planbus.models.quoting import data, prose, quote
from planbus.models.steps import Written, is_plain_call, written_call, written_step
from planbus.models.text_calls import split_calls
from planbus_schemas.codes import Reason
from planbus_schemas.intents import Message, State, Trigger
from planbus_schemas.plans import Step

_PROBLEMS = 12
_MAX_CALLS = 32
_INPUT_ADVICE = re.compile(r"Pass it with --input .*")


def intent_repair_turns(state: State, names: Names, budget: int, planning: str) -> list[Turn]:
    problems = [trigger for trigger in state.triggers if trigger.reason is Reason.REJECTED]
    if not problems:
        return []
    rejected = state.rejected or {}
    text = str(rejected.get("text") or rejected.get("value") or "")
    calls, ids = (
        _planned(state, names, planning) if rejected.get("intent") == "plan" else (_written(text), [])
    )
    if not 0 < len(calls) <= _MAX_CALLS:
        # A model would copy a call that is broken or cut short.
        reply = prose(text.partition("<tool_call>")[0], budget // 2).strip() or "(a reply that is not shown)"
        return [Message("assistant", reply), Message("user", _listed(problems))]
    written = [FunctionCall(name, quote(shortened(args, budget // len(calls)))) for name, args in calls]
    if not ids:
        return [Exchange(written, [_listed(problems), *[system_prompt.NOT_RUN] * (len(calls) - 1)])]
    # Each call gets its own problems, and the first also gets those that name no call.
    own = [[it for it in problems if it.step == key or (key == ids[0] and it.step not in ids)] for key in ids]
    return [
        Exchange(written, [_listed(each, named=False) if each else system_prompt.NOT_RUN for each in own])
    ]


def _listed(problems: list[Trigger], *, named: bool = True) -> str:
    lines = []
    for problem in problems[:_PROBLEMS]:
        message = _INPUT_ADVICE.sub("Write the value itself, or ask for it.", problem.message)
        # Escaped quotes, in a message that is all about JSON, confuse a small model.
        lines.append(
            shown((f"step {problem.step}: " * bool(named and problem.step) + message).replace('"', "'"), 600)
        )
    return data(
        system_prompt.REPAIR, lines + [f"…({len(problems):,} problems)"] * (len(problems) > _PROBLEMS)
    )


def _planned(state: State, names: Names, planning: str) -> tuple[list[tuple[str, Written]], list[str]]:
    """The calls that gave the rejected plan, and their steps' ids if each was a call of its own."""
    assert state.rejected
    if not isinstance(plan := state.rejected.get("plan"), dict):
        return [], []
    try:
        steps = msgspec.convert(plan.get("steps"), list[Step])
    except msgspec.ValidationError:
        return [(PLAN, plan)], []
    ids = {step.id for step in steps}
    if planning != "ahead" and "answer" not in plan and all(is_plain_call(step, ids) for step in steps):
        return [written_call(step, state, names) for step in steps], [step.id for step in steps]
    return [(PLAN, plan | {"steps": [written_step(step, state, names) for step in steps]})], []


def _written(text: str) -> list[tuple[str, Written]]:
    """The calls of a reply that was no intent, if they can be read."""
    with suppress(InvalidReply):
        calls = [(valid_name(call.name), decode(call.arguments)) for call in split_calls(text)[1]]
        if all(isinstance(args, dict) for _, args in calls):
            return calls
    return []
