"""Finds arguments that a model had to guess, because it called their source in the same reply.

A model that is asked to add a tip to a bill and pay it may call both tools at once, with a made-up sum. Such
an argument is left to `fill`, so it is written again once the result exists.
"""

import re
from typing import Any

from planbus.common.json_values import compact
from planbus.common.jsonschema.normal_form import Forms, forms_of
from planbus.models.relevance import terms
from planbus.models.signatures import types_of
from planbus.models.steps import Written
from planbus.plans.references import roots
from planbus_schemas.intents import State

_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_THOUSANDS = re.compile(r"(?<=[0-9]),(?=[0-9]{3})")
# Counts this small are often spelt out, or implied.
_SMALL = 12
_MAX_SOURCES = 32
# The user may have given the value in other words, such as "fifty".
_PURPOSE = "Unless the user gave {name}, take it from the result's {field}."


def without_guesses(steps: list[Written], state: State, instructions: str) -> list[Written]:
    """`steps` are those of one reply."""
    known = ""
    checked: list[Written] = []
    for at, step in enumerate(steps):
        if not _is_simple(step, state):
            checked.append(step)
            continue
        sources = {
            (each["id"], field): forms
            for each in steps[max(at - _MAX_SOURCES, 0) : at]
            if _is_simple(each, state) and each["tool"] != step["tool"]
            for field, forms in _new_fields(each, state).items()
        }
        guessed: dict[str, list[tuple[str, str]]] = {}
        for name, value in step["args"].items():
            if likely := [key for key, forms in sources.items() if _may_give(key[1], forms, name, value)]:
                known = known or _known_text(state, instructions)
                if not _is_known(value, known + _describing(step, state)):
                    guessed[name] = likely
        if guessed:
            fields = {name: " or ".join(field for _, field in likely[:5]) for name, likely in guessed.items()}
            step = step | {
                "args": {name: value for name, value in step["args"].items() if name not in guessed},
                "fill": list(guessed),
                "after": list(dict.fromkeys(key for likely in guessed.values() for key, _ in likely)),
                "why": " ".join(_PURPOSE.format(name=name, field=field) for name, field in fields.items()),
            }
        checked.append(step)
    return checked


def _is_simple(step: Written, state: State) -> bool:
    """A new step that makes one call of a known tool, and whose order the model has left open."""
    is_call = (
        isinstance(step.get("args"), dict)
        and isinstance(step.get("tool"), str)
        and step["tool"] in state.tools
    )
    has_options = any(step.get(option) for option in ("for_each", "fill", "after"))
    return is_call and not has_options and step["id"] not in state.statuses


def _new_fields(step: Written, state: State) -> dict[str, Forms]:
    """The fields that the step's tool declares for its result, but for those that repeat an argument."""
    forms = forms_of(state.tools[step["tool"]].result)
    return {name: form.field(name) for form in forms for name in form.fields if name not in step["args"]}


def _may_give(field: str, forms: Forms, name: str, value: Any) -> bool:
    """Any number may give a number. Text needs a field of a like name, as a model also composes text."""
    types = {each for form in forms for each in types_of(form)}
    if type(value) in (int, float):
        return bool(types & {"integer", "number"})
    is_text = isinstance(value, str) and "string" in types and not roots(value)
    return is_text and set() < set(terms(name)) <= set(terms(field))


def _known_text(state: State, instructions: str) -> str:
    facts = [fact.value for fact in state.facts.values()]
    said = [instructions, state.goal, *(each.content for each in state.messages)]
    past = [[call.args, call.result] for call in state.past_calls]
    return "\n".join([*said, compact([state.input, state.results, facts, past])]).casefold()


def _describing(step: Written, state: State) -> str:
    """A default or a choice is no guess."""
    return compact(state.tools[step["tool"]].args).casefold()


def _is_known(value: str | float, known: str) -> bool:
    if isinstance(value, str):
        return value.strip().casefold() in known or compact(value)[1:-1].casefold() in known
    if value == int(value) and abs(value) <= _SMALL:
        return True
    numbers = {float(each) for each in _NUMBER.findall(f"{known} {_THOUSANDS.sub('', known)}")}
    # A percentage may be written as a fraction.
    return abs(value) in numbers or round(abs(value) * 100, 9) in numbers
