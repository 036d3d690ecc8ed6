"""A world as JSON lines, out and in. docs/commands.md describes the format."""

import json
import secrets
import tempfile
from collections.abc import AsyncGenerator, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from typing import IO, Any

import msgspec

from planbus.common.documents import unique_keys
from planbus.common.json_values import check_json, compact, digest
from planbus.common.jsonschema.validate import fits
from planbus.common.text import preview, printable, suggest
from planbus.world.keys import (
    checked_declaration,
    checked_key,
    checked_number,
    declarations_for,
    enforce,
    storable,
)
from planbus.world.reader import FactReader
from planbus.world.world import World, reader_of
from planbus.world.writer import MAX_KEYS
from planbus_schemas.errors import BadInput, StaleWrite
from planbus_schemas.facts import Belief, Declaration, Fact, Moment
from planbus_schemas.names import checked

FORMAT = 1
_HEADER, _EXEMPT = "planbus_world", "predates_schema"
_BATCH_BYTES = 8 << 20
_DEFAULTS = msgspec.to_builtins(Fact(key=""))
_ALWAYS = ("key", "value", "version", "at")


async def export(
    world: World, prefix: str = "", *, latest: bool = False, at: int | None = None
) -> AsyncGenerator[dict[str, Any], None]:
    """Each line's object: the header, the declarations, the versions and the trailer."""
    checked_key(prefix, prefix=True)
    reader = reader_of(world)
    moment = await reader.moment(at)
    declared = [each for each in await reader.store.declarations() if _may_match_under(each.pattern, prefix)]
    yield {_HEADER: FORMAT, "revision": moment.revision, "prefix": prefix, "latest": latest}
    for each in sorted(declared, key=lambda each: each.pattern):
        yield {"declaration": msgspec.to_builtins(each)}
    schemas, count = [each for each in declared if each.schema is not None], 0
    async for fact in reader.scan(prefix, moment) if latest else _all_versions(reader, prefix, moment):
        fields = msgspec.to_builtins(fact) | {"scope": None}
        line = {name: value for name, value in fields.items() if name in _ALWAYS or value != _DEFAULTS[name]}
        matching = declarations_for(schemas, fact.key)
        if not (fact.deleted or all(fits(each.schema, fact.value) for each in matching)):
            line[_EXEMPT] = True
        count += 1
        yield line
    yield {"end": {"declarations": len(declared), "versions": count}}


def _may_match_under(pattern: str, prefix: str) -> bool:
    head, star, _ = pattern.partition("*")
    return head.startswith(prefix) or (bool(star) and prefix.startswith(head))


async def _all_versions(reader: FactReader, prefix: str, moment: Moment) -> AsyncGenerator[Fact, None]:
    after = 0
    while (page := await reader.store.changes(reader.scope, prefix, after, False)).facts:
        after = page.cursor
        for fact in page.facts:
            if fact.revision > moment.revision:
                return
            yield fact


class Imported(msgspec.Struct):
    """`present` counts the versions that the world had already."""

    written: int = 0
    present: int = 0
    keys: int = 0
    declarations: int = 0


class _LineError(Exception):
    def __init__(self, line: int, message: str) -> None:
        self.line, self.message = line, message


@dataclass(slots=True)
class _KeyProgress:
    """All that an import remembers of a key. Values wait on disk."""

    # The last stored version. The file must either continue that history or be a part of it.
    stored_version: int = 0
    revision: int = 0
    stored_content_hash: str = ""
    # The file's last version so far.
    last: int = 0
    content_hash: str = ""
    line: int = 0
    reaches_stored: bool = False


def _content_hash(fact: Fact) -> str:
    return digest(msgspec.structs.replace(fact, revision=0, scope=None))


_decode = json.JSONDecoder(object_pairs_hook=unique_keys).decode


