"""Parses a model's reply as an intent, or gives the reasons why it is not one."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from planbus.common.json_values import as_text, compact, same
from planbus.common.jsonschema.normal_form import forms_of
from planbus.common.text import listing, preview, printable
from planbus.models import grounding
from planbus.models.chat import FunctionCall, InvalidReply, Reply
from planbus.models.coercion import coerced
from planbus.models.functions import (
    AGAIN,
    ASK,
    FIND_TOOLS,
    GIVE_UP,
    PLAN,
    VIEW,
    VIEW_FUNCTION,
    Names,
)
from planbus.models.guesses import without_guesses
from planbus.models.json_extraction import decode, require_whole, without_thinking
from planbus.models.lookups import FindTools, Lookup, ViewResult
from planbus.models.parameters import object_schema
from planbus.models.quoting import cut
from planbus.models.scope import in_scope, scope_problems
from planbus.models.secrets import without_notes
from planbus.models.steps import (
    Written,
    conditions_of,
    escaped,
    has_effect,
    in_written_order,
    step_for_plan,
    steps_for_calls,
    without_invented_paths,
)
from planbus.models.text_calls import calls_text, quoted_calls, split_calls
from planbus.plans.references import resolve, roots, whole_reference
from planbus_schemas.codes import Reason
from planbus_schemas.intents import Answer, Ask, Continue, GiveUp, Propose, State, Unusable, WireIntent

# Small enough for the run's log to keep, so that the model is shown it again.
_KEPT_BYTES = 8_000
_SENTENCE_BYTES = 4_000
_WHY_BYTES = 300
_STEP_SCHEMA = object_schema(
    {"id": {"type": "string"}, "args": {"type": "object"}},
    {"fill": {"type": "array"}, AGAIN: {"type": "boolean"}},
)
_PLAN_SCHEMA = object_schema({"steps": {"type": "array", "items": _STEP_SCHEMA}})


def parse(reply: Reply, state: State, instructions: str = "") -> WireIntent | Lookup:
    try:
        require_whole(reply)
        text, calls = without_thinking(reply.text), list(reply.calls)
        if not calls:
            text, calls = split_calls(text)
        if not calls:
            return _text(text.strip(), state)
        return _calls([(call.name, _arguments(call)) for call in calls], text.strip(), state, instructions)
    except InvalidReply as error:
        return Unusable(cut(reply.text + calls_text(reply.calls), _KEPT_BYTES), list(error.args))


def _arguments(call: FunctionCall) -> Written:
    args = decode(call.arguments.strip() or "{}")
    if isinstance(args, str):
        args = decode(args or "{}")
    if not isinstance(args, dict | None):
        raise InvalidReply(f"the arguments of {preview(call.name)} must be a JSON object.")
    return args or {}


def _text(text: str, state: State) -> WireIntent:
    """Text is the answer if it can be one. If not, it is still what the model has to say to the user."""
    if not text:
        raise InvalidReply("the reply is empty.")
    if quoted := quoted_calls(text):
        names = Names(in_scope(state))
        if any(name in (PLAN, *_READERS) or names.target(name)[1] in state.tools for name in quoted):
            raise InvalidReply(
                "a call was written as text. Make it as a function call, or answer without it."
            )
    return Continue(_user_text(text, state)) if grounding.is_interrupted(state) else _answer(text, state)


def without_pending(reply: str, state: State) -> WireIntent:
    """Drops what has not started. A call that is running stays, so the model answers once that has ended."""
    # The reply's references are resolved. A second pass would take a result's text for more of them.
    if reply and (causes := _causes(state)):
        return GiveUp(cut(reply, _SENTENCE_BYTES) + causes, reply)
    if reply and not grounding.why_cannot_answer_yet(state):
        return Answer(reply, _based_on(state))
    return Propose({"steps": []})


def _answer(text: str, state: State) -> Answer | GiveUp:
    if grounding.unresolved_failures(state):
        return _gave_up(cut(text, _SENTENCE_BYTES), state)
    if why := grounding.why_cannot_answer_yet(state):
        raise InvalidReply(why)
    if grounding.grounds(state) or state.thread:
        return Answer(_value_of(text, state), _based_on(state))
    reply = cut(text, _SENTENCE_BYTES)
    return GiveUp(f"the model's reply rests on no call that succeeded: {printable(reply, 300)}", reply)


def _based_on(state: State) -> list[str]:
    return [key for key in grounding.grounds(state) if key in state.results and "[" not in key]


def _value_of(text: str, state: State) -> Any:
    if grounding.settles_dispute(state):
        with suppress(InvalidReply):
            return decode(text)
    return _resolved(text, state)


def _resolved(text: str, state: State) -> Any:
    """A secret, or a result that was cut, is known to the model only by its reference."""
    return resolve(escaped(text, state), grounding.lookup_in(state))


def _user_text(text: str, state: State) -> str:
    """Text for the user that is not the answer. Its references are resolved too."""
    return cut(as_text(_resolved(text, state)), _KEPT_BYTES)


def _calls(
    calls: list[tuple[str, Written]], text: str, state: State, instructions: str
) -> WireIntent | Lookup:
    names = Names(in_scope(state))
    own = [(name, args) for name, args in calls if name in _READERS]
    plans = [args for name, args in calls if name == PLAN]
    if own and own[0][0] in (ASK, GIVE_UP) and len(own) < len(calls):
        raise InvalidReply(f"{own[0][0]} must be the only call of a reply.")
    if own:
        return _READERS[own[0][0]](own[0][1], state)
    if plans and len(calls) > 1:
        raise InvalidReply(f"{PLAN} must be the only call of a reply. Put every step in it.")
    if plans:
        return _plan(coerced(plans[0], _PLAN_SCHEMA), state, names, instructions)
    steps = steps_for_calls(calls, cut(text, _WHY_BYTES), state, names)
    if _repeats_last_turn(steps, state):
        raise InvalidReply(
            f"this has just been done, and the results are above. Go on from them, or answer. "
            f"If a second time is meant, set `{AGAIN}: true`."
        )
    return _revision(steps, None, state, instructions)


def _repeats_last_turn(steps: list[Written], state: State) -> bool:
    """A model that has nothing more to do often repeats itself in place of answering."""
    if {trigger.reason for trigger in state.triggers} - {Reason.REJECTED} != {Reason.FINISHED}:
        return False
    last: list[Written] = []
    for old in map(msgspec.to_builtins, grounding.plan_steps(state)):
        # What was read before a side effect may have changed since.
        last = [*([] if has_effect(old, state) else last), *[old] * (old["id"] in state.results)]

    def is_repeat(step: Written) -> bool:
        keys = ("tool", "args", "app", "goal", "for_each", "prompt", "wait")
        return any(all(same(step.get(key) or None, old.get(key)) for key in keys) for old in last)

    return all(is_repeat(step) and not step.get(AGAIN) for step in steps)


def _plan(written: Written, state: State, names: Names, instructions: str) -> WireIntent:
    if extra := [key for key in written if key not in ("steps", "answer", "goal", "why")]:
        raise InvalidReply(f'a plan has only "steps" and "answer", not {listing(extra)}.')
    given, answer = written.get("steps"), written.get("answer") or None
    if not isinstance(given, list) or not all(isinstance(step, dict) for step in given):
        raise InvalidReply('"steps" must be a list of objects with "id", "tool" and "args".')
    if not given:
        return _continue(state)
    if not all(isinstance(step.get("id"), str) and step["id"] for step in given):
        raise InvalidReply('each step needs an "id", as text.')
    steps = [step_for_plan(step, state, names) for step in given]
    tools = {step.id: step.tool for step in grounding.steps_of(state).values() if step.for_each is None}
    tools |= {step["id"]: step.get("tool") if "for_each" not in step else "" for step in steps}
    steps, answer = without_invented_paths([steps, answer], _plain_results(tools, state))
    if problems := _ids_as_text(steps, answer):
        raise InvalidReply(*problems[:20])
    return _revision(steps, answer, state, instructions)


def _revision(steps: list[Written], answer: Any, state: State, instructions: str) -> Propose:
    steps = in_written_order(without_guesses(steps, state, instructions), state)
    if problems := scope_problems(steps, state) + grounding.plan_problems(steps, state):
        raise InvalidReply(*problems[:20])
    steps = grounding.mark_recovery_steps(steps, state)
    ids = {step["id"] for step in steps}
    kept = [msgspec.to_builtins(step) for step in grounding.tolerated(state) if step.id not in ids]
    if grounding.may_answer_unseen(answer, steps, state):
        return Propose({"steps": steps + kept, "answer": answer})
    if grounding.why_cannot_continue(state) and all(_is_done(step, state) for step in steps):
        raise InvalidReply("every step of this plan has run already. Answer, or give new steps new ids.")
    return Propose({"steps": steps + kept})


def _plain_results(tools: dict[str, Any], state: State) -> dict[str, str]:
    """The steps whose tools return a scalar, each with its tool."""
    return {
        key: name
        for key, name in tools.items()
        if isinstance(name, str) and name in state.tools
        if not any(form.types & {"object", "array"} for form in forms_of(state.tools[name].result))
    }


def _is_done(step: Written, state: State) -> bool:
    tolerated = [msgspec.to_builtins(each) | {"why": ""} for each in grounding.tolerated(state)]
    return step["id"] in state.results or step | {"why": ""} in tolerated


def _ids_as_text(steps: list[Written], answer: Any) -> list[str]:
    """Finds a step's id written as text in place of a reference: a common mistake that no schema catches."""
    afters = [key for step in steps if isinstance(step.get("after"), list) for key in step["after"]]
    used = {
        *roots([steps, answer, list(map(conditions_of, steps))]),
        *(key for key in afters if isinstance(key, str)),
    }
    unused = {step["id"] for step in steps} - used
    problems = []
    for step in steps:
        for name, value in step["args"].items() if isinstance(step.get("args"), dict) else ():
            is_short = isinstance(value, str) and len(value) < 200
            meant = whole_reference(f"${{{value.strip('${}')}}}") if is_short else None
            if meant and meant.root in unused and meant.root != step["id"]:
                problems.append(
                    f"step {preview(step['id'])}: the argument {preview(name)} is the text {preview(value)}. "
                    f"For the result of that step, write {compact(str(meant))}. "
                    "If the text is meant, give that step another id."
                )
    return problems


