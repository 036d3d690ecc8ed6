"""The prompt that asks for some of a call's arguments, and the check of the reply."""

from collections.abc import Callable
from typing import Any

import msgspec

from planbus.common.jsonschema.validate import violations
from planbus.common.text import listing, printable
from planbus.models.blanks import Blanks
from planbus.models.chat import InvalidReply, Prompt, Reply
from planbus.models.coercion import coerced
from planbus.models.grounding import steps_of
from planbus.models.guidance import Guidance
from planbus.models.json_extraction import extract
from planbus.models.memory import digest
from planbus.models.parameters import parameters_of
from planbus.models.previews import length, shown
from planbus.models.quoting import BYTES_PER_TOKEN, data, paragraphs, prose, quote
from planbus.models.reply_repair import Rejected, repair_turns
from planbus.models.signatures import signature
from planbus.models.system_prompt import DATA_RULE
from planbus.runs.secrets import mask_of_state
from planbus_schemas.codes import Reason
from planbus_schemas.intents import Message, State
from planbus_schemas.plans import Step

_RULES = (
    "You write the missing arguments of one tool call, from its purpose and the results so far. Make nothing "
    f"up. Reply with one JSON object that holds just those arguments, as plain values. {DATA_RULE}"
)
_DECLINING = "cannot_fill"
_CUT = (
    "Some of the above was cut. If an argument cannot be right without what was cut, as with a translation "
    f'or an edited copy, reply {{"{_DECLINING}":why}} instead.'
)


class Declined(Exception):
    """The model reports that it was shown too little to write the arguments."""


def fill_prompt(blanks: Blanks, guidance: Guidance, last: Rejected | None) -> Prompt:
    budget = guidance.memory_tokens * BYTES_PER_TOKEN
    state = blanks.state
    # A step that names its sources gives them the whole budget.
    results = {key: state.results[key] for key in blanks.needs if key in state.results} or state.results
    sources = _sources(state, results)
    state = msgspec.structs.replace(
        state, results=results, plan=None, earlier=sources, triggers=[], failures={}, effects=[]
    )
    missing = {
        key: blanks.state.failures[key].message for key in blanks.needs if key in blanks.state.failures
    }
    call = [f"purpose: {shown(blanks.why, 4_000)}", f"arguments so far: {shown(blanks.args, budget // 4)}"]
    if "[" in blanks.step:
        call.append(f"the item that this call is for: {shown(blanks.item, budget // 2)}")
    if missing:
        call.append(f"steps that failed, and gave nothing: {shown(missing, 2_000)}")
    refused = [it.message for it in blanks.state.triggers if it.reason is Reason.REJECTED]
    if refused:
        call.append(f"an earlier filling was refused: {shown(refused, 2_000)}")
    memory = digest(state, budget, blanks.needs)
    schema = parameters_of(blanks.tool, guidance.tool_tokens * BYTES_PER_TOKEN, blanks.names)
    # If anything was cut, the model may decline. Otherwise it could rewrite a file from its preview, and lose
    # the rest.
    is_cut = not memory.complete or length(blanks.item, budget // 2) > budget // 2
    parts = [
        data("Tool:", [signature(blanks.tool.name, blanks.tool, guidance.tool_tokens * BYTES_PER_TOKEN)]),
        f"Goal: {prose(state.goal, budget)}",
        memory.text,
        data("The call:", call),
        f"Write: {', '.join(map(quote, blanks.names))}",
        _CUT * is_cut,
    ]
    turns = [Message("user", paragraphs(parts)), *repair_turns(last, budget // 2)]
    system = _RULES + (f"\n\nInstructions:\n{guidance.instructions}" if guidance.instructions else "")
    return Prompt(system, turns, _or_declining(schema) if is_cut else schema, dated=True)


def _or_declining(schema: dict[str, Any]) -> dict[str, Any]:
    declined = schema | {"properties": {_DECLINING: {"type": "string"}}, "required": [_DECLINING]}
    return {"anyOf": [schema, declined]}


def _sources(state: State, results: dict[str, Any]) -> list[Step]:
    """The steps that gave the results, masked: the fill model repeats no call, so it needs no secret."""
    mask = mask_of_state(state)
    return [
        msgspec.structs.replace(step, args=mask.value(step.args), for_each=mask.value(step.for_each))
        for key, step in steps_of(state).items()
        if key in results
    ]


def read_filled(
    reply: Reply, blanks: Blanks, restore: Callable[[dict[str, Any]], dict[str, Any]]
) -> dict[str, Any]:
    """The named arguments. Whatever else the model wrote is dropped, so it changes no other."""
    written = extract(reply, lambda found: any(name in found for name in (*blanks.names, _DECLINING)))
    if written.get(_DECLINING) and _DECLINING not in blanks.names:
        raise Declined(printable(str(written[_DECLINING]), 300))
    if missing := [name for name in blanks.names if name not in written]:
        raise InvalidReply(f"the reply lacks {listing(missing)}.")
    filled = {name: written[name] for name in blanks.names}
    filled = restore(filled | coerced(filled, blanks.tool.args))
    # The model cannot fix the other arguments. The router reports their problems at dispatch.
    others = violations(blanks.tool.args, blanks.args)
    if problems := [it for it in violations(blanks.tool.args, blanks.args | filled) if it not in others]:
        raise InvalidReply(*problems)
    return filled