def _parse_line(text: str) -> dict[str, Any]:
    shape = 'Write one object on each line, as in {"key": "a", "value": 1}'
    try:
        data = _decode(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise BadInput(f"this is not JSON ({cause}). {shape}; if the file was cut, copy it again.") from None
    except BadInput:
        raise
    except (ValueError, RecursionError):
        raise BadInput("a value is nested too deeply, or a number is too long. Store it as text.") from None
    if not isinstance(data, dict):
        raise BadInput(f"{preview(data, 40)} is not an object. {shape}. `jq -c '.[]'` does that to a list.")
    if flaw := check_json(data, nesting=200):
        raise BadInput(f"{flaw}.")
    return data


def _check_fields(data: Any, fields: Iterable[str]) -> None:
    for name in data if isinstance(data, dict) else ():
        if name not in fields:
            raise BadInput(f"there is no field {preview(name)}.{suggest(name, fields) or ' Remove it.'}")


class _Parser:
    """Parses the lines, and makes every check that needs only the file."""

    def __init__(self, existing: list[Declaration]) -> None:
        self.existing = {each.pattern: each for each in existing}
        self.declared: dict[str, Declaration] = {}
        self.plain = True
        self._versions = 0
        self._ended = False

    def facts(self, lines: Iterable[str]) -> Iterator[tuple[int, Fact, bool, int]]:
        """Each fact with its line number, whether it predates the file's schemas, and its size."""
        last = 0
        for number, raw in enumerate(lines, 1):
            if not (text := raw.lstrip("\ufeff").rstrip().rstrip("\x1a")):
                continue
            try:
                data = _parse_line(text)
                exempt = not self.plain and data.pop(_EXEMPT, False) is True
                fact = self._parse_object(data, first=not last)
            except msgspec.ValidationError as error:
                raise _LineError(number, f"{printable(str(error), 300)}. Fix it, or export again.") from None
            except BadInput as error:
                raise _LineError(number, str(error)) from None
            last = number
            if fact:
                self._versions += 1
                yield number, fact, exempt, len(text)
        if not last:
            raise _LineError(0, "it is empty. Give it what `planbus world export` wrote.")
        if not (self.plain or self._ended):
            raise _LineError(last, "the file is cut short: it has no trailer. Copy or export it again.")

    def _parse_object(self, data: dict[str, Any], *, first: bool) -> Fact | None:
        if self._ended or (_HEADER in data and not first):
            raise BadInput("an export must be all of its file. Import each part as a file of its own.")
        if _HEADER in data:
            if (version := msgspec.convert(data[_HEADER], int)) != FORMAT:
                fix = "Upgrade planbus" if version > FORMAT else "Export it again"
                raise BadInput(f"the file has format {version}, and this planbus reads {FORMAT}. {fix}.")
            self.plain = False
        elif self.plain:
            return self._put(data)
        elif "end" in data:
            counts = {"declarations": len(self.declared), "versions": self._versions}
            if data["end"] != counts:
                raise BadInput(
                    f"the trailer counts {preview(data['end'])}, but the file has {preview(counts)}. "
                    "Copy it again, or fix the trailer if you added or removed lines."
                )
            self._ended = True
        elif "declaration" in data:
            self._declare(data["declaration"])
        else:
            return self._version(data)
        return None

    def _put(self, data: dict[str, Any]) -> Fact:
        if data.keys() & {"version", "declaration", "end"}:
            raise BadInput(
                "this belongs in an export, but the file has no header. "
                'Restore its first line, or keep only "key" and "value".'
            )
        _check_fields(data, ("key", "value"))
        if missing := [name for name in ("key", "value") if name not in data]:
            raise BadInput(f'there is no "{missing[0]}". Write it as {{"key": "a", "value": 1}}.')
        return Fact(key=checked_key(data["key"]), value=storable(data["key"], "value", data["value"]))

    def _declare(self, data: Any) -> None:
        if self._versions:
            raise BadInput("a declaration comes after a version. Move it up, under the header.")
        _check_fields(data, Declaration.__struct_fields__)
        made = msgspec.convert(data, Declaration)
        rule = made.trusted if made.rule == "trusted" else None
        app = checked("app name", made.app)
        checked_declaration(made.pattern, made.schema, made.ttl, rule, app, made.keep)
        if made.pattern in self.declared:
            raise BadInput(f"{preview(made.pattern)} is declared twice. Keep one of them.")
        if self.existing.get(made.pattern, made) != made:
            raise BadInput(
                f"{preview(made.pattern)} is declared otherwise here. Import into another --namespace, "
                "or take that back with `planbus world declare PATTERN --remove`."
            )
        self.declared[made.pattern] = made

    def _version(self, data: dict[str, Any]) -> Fact:
        _check_fields(data, _DEFAULTS)
        fact = msgspec.convert(data, Fact)
        if missing := [name for name in _ALWAYS if name not in data]:
            raise BadInput(
                f'there is no "{missing[0]}". Plain puts go in a file of their own, with no header.'
            )
        if not 0 < fact.version < 2**63:
            raise BadInput(f"{preview(fact.version)} is no version. They count from 1.")
        checked_key(fact.key)
        for belief in data.get("beliefs", ()):
            _check_fields(belief, Belief.__struct_fields__)
        parts: list[Fact | Belief] = [fact, *fact.beliefs]
        for part in parts:
            storable(fact.key, "value", part.value)
            storable(fact.key, "evidence", part.evidence)
            checked_number("confidence", part.confidence, 1)
        return fact


async def import_lines(world: World, lines: Iterable[str], name: str) -> Imported:
    """Nothing is written unless the whole file is valid. Versions that are already stored are skipped."""
    reader = reader_of(world)
    parser = _Parser(await reader.store.declarations())
    with tempfile.TemporaryFile() as spool:
        try:
            keys = await _check(reader, parser, lines, spool)
        except _LineError as error:
            line = f", line {error.line}" if error.line else ""
            message = error.message.removesuffix(" Nothing was written.")
            raise BadInput(f"Cannot import {name}{line}: {message} Nothing was written.") from None
        done = Imported(keys=len(keys))
        for pattern, each in parser.declared.items():
            if pattern not in parser.existing:
                await reader.store.declare(each)
                done.declarations += 1
        spool.seek(0)
        for batch in _batches(_not_yet_stored(spool, keys, done, plain=parser.plain)):
            if parser.plain:
                await world.put_many({fact.key: fact.value for fact in batch})
            elif not await _commit(reader, batch, keys):
                raise StaleWrite(
                    f"Somebody else wrote one of the keys of {name} while it was being imported, after "
                    f"{done.written:,} versions. Run the import again: it goes on, or names the key."
                )
            done.written += len(batch)
    return done


async def _check(
    reader: FactReader, parser: _Parser, lines: Iterable[str], spool: IO[bytes]
) -> dict[str, _KeyProgress]:
    keys: dict[str, _KeyProgress] = {}
    moment = await reader.moment(None)
    for chunk in _chunks(parser.facts(lines)):
        fresh = {fact.key: _KeyProgress() for _, fact, _ in chunk if fact.key not in keys}
        for stored in await reader.store.snapshot(reader.scope, list(fresh), moment.revision):
            content_hash = _content_hash(stored)
            if parser.plain:
                content_hash = digest(stored.value) if stored.holds(moment.at) and not stored.disputed else ""
            fresh[stored.key] = _KeyProgress(stored.version, stored.revision, content_hash)
        keys |= fresh
        everything = [*(parser.existing | parser.declared).values()]
        local = [each for each in everything if each.pattern not in parser.declared]
        for line, fact, exempt in chunk:
            key = keys[fact.key]
            if parser.plain:
                key.content_hash = digest(fact.value)
            else:
                _check_sequence(key, fact, line)
            if not fact.deleted and (parser.plain or fact.version > key.stored_version):
                try:
                    enforce(declarations_for(local if exempt else everything, fact.key), fact.key, fact.value)
                except BadInput as error:
                    cause = str(error).removesuffix(" Nothing was written.")
                    raise _LineError(line, f"{cause} Fix the value, or change the declaration.") from None
            try:
                spool.write(f"{compact(fact)}\n".encode())
            except OSError as error:
                message = f"it cannot be staged: {error.strerror}. Set TMPDIR elsewhere."
                raise _LineError(line, message) from None
    for name, key in () if parser.plain else keys.items():
        if key.stored_version and not key.reaches_stored and not await _store_is_ahead(reader, name, key):
            raise _conflict(name, key)
    return keys


def _chunks(facts: Iterator[tuple[int, Fact, bool, int]]) -> Iterator[list[tuple[int, Fact, bool]]]:
    chunk, total = [], 0
    for line, fact, exempt, size in facts:
        chunk.append((line, fact, exempt))
        if len(chunk) == MAX_KEYS or (total := total + size) > _BATCH_BYTES:
            yield chunk
            chunk, total = [], 0
    yield chunk


def _check_sequence(key: _KeyProgress, fact: Fact, line: int) -> None:
    if key.last and fact.version != key.last + 1:
        raise _LineError(
            line,
            f"{preview(fact.key)} has version {fact.version} after version {key.last} (line {key.line}). "
            "Put its versions in order, with none left out, or export again.",
        )
    key.last, key.line = fact.version, line
    if fact.version <= key.stored_version:
        key.content_hash = _content_hash(fact)
    if fact.version == key.stored_version:
        if key.content_hash != key.stored_content_hash:
            raise _conflict(fact.key, key)
        key.reaches_stored = True


async def _store_is_ahead(reader: FactReader, name: str, key: _KeyProgress) -> bool:
    """Whether the world has the file's last version of the key, and later ones too."""
    if key.last < key.stored_version:
        async for fact in reader.versions(name):
            if fact.version >= key.last:
                return _content_hash(fact) == key.content_hash
    return False


def _conflict(name: str, key: _KeyProgress) -> _LineError:
    return _LineError(
        key.line,
        f"{preview(name)} exists here with another history, now at version {key.stored_version}. "
        'Import into an empty --namespace, or write on top of it from lines with only "key" and "value".',
    )


def _not_yet_stored(
    spool: IO[bytes], keys: dict[str, _KeyProgress], done: Imported, *, plain: bool
) -> Iterator[tuple[Fact, int]]:
    decode = msgspec.json.Decoder(Fact).decode
    for line in spool:
        key = keys[(fact := decode(line)).key]
        if key.content_hash == key.stored_content_hash if plain else fact.version <= key.stored_version:
            done.present += 1
        else:
            yield fact, len(line)


def _batches(facts: Iterator[tuple[Fact, int]]) -> Iterator[list[Fact]]:
    """In the file's order. A batch can name a key only once, and never splits what was one write."""
    batch: dict[str, Fact] = {}
    total = 0
    for (at, _), group in groupby(facts, lambda each: (each[0].at, each[0].trace_id)):
        while write := list(islice(group, MAX_KEYS if at else 1)):
            full = len(batch) + len(write) > MAX_KEYS or total > _BATCH_BYTES
            cut = full or any(fact.key in batch for fact, _ in write)
            for fact, size in write:
                if cut or fact.key in batch:
                    yield list(batch.values())
                    batch, total, cut = {}, 0, False
                batch[fact.key] = fact
                total += size
    if batch:
        yield list(batch.values())


async def _commit(reader: FactReader, batch: list[Fact], keys: dict[str, _KeyProgress]) -> bool:
    for fact in batch:
        fact.scope, fact.revision = reader.scope, keys[fact.key].revision
    stored = await reader.store.commit(batch, write := secrets.token_hex(12), None)
    if stored is None and (new := [fact for fact in batch if not fact.revision]):
        # A purged key has no version, and yet a revision to replace.
        prepared = await reader.store.prepare(reader.scope, [fact.key for fact in new], write, None)
        for fact, last in zip(new, prepared.current, strict=True):
            fact.revision = last.revision if last and not await reader.last_version(fact.key) else 0
        stored = prepared.repeated or await reader.store.commit(batch, write, None)
    for fact in stored or ():
        keys[fact.key].revision = fact.revision
    return stored is not None
