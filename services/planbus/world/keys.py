"""Keys, patterns of keys, and what may be stored under one."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from planbus.common.json_values import check_json
from planbus.common.jsonschema.keywords import misspelt_keywords
from planbus.common.jsonschema.validate import schema_error, violations
from planbus.common.key_patterns import matches
from planbus.common.serialize.encoder import BadResult, to_json
from planbus.common.text import preview
from planbus_schemas.errors import BadInput
from planbus_schemas.facts import MAX_KEY_LENGTH, Belief, Declaration
from planbus_schemas.plans import Limits, Schema

#: A version past its key's `keep` stays this long after it was replaced, for the reads that are under way.
KEEP_GRACE_SECONDS = 60.0
_MAX_AUTHOR_LENGTH = 1000
_MAX_FLOAT = sys.float_info.max
_NAMED_RULES = ("latest", "confidence", "majority", "planner", "person")

DisputeRule = Callable[[list[Belief]], Any]


def checked_key(key: object, *, prefix: bool = False) -> str:
    if (
        not isinstance(key, str)
        or not (key or prefix)
        or len(key) > MAX_KEY_LENGTH
        or check_json(key, nesting=1)
    ):
        raise BadInput(f"{key!r:.100} cannot be a key: use text of 1 to {MAX_KEY_LENGTH} characters.")
    return key


def checked_author(author: object) -> str:
    if (
        not isinstance(author, str)
        or not 0 < len(author) <= _MAX_AUTHOR_LENGTH
        or check_json(author, nesting=1)
    ):
        raise BadInput(
            f"{author!r:.100} cannot be an author: use text of 1 to {_MAX_AUTHOR_LENGTH} characters."
        )
    return author


def declarations_for(declarations: Iterable[Declaration], key: str) -> list[Declaration]:
    """The declarations whose patterns match the key, the most specific first."""
    found = [each for each in declarations if matches(each.pattern, key)]
    return sorted(
        found, key=lambda each: (-len(each.pattern.replace("*", "")), each.pattern.count("*"), each.pattern)
    )


def kept_versions(declarations: Iterable[Declaration], key: str) -> int | None:
    """How many versions of a shared key are kept. None is all."""
    return next((each.keep for each in declarations_for(declarations, key) if each.keep), None)


def checked_purge_prefix(prefix: object) -> str:
    if prefix == "":
        raise BadInput('An empty prefix would purge every key. Name the keys, as in "customers/17/".')
    return checked_key(prefix)


def storable(key: str, what: str, value: Any) -> Any:
    """A private copy of `value` as JSON data."""
    limits = Limits()
    try:
        data = msgspec.json.encode(to_json(value, limits.nesting))
    except BadResult as error:
        raise BadInput(f"Cannot write {preview(key)}: its {what} {error}.") from None
    if len(data) > limits.value_bytes:
        raise BadInput(
            f"Cannot write {preview(key)}: its {what} is {len(data)} bytes, and the most is "
            f"{limits.value_bytes}. Store it elsewhere, and write where it is."
        )
    return msgspec.json.decode(data)


def enforce(declarations: list[Declaration], key: str, value: Any) -> None:
    for each in declarations:
        if each.schema is not None and (broken := violations(each.schema, value)):
            raise BadInput(
                f"Cannot write {preview(key)}: the value breaks the schema declared for "
                f"{preview(each.pattern)}: {'; '.join(broken)}. Nothing was written."
            )


def checked_number(what: str, value: float | None, maximum: float = _MAX_FLOAT) -> float | None:
    fits = isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= maximum
    if value is not None and not fits:
        bound = "0 or more" if maximum == _MAX_FLOAT else f"from 0 to {maximum:g}"
        raise BadInput(f"`{what}` is a number, {bound}, not {value!r:.100}.")
    return value


def checked_declaration(
    pattern: str,
    schema: Schema | None,
    ttl: float | None,
    rule: str | Sequence[str] | DisputeRule | None,
    app: str,
    keep: int | None = None,
) -> Declaration:
    made = Declaration(pattern=checked_key(pattern), schema=schema, ttl=checked_number("ttl", ttl), app=app)
    if keep is not None and (type(keep) is not int or not 0 < keep < 2**63):
        raise BadInput(f"`keep` is a number of versions, 1 or more, not {keep!r:.100}.")
    made.keep = keep
    if schema is not None and (why := schema_error(schema) or " ".join(misspelt_keywords(schema))):
        raise BadInput(f"The schema for {preview(pattern)} cannot be used: {why}")
    if callable(rule):
        made.rule = "function"
    elif isinstance(rule, list | tuple) and rule and all(isinstance(author, str) for author in rule):
        made.rule, made.trusted = "trusted", list(rule)
    elif rule in _NAMED_RULES:
        made.rule = rule  # type: ignore[assignment]
    elif rule is not None:
        raise BadInput(
            f"{rule!r} is no rule. Use one of {', '.join(_NAMED_RULES)}, a list of authors from the most "
            "trusted down, or a function of the beliefs."
        )
    return made
