"""Parses a model's reply as an intent, or gives the reasons why it is not one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from planbus.common.jsonschema.normal_form import forms_of
from planbus.common.text import listing, preview, printable
from planbus.models import grounding
from planbus.models.chat import Reply
from planbus.models.dialect import REFERENCE, from_model, step_from_model, unwrapped
from planbus.models.json_extraction import InvalidReply, extract
from planbus.models.quoting import cut
from planbus.models.scope import scope_problems
from planbus.models.secrets import without_notes
from planbus.plans.references import INPUT, BadReference, resolve, roots, whole_reference
from planbus_schemas.intents import Answer, Ask, Continue, GiveUp, Propose, State, Unusable, WireIntent

# Small enough for the run's log to keep, so that the model is shown it again.
_KEPT_BYTES = 8_000
_SENTENCE_BYTES = 4_000


@dataclass(frozen=True)
class FindTools:
    query: str


@dataclass(frozen=True)
class ViewResult:
    path: str
    start: int = 0


#: A lookup is answered within the consultation, and never reaches the router.
Lookup = FindTools | ViewResult


def parse(reply: Reply, state: State) -> WireIntent | Lookup:
    try:
        written = extract(reply, lambda found: any(key in found for key in ("reply", "intent", "steps")))
        written = written.get("reply", written)
        if not isinstance(written, dict):
            raise InvalidReply('"reply" must be an object with an "intent".')
        kind = written.get("intent", "plan" if "steps" in written else None)
        if not isinstance(kind, str) or kind not in _READERS:
            raise InvalidReply(
                f'"intent" must be one of {listing(list(_READERS)[:5])}, not {preview(kind, 60)}.'
            )
        return _READERS[kind](written, state)
    except InvalidReply as error:
        return Unusable(cut(reply.text, _KEPT_BYTES), list(error.args))


def _plan(written: dict[str, Any], state: State) -> Propose:
    if extra := [key for key in written if key not in ("intent", "steps", "answer", "goal", "why")]:
        raise InvalidReply(f'a plan has only "steps" and "answer", not {listing(extra)}.')
    if not isinstance(written.get("steps"), list) or not written["steps"]:
        raise InvalidReply('a plan needs "steps", a list of at least one. If no tool fits, give up.')
    steps = [step_from_model(step) for step in written["steps"]]
    if not all(isinstance(step, dict) and isinstance(step.get("id"), str) for step in steps):
        raise InvalidReply('each step must be an object with "id", "why", "tool" and "args".')
    tools = {step.id: step.tool for step in grounding.plan_steps(state) if step.for_each is None}
    tools |= {step["id"]: step.get("tool") if "for_each" not in step else "" for step in steps}
    steps, answer = unwrapped([steps, from_model(written.get("answer"))], _plain_results(tools, state))
    problems = scope_problems(steps, state) + grounding.plan_problems(steps, state)
    if problems := problems + _ids_as_text(steps, answer):
        raise InvalidReply(*problems[:20])
    steps = grounding.mark_recovery_steps(steps, state)
    ids = {step["id"] for step in steps}
    kept = [msgspec.to_builtins(step) for step in grounding.tolerated(state) if step.id not in ids]
    if grounding.may_answer_unseen(answer, steps, state):
        return Propose({"steps": steps + kept, "answer": answer})
    if grounding.why_cannot_continue(state) and all(_is_done(step, state) for step in steps):
        raise InvalidReply(
            "every step of this plan has run already. Answer, give new steps new ids, or give up."
        )
    return Propose({"steps": steps + kept})


def _plain_results(tools: dict[str, Any], state: State) -> dict[str, str]:
    """The steps whose tools return a scalar, each with its tool."""
    return {
        key: name
        for key, name in tools.items()
        if isinstance(name, str) and name in state.tools
        if not any(form.types & {"object", "array"} for form in forms_of(state.tools[name].result))
    }


def _is_done(step: dict[str, Any], state: State) -> bool:
    tolerated = [msgspec.to_builtins(each) | {"why": ""} for each in grounding.tolerated(state)]
    return step["id"] in state.results or step | {"why": ""} in tolerated


def _ids_as_text(steps: list[dict[str, Any]], answer: Any) -> list[str]:
    """Finds a step's id written as text in place of a reference: a common mistake that no schema catches."""
    afters = [key for step in steps if isinstance(step.get("after"), list) for key in step["after"]]
    used = {*roots([steps, answer]), *(key for key in afters if isinstance(key, str))}
    unused = {step["id"] for step in steps} - used
    problems = []
    for step in steps:
        for name, value in step["args"].items() if isinstance(step.get("args"), dict) else ():
            meant = whole_reference(f"${{{value}}}") if isinstance(value, str) and len(value) < 200 else None
            if meant and not meant.path and meant.root in unused and meant.root != step["id"]:
                problems.append(
                    f"step {preview(step['id'])}: the argument {preview(name)} is the text {preview(value)}. "
                    f'For the result of that step, write {{"{REFERENCE}": {preview(value)}}}. '
                    "If the text is meant, give that step another id."
                )
    return problems