def _continue(state: State) -> Continue:
    if why := grounding.why_cannot_continue(state):
        raise InvalidReply(why)
    if grounding.has_new_message(state):
        raise InvalidReply("the user has written. Reply in words, or make the calls that they now want.")
    return Continue()


def _gave_up(reason: str, state: State) -> GiveUp:
    """The run's error quotes the failures, since the model may misreport them. The user's reply does not."""
    causes = _causes(state)
    return GiveUp(reason + causes, _user_text(reason, state) if causes else None)


def _causes(state: State) -> str:
    """The unresolved failures. An approver's note is left out: only the denied step keeps it."""
    failures = (without_notes(state) or state).failures
    return "".join(
        f" (step {preview(key)} failed: {printable(failures[key].message, 300)})"
        for key in grounding.unresolved_failures(state)[:3]
    )


def _view(args: Written, state: State) -> ViewResult:
    start = coerced(args, VIEW_FUNCTION.parameters).get("start")
    return ViewResult(_sentence(args, "reference"), max(start, 0) if isinstance(start, int) else 0)


def _sentence(args: Written, key: str) -> str:
    text = args.get(key)
    if not isinstance(text, str) or not text.strip():
        raise InvalidReply(f'this function needs "{key}", as text.')
    return cut(text.strip(), _SENTENCE_BYTES)


_READERS: dict[str, Callable[[Written, State], WireIntent | Lookup]] = {
    ASK: lambda args, state: Ask(_sentence(args, "question")),
    GIVE_UP: lambda args, state: _gave_up(_sentence(args, "reason") if args else "No tool fits.", state),
    FIND_TOOLS: lambda args, state: FindTools(_sentence(args, "query")),
    VIEW: _view,
}
