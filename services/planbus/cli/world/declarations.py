"""`declare`."""

from pathlib import Path

from msgspec.structs import replace

from planbus.cli.render.pages import emit_listing
from planbus.cli.values import text_of
from planbus.cli.world import wording
from planbus.cli.world.target import Absent, Opened
from planbus.common.documents import read_document
from planbus.common.text import preview
from planbus.world.keys import checked_declaration
from planbus_schemas.errors import BadInput
from planbus_schemas.facts import Declaration
from planbus_schemas.names import checked


def requested(
    pattern: str | None,
    schema_file: str | None,
    ttl: float | None,
    keep: int | None,
    rule: str | None,
    trust: list[str] | None,
    app: str,
    *,
    remove: bool,
) -> Declaration | None:
    """None if the flags ask for no change."""
    setting = bool(trust) or (schema_file, ttl, keep, rule) != (None, None, None, None)
    if not (setting or remove):
        return None
    if pattern is None:
        raise BadInput("Name the keys, as in `planbus world declare 'stock/*' --rule latest`.")
    if setting and remove:
        raise BadInput("--remove deletes the whole declaration. Give it alone, or leave it out.")
    if trust and rule not in (None, "trusted"):
        raise BadInput("--trust is a rule of its own. Give --rule or --trust, not both.")
    if rule == "trusted" and not trust:
        raise BadInput("Name the authors, from the most trusted down, as in --trust ann --trust bob.")
    schema = None if schema_file is None else read_document(Path(schema_file), "schema")
    authors = [text_of(author) for author in trust or ()]
    return checked_declaration(text_of(pattern), schema, ttl, authors or rule, checked("app name", app), keep)


async def _declared(opened: Opened, pattern: str | None) -> list[Declaration]:
    found = [each for each in await opened.reader.store.declarations() if pattern in (None, each.pattern)]
    if pattern is not None and not found:
        raise Absent(
            f"Nothing is declared for {preview(pattern)}. "
            "--schema, --ttl, --keep, --rule or --trust declares it, "
            "and `planbus world declare` lists what is."
        )
    return sorted(found, key=lambda each: each.pattern)


async def declare(opened: Opened, wanted: Declaration, remove: bool) -> None:
    store = opened.reader.store
    if remove:
        await _declared(opened, wanted.pattern)
    elif old := next((each for each in await store.declarations() if each.pattern == wanted.pattern), None):
        wanted = _amended(old, wanted)
    await store.declare(wanted)
    done = "Removed the declaration of" if remove else "Declared"
    opened.emit_result(wanted, f"{done} {wording.name(wanted.pattern)}.")


def _amended(old: Declaration, given: Declaration) -> Declaration:
    """Settings that no flag names are kept, or setting a `ttl` would drop the schema."""
    return replace(
        old if given.rule is None else given,
        schema=old.schema if given.schema is None else given.schema,
        ttl=old.ttl if given.ttl is None else given.ttl,
        keep=given.keep or old.keep,
    )


async def show(opened: Opened, pattern: str | None) -> None:
    found = await _declared(opened, pattern and text_of(pattern))
    empty = "Nothing is declared. See `planbus world declare --help`."
    columns = ["PATTERN", "RULE", "TTL", "KEEP", "SCHEMA"]
    emit_listing(found, columns, map(_row, found), empty, json=opened.json)


def _row(each: Declaration) -> list[str]:
    rule: str = each.rule or "-"
    if each.rule == "trusted":
        rule += f": {', '.join(map(wording.name, each.trusted))}"
    elif each.rule in ("planner", "function"):
        rule += f" of {each.app}"
    ttl = "-" if each.ttl is None else f"{each.ttl:g} s"
    schema = "-" if each.schema is None else preview(each.schema)
    return [wording.name(each.pattern), rule, ttl, str(each.keep or "-"), schema]
