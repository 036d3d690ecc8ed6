"""Reads a model's arguments as it meant them, where the tool's schema leaves no doubt.

Whatever is in doubt stays as it is, for the validator to reject.
"""

from contextlib import suppress
from typing import Any

from planbus.common.jsonschema.normal_form import Forms, forms_of, type_of
from planbus.models.chat import InvalidReply
from planbus.models.json_extraction import decode
from planbus.models.parameters import field_of
from planbus.plans.references import whole_reference


def coerced(args: dict[str, Any], schema: Any) -> dict[str, Any]:
    return _fields(args, forms_of(schema))


def _fields(given: dict[str, Any], forms: Forms) -> dict[str, Any]:
    objects = [form for form in forms if "object" in form.types]
    meant = {}
    for name, value in given.items():
        wanted = field_of(objects, name)
        value = _value(value, wanted)
        is_optional = bool(wanted) and not any(name in form.required for form in objects)
        # Some models fill in every argument, with null or "" for those that they have no value for.
        if not (is_optional and value in (None, "") and not _takes(wanted, value)):
            meant[name] = value
    return meant


def _value(value: Any, forms: Forms) -> Any:
    if isinstance(value, str) and whole_reference(value):
        return value
    if not _takes(forms, value):
        readings = [each for each in _readings(value, forms) if _takes(forms, each)]
        value = readings[0] if len(readings) == 1 else value
    if isinstance(value, dict):
        return _fields(value, forms)
    if isinstance(value, list):
        lists = [form for form in forms if "array" in form.types]
        return [_value(it, tuple(f for form in lists for f in form.item(at))) for at, it in enumerate(value)]
    return value


def _takes(forms: Forms, value: Any) -> bool:
    """Whether the value is of a right type, and among the choices if there are any."""
    kind = type_of(value)
    return any(kind in form.types and (form.values is None or value in form.values) for form in forms)


def _readings(value: Any, forms: Forms) -> list[Any]:
    if type(value) is int:
        # Not a float, whose text is in doubt: 3.10 has lost its zero.
        return [str(value)]
    if not isinstance(value, str):
        return []
    folded = value.strip().casefold()
    choices = {each for form in forms for each in form.values or () if isinstance(each, str)}
    readings: list[Any] = [choice for choice in choices if choice.casefold() == folded]
    with suppress(InvalidReply):
        readings.append(decode(folded if folded in ("true", "false") else value))
    return [each for at, each in enumerate(readings) if each not in readings[:at]]
