"""Which principals a rule or a budget is for, and which of them count as one."""

from collections.abc import Mapping
from typing import Any

from planbus.common.json_values import check_json, same
from planbus.common.jsonschema.validate import Undecidable
from planbus.common.text import path_text, preview
from planbus.policy.typos import is_one_word, looks_like
from planbus_schemas.names import TENANT, USER, principal_value


def check_principal(wanted: Mapping[str, Any] | None) -> None:
    for key, value in (wanted or {}).items():
        if why := "it has no value" if value is None else check_json(value, nesting=64):
            raise ValueError(f"principal.{key} needs a value to match: {why}")


def group_of(principal: Mapping[str, Any], per: str) -> str:
    """Runs with the same value share a budget or a quota. Two tenants may each have a user of one name."""
    value, tenant = principal_value(principal, per), principal_value(principal, TENANT)
    return f"{len(tenant)}:{tenant}:{value}" if per == USER and tenant else value


def has_entries(
    principal: Mapping[str, Any], entries: Mapping[str, Any] | None, *, exactly: bool
) -> bool | Undecidable:
    verdict: bool | Undecidable = True
    for key, wanted in (entries or {}).items():
        given = principal.get(key)
        # A policy may have a rule for each of many tenants, and every call is matched against them all.
        if type(given) is str is type(wanted) and is_one_word(given) and is_one_word(wanted):
            if given != wanted:
                return False
            continue
        options = [wanted, *wanted] if isinstance(wanted, list) else [wanted]
        if key in principal and any(_same_id(principal[key], each) for each in options):
            continue
        if exactly or not (near := _near_miss(principal, key, options)):
            return False
        verdict = Undecidable(near)
    return verdict


def _near_miss(principal: Mapping[str, Any], key: str, options: list[Any]) -> str | None:
    """Why a rule may be meant for a principal that nearly matches it."""
    for name in [key] if key in principal else [name for name in principal if looks_like(name, key)]:
        value = principal[name]
        for each in value if isinstance(value, list) else [value]:
            for option in options:
                if _same_id(each, option) or looks_like(each, option):
                    return (
                        f"{path_text(['principal', name])} is {preview(value, 60)}, which is nearly its "
                        f"{key}: {preview(option, 60)}. Give the same value in the run and in the rule"
                    )
    return None


def _same_id(a: Any, b: Any) -> bool:
    """42 and "42" are one id: which of them a command line or a YAML file gives is an accident."""
    return str(a) == str(b) if {type(a), type(b)} == {int, str} else same(a, b)
