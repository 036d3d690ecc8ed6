"""What planbus knows of a step's fields beyond their names, types and defaults, which `Step` declares."""

from operator import attrgetter
from typing import Any, Literal, NamedTuple

from planbus.common.json_values import same
from planbus_schemas.plans import Step


class Field(NamedTuple):
    #: What errors ask for. Left empty, it follows from the field's type.
    expected: str = ""
    #: Where references may stand: anywhere in the field's value, or in its keys.
    references: Literal["value", "keys"] | None = None
    #: Whether a step that differs in this field does different work.
    binding: bool = True
    #: Whether a planner may have copied a secret result into it.
    masked: bool = False
    #: Whether the step waits before its call if the field is set. Its items do not wait again.
    waits: bool = False


#: A row for each field of `Step`. A step's dependencies are listed in the order of the rows.
STEP_FIELDS = {
    "id": Field("text that names the step"),
    "tool": Field("the name of a tool"),
    "args": Field("an object of arguments by name", references="value", masked=True),
    "app": Field("the name of an app"),
    "goal": Field(references="value", masked=True),
    "why": Field(binding=False, masked=True),
    "after": Field("a list of step ids"),
    "for_each": Field("a list or one whole reference", references="value", masked=True),
    "concurrency": Field(),
    "expect": Field('a JSON Schema such as {"minItems": 1}', masked=True),
    "assumes": Field('an object of world keys and JSON Schemas, such as {"seats": {"minimum": 1}}', "keys"),
    "observe": Field(),
    "optional": Field(),
    "fallbacks": Field("a list of {tool, args}"),
    "undo": Field("an object with tool and args"),
    "delay": Field("a number of seconds", waits=True),
    "estimate": Field("an object with usd, tokens or seconds", binding=False),
    "fill": Field("a list of the names of arguments"),
    "again": Field(),
    "prompt": Field(references="value", masked=True),
    "when": Field(
        'an object of references and JSON Schemas, such as {"${check.ok}": {"const": true}}', "keys"
    ),
    "wait": Field('an object with fact, and perhaps until and timeout, such as {"fact": "orders/17"}'),
}

MASKED_FIELDS = [name for name, field in STEP_FIELDS.items() if field.masked]
WAIT_FIELDS = [name for name, field in STEP_FIELDS.items() if field.waits]
_value_templates = attrgetter(*(name for name, field in STEP_FIELDS.items() if field.references == "value"))
_KEY_TEMPLATES = [name for name, field in STEP_FIELDS.items() if field.references == "keys"]
_BINDING = [name for name in Step.__struct_fields__ if name != "after" and STEP_FIELDS[name].binding]


class InvalidStep(Step):
    """The readable fields of a faulty step. Its problem has been reported, and it never runs."""


def templates(step: Step) -> list[Any]:
    """Each part of a step that may hold references, except its undo, which is resolved only afterwards."""
    found = [*_value_templates(step)]
    for name in _KEY_TEMPLATES:
        found += getattr(step, name)
    for fallback in step.fallbacks:
        found.append(fallback.args)
    if step.wait:
        found.append(step.wait.fact)
    return found


def changed_fields(a: Step, b: Step) -> list[str]:
    """The binding fields in which two steps differ. The order of `after` makes no difference."""
    changed = [name for name in _BINDING if not same(getattr(a, name), getattr(b, name))]
    return changed if set(a.after) == set(b.after) else [*changed, "after"]


def unchanged(a: Step, b: Step) -> bool:
    return not changed_fields(a, b)
