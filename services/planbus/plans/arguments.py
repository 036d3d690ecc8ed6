"""Checks a call's arguments, which mix literals and references, against the tool's schema."""

from collections.abc import Mapping
from typing import Any

from planbus.common.json_values import KeyPath
from planbus.common.jsonschema.normal_form import ANY, Form, Forms, type_of
from planbus.common.text import listing, path_text, preview, suggest
from planbus.plans.problems import ProblemReport
from planbus.plans.references import Reference, parts, resolve, scan, whole_reference
from planbus.plans.types import TEXT, Shape, could_fit, describe, mismatch_text, shape_effort, value_effort

Fault = tuple[str, str]

# The effort of writing a fault's message, or of looking for a similar name, for `ProblemReport.affords`.
_MESSAGE_EFFORT = 40


def argument_faults(
    template: Any, wanted: Forms, shapes: Mapping[Reference, Shape], at: KeyPath, report: ProblemReport
) -> list[Fault]:
    """The kind and message of each reason why the template can never fit, within `report`'s effort limit."""
    if wanted is ANY or not report.affords(0):
        return []
    effort = wanted[0].effort if len(wanted) == 1 else sum(form.effort for form in wanted)
    if not report.affords(effort * (1 + value_effort(template))):
        return []
    if isinstance(template, str) and "${" in template:
        if reference := whole_reference(template):
            shape = shapes.get(reference, ANY)
            if not report.affords(effort * (shape_effort(shape) - 1)):
                return []
            if could_fit(shape, wanted):
                return []
            return [("wrong_type", f"{path_text(at)}: {reference} {mismatch_text(shape, wanted)}.")]
        found = parts(template)
        if not all(isinstance(part, str) for part in found):
            # One part alone is a malformed reference, which is reported already.
            if len(found) == 1 or could_fit(TEXT, wanted):
                return []
            fix = "Only a string that is one whole reference keeps the value's type."
            message = f"{preview(template, 60)} is text, but must be {describe(wanted)}. {fix}"
            return [("wrong_type", f"{path_text(at)}: {message}")]
    is_args = isinstance(template, dict) and at[-1:] == ("args",)
    if is_args and (typos := _misspelt_arguments(template, wanted, at, report)):
        return typos
    is_literal, value = literal_value(template)
    for form in wanted if is_literal else ():
        if form.accepts(value):
            return []
    kind = type_of(template)
    nearest: list[Fault] = []
    for form in wanted:
        if kind not in form.types:
            continue
        own = _member_faults(template, form, shapes, at, report)
        if is_literal and not own:
            own = _literal_faults(value, form, at)
        if not own or (nearest and not report.affords(_MESSAGE_EFFORT)):
            return []
        if not nearest or len(own) < len(nearest):
            nearest = own
    return nearest or [
        ("wrong_type", f"{path_text(at)} must be {describe(wanted)}, not {preview(template, 60)}.")
    ]


def _misspelt_arguments(
    args: dict[str, Any], wanted: Forms, at: KeyPath, report: ProblemReport
) -> list[Fault]:
    """A schema with no `additionalProperties` admits a misspelt argument, which its tool would ignore."""
    if len(wanted) != 1 or not (form := wanted[0]).closed or args.keys() <= form.fields.keys():
        return []
    others = [name for name in args if name not in form.fields and form.field(name)][:20]
    return [
        ("unknown_argument", f"{path_text((*at, name))} is not {_noun(at)}.{near}")
        for name in others
        if report.affords(_MESSAGE_EFFORT + len(form.fields))
        and (near := suggest(name, (field for field in form.fields if field not in args)))
    ]


def literal_value(template: Any) -> tuple[bool, Any]:
    """Whether the template is free of references, and if so its value."""
    found = scan(template)
    if not found:
        return True, template
    for part in found:
        if not isinstance(part, str):
            return False, None
    return True, resolve(template, lambda root: None)


def _literal_faults(value: Any, form: Form, at: KeyPath) -> list[Fault]:
    near = ""
    if isinstance(value, str) and form.values:
        near = suggest(value, (option for option in form.values if isinstance(option, str)))
    return [("bad_argument", f"{message}.{near}") for message in form.violations(value, at)]


def _member_faults(
    template: Any, form: Form, shapes: Mapping[Reference, Shape], at: KeyPath, report: ProblemReport
) -> list[Fault]:
    found: list[Fault] = []
    if isinstance(template, list):
        if not form.min_items <= len(template) <= form.max_items:
            too_few = len(template) < form.min_items
            bound = f"at least {form.min_items}" if too_few else f"at most {form.max_items}"
            return [("bad_argument", f"{path_text(at)} has {len(template)} items, but must have {bound}.")]
        for index, member in enumerate(template):
            found += argument_faults(member, form.item(index), shapes, (*at, index), report)
            if len(found) >= 5:
                break
    elif isinstance(template, dict):
        hints = ""
        for name, member in template.items():
            if wanted := form.field(name):
                found += argument_faults(member, wanted, shapes, (*at, name), report)
            elif report.affords(_MESSAGE_EFFORT + len(form.fields)):
                near = suggest(name, (field for field in form.fields if field not in template))
                fix = near or f" It takes {listing(form.fields, 30) or 'none'}."
                found.append(("unknown_argument", f"{path_text((*at, name))} is not {_noun(at)}.{fix}"))
                hints += near
            if len(found) >= 20:
                break
        # Once the effort is spent, a misspelt argument has no hint, and would seem to be missing.
        for name in form.required if report.affords(len(form.required) / 4) else ():
            # An argument that is only misspelt is one problem, not two.
            if name not in template and preview(name) not in hints:
                message = f"{path_text((*at, name))} is missing. Give {describe(form.field(name))}."
                found.append(("missing_argument", message.replace("Give anything", "It is required")))
    return found


def _noun(at: KeyPath) -> str:
    return "an argument of this tool" if at[-1] == "args" else "a field of this argument"
