"""`put`, `delete`, `purge`, `propose` and `settle`."""

import sys
from typing import Any

from planbus.cli.values import text_of, value_of
from planbus.cli.world import files, wording
from planbus.cli.world.reads import absent
from planbus.cli.world.target import Opened
from planbus.common.text import preview
from planbus.insight.display import counted
from planbus.world.keys import checked_purge_prefix
from planbus_schemas.errors import BadInput
from planbus_schemas.facts import Fact


def given(key: str, value: str | None, file: str | None) -> Any:
    """The value from VALUE or --file. Needs no server, so a mistake is reported at once."""
    literal = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    for word in (key, value or ""):
        if word.startswith("--") and word not in literal:
            raise BadInput(f"No such option: {word}. If that is the key or the value, put `--` before it.")
    if value is not None and file is None:
        return value_of(value)
    if value is None and file is not None:
        return files.value_in(file)
    raise BadInput(f"Give the value of {preview(key)} once: as VALUE, or with --file FILE.")


def _evidence(argument: str | None) -> Any:
    return None if argument is None else value_of(argument)


def _report(opened: Opened, fact: Fact) -> None:
    state = "is deleted" if fact.deleted else f"= {preview(fact.value)}"
    text = f"{wording.name(fact.key)} {state}  (version {fact.version}, revision {fact.revision})"
    opened.emit_result(fact, f"{text}\n  {wording.dispute_text(fact)}" if fact.disputed else text)


async def put(
    opened: Opened,
    key: str,
    value: Any,
    expect: int | None,
    evidence: str | None,
    confidence: float | None,
    ttl: float | None,
) -> None:
    fact = await opened.world.put(
        text_of(key),
        value,
        expect_version=expect,
        evidence=_evidence(evidence),
        confidence=confidence,
        ttl=ttl,
    )
    _report(opened, fact)


async def delete(opened: Opened, key: str, expect: int | None, evidence: str | None) -> None:
    fact = await opened.world.delete(key := text_of(key), expect_version=expect, evidence=_evidence(evidence))
    if fact is None:
        raise await absent(opened.reader, key)
    _report(opened, fact)


async def purge(opened: Opened, prefix: str, dry_run: bool) -> None:
    reader, prefix = opened.reader, checked_purge_prefix(text_of(prefix))
    if dry_run:
        pages = reader.pages(prefix, await reader.moment(None))
        keys = sorted([fact.key async for page in pages for fact in page])
        lines = [*map(wording.name, keys), f"Would purge {counted(len(keys), 'key')}."]
        opened.emit_result({"keys": keys}, "\n".join(lines))
    else:
        count = await opened.world.purge(prefix)
        opened.emit_result({"purged": count}, f"Purged {counted(count, 'key')}.")


async def propose(
    opened: Opened, key: str, value: Any, evidence: str | None, confidence: float | None, ttl: float | None
) -> None:
    fact = await opened.world.propose(
        text_of(key), value, evidence=_evidence(evidence), confidence=confidence, ttl=ttl
    )
    _report(opened, fact)


async def settle(opened: Opened, key: str, value: Any, reason: str, expect: int | None) -> None:
    if await opened.world.get(key := text_of(key)) is None:
        raise await absent(opened.reader, key)
    _report(opened, await opened.world.settle(key, value, reason=text_of(reason), expect_version=expect))
