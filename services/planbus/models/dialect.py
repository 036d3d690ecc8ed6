"""Converts plans to and from the form in which a model writes them.

A reference is an object, `{"value_of": "step", "path": "field[0]"}`. A schema can then say "a number or
a reference", where `${step.field[0]}` would make it admit any text, and can keep arithmetic out of the id.
A blank is `{"fill_in": "what to write"}`.
"""

import re
from typing import Any

import msgspec

from planbus.common.json_values import compact
from planbus.plans.references import whole_reference
from planbus_schemas.plans import Step

REFERENCE = "value_of"
PATH = "path"
BLANK = "fill_in"

_ORDER = ("id", "why", "tool", "app", "goal", "args")
_IN_MESSAGE = re.compile(r'"(?:[^"\\]|\\.)*+"|(?<!\$)(\$\{[^{}\s]+\})')
_INPUT_ADVICE = re.compile(r"Pass it with --input .*")
_NO_MEMBER = re.compile(r"(?:which|so it) has no (?:field|item) ")


def _marked(value: Any, mark: str) -> str | None:
    """The text of an object whose only key is `mark`."""
    text = value.get(mark) if isinstance(value, dict) and len(value) == 1 else None
    return text if isinstance(text, str) else None


def from_model(value: Any) -> Any:
    """Converts a model's reference objects to ordinary `${...}` references."""
    if isinstance(value, dict) and value.keys() <= {REFERENCE, PATH}:
        root, path = value.get(REFERENCE), value.get(PATH)
        if isinstance(root, str) and isinstance(path, str | None):
            joint = "." if path and path[0] not in ".[" else ""
            return root if whole_reference(root) and not path else f"${{{root}{joint}{path or ''}}}"
    if isinstance(value, dict):
        return {key: from_model(member) for key, member in value.items()}
    return [from_model(member) for member in value] if isinstance(value, list) else value


def unwrapped(template: Any, plain: dict[str, str]) -> Any:
    """Drops a made-up path such as "result" from a reference to a scalar. `plain` maps steps to tools."""
    if isinstance(template, dict):
        return {key: unwrapped(member, plain) for key, member in template.items()}
    if isinstance(template, list):
        return [unwrapped(member, plain) for member in template]
    reference = whole_reference(template) if isinstance(template, str) else None
    if reference and reference.root in plain and len(reference.path) == 1:
        means_whole_value = reference.path[0] in ("result", "value", "output", plain[reference.root])
        return f"${{{reference.root}}}" if means_whole_value else template
    return template


def for_model(template: Any) -> Any:
    if isinstance(template, str):
        if (reference := whole_reference(template)) is None:
            return template
        path = template[2 + len(reference.root) : -1].removeprefix(".")
        return {REFERENCE: reference.root} | ({PATH: path} if path else {})
    if isinstance(template, dict):
        return {key: for_model(member) for key, member in template.items()}
    return [for_model(member) for member in template] if isinstance(template, list) else template


def step_from_model(written: Any) -> Any:
    """Malformed parts are passed on unchanged, for the validator to report."""
    if not isinstance(written, dict):
        return written
    step = {
        key: from_model(value) for key, value in written.items() if value is not None and value is not False
    }
    if not isinstance(args := written.get("args"), dict):
        return step
    blanks = {name: text for name, value in args.items() if (text := _marked(value, BLANK)) is not None}
    # The arguments themselves are never a reference, so a tool may have one that is called "value_of".
    step["args"] = {name: from_model(value) for name, value in args.items() if name not in blanks}
    why = step.get("why", "")
    if blanks and isinstance(why, str):
        step["fill"] = list(blanks)
        notes = [f"{name}: {text}" for name, text in blanks.items() if text and text != why]
        step["why"] = "; ".join(filter(None, [why, *notes]))
    return step


def step_for_model(step: Step | Any) -> Any:
    if isinstance(step, Step):
        step = {"args": {}, **msgspec.to_builtins(step)}
    if not isinstance(step, dict):
        return step
    written = {key: for_model(step[key]) for key in (*_ORDER, *step) if key in step}
    names = written.get("fill")
    if isinstance(names, list) and isinstance(args := written.setdefault("args", {}), dict):
        args.update({str(name): {BLANK: written.get("why", "")} for name in written.pop("fill")})
    return written


def reply_for_model(intent: dict[str, Any]) -> dict[str, Any]:
    """An intent in its wire form, as the model would have written it."""
    reply: dict[str, Any] = {"intent": intent.get("intent")}
    if reply["intent"] == "plan" and isinstance(plan := intent.get("plan"), dict):
        steps = plan.get("steps")
        reply["steps"] = [step_for_model(step) for step in steps] if isinstance(steps, list) else steps
        reply["answer"] = for_model(plan.get("answer"))
    elif reply["intent"] == "answer":
        reply |= {"based_on": intent.get("based_on", []), "answer": intent.get("value")}
    else:
        reply |= {"question" if key == "text" else key: it for key, it in intent.items() if it is not None}
    return {"reply": reply}


def message_for_model(message: str) -> str:
    """A validator's message, with the references outside its quotations in the model's form."""
    text = _IN_MESSAGE.sub(lambda found: compact(for_model(found[1])) if found[1] else found[0], message)
    text = _INPUT_ADVICE.sub("Write the value itself, or ask for it.", text)
    return text + f' For all of a value, give no "{PATH}".' * bool(_NO_MEMBER.search(message))