def _answer(written: dict[str, Any], state: State) -> Answer:
    if why := grounding.why_cannot_answer(state):
        raise InvalidReply(why)
    named = written.get("based_on", [])
    if "answer" not in written or not isinstance(named, list) or not all(isinstance(it, str) for it in named):
        raise InvalidReply('an answer needs "based_on", a list of step ids, and "answer".')
    template = from_model(written["answer"])
    named = list(dict.fromkeys(named + [root for root in roots(template) if root != INPUT]))
    grounds = dict.fromkeys(grounding.grounds(state))
    if ungrounded := [key for key in named if key not in grounds]:
        raise InvalidReply(
            f"the answer rests on {listing(ungrounded)}, but only {listing(grounds)} can be used."
        )
    if not named:
        raise InvalidReply(f'"based_on" must name what the answer rests on, out of {listing(grounds)}.')
    try:
        value = resolve(template, {**state.results, INPUT: state.input}.__getitem__)
    except BadReference as error:
        raise InvalidReply(str(error)) from None
    return Answer(value, [key for key in named if key in state.results])


def _ask(written: dict[str, Any], state: State) -> Ask:
    schema = written.get("schema")
    if not isinstance(schema, dict | None):
        raise InvalidReply('the "schema" of a question must be a JSON Schema. Or leave it out.')
    return Ask(_sentence(written, "question"), schema or None)


def _continue(written: dict[str, Any], state: State) -> Continue:
    if why := grounding.why_cannot_continue(state):
        raise InvalidReply(why)
    return Continue()


def _give_up(written: dict[str, Any], state: State) -> GiveUp:
    """The run's error quotes the failures, since the model may misreport them. The user's reply does not.

    An approver's note is left out: only the denied step keeps it.
    """
    failures = (without_notes(state) or state).failures
    causes = [
        f" (step {preview(key)} failed: {printable(failures[key].message, 300)})"
        for key in grounding.unresolved_failures(state)[:3]
    ]
    reason = _sentence(written, "reason")
    return GiveUp(reason + "".join(causes), reason if causes else None)


def _look(written: dict[str, Any], state: State) -> ViewResult:
    start = written.get("start")
    return ViewResult(_sentence(written, "at"), max(start, 0) if isinstance(start, int) else 0)


def _sentence(written: dict[str, Any], key: str) -> str:
    text = written.get(key)
    if not isinstance(text, str) or not text.strip():
        raise InvalidReply(f'this intent needs "{key}", as text.')
    return cut(text.strip(), _SENTENCE_BYTES)


_READERS: dict[str, Callable[[dict[str, Any], State], WireIntent | Lookup]] = {
    "plan": _plan,
    "answer": _answer,
    "ask": _ask,
    "continue": _continue,
    "give_up": _give_up,
    "find_tools": lambda written, state: FindTools(_sentence(written, "query")),
    "look": _look,
}
