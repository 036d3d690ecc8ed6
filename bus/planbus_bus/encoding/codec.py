"""Envelopes and records as bytes. Whatever is too large for one message travels by reference.

A document over `INLINE` bytes, or with a question about large arguments, is sent as `{"v", "spilled",
"blobs"}`: `spilled` is the document with nulls in place of its large parts, and each of `blobs` gives the
path of one and the blob that holds it. A list of those that is itself too large is a blob too.
"""

from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from planbus_bus.encoding.blobs import Blob, BlobMissing, Blobs
from planbus_bus.encoding.sharing import Path, SharedValue, SharedValues, memory_for
from planbus_schemas.events import FORMAT, QuestionAsked, Record, StepSucceeded
from planbus_schemas.messages import VERSION, Asked, Call, ChildReport, Consult, Envelope
from planbus_schemas.outcomes import Question, Reviewed

INLINE = 256 << 10
_LARGE_PART = 32 << 10
# Above what any policy allows a value, and far below what Python can walk.
_MAX_DEPTH = 256
_MAX_ENVELOPE = 1 << 30
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_ONE_BRACKET = bytes.maketrans(b"{}", b"[]")
# Each field of these gets its own blob, so that a result shares one with the arguments made from it.
_SPILLED_BY_FIELD = {"args", "outcome", "intent", "question", "submission", "result"}

T = TypeVar("T", Envelope, Record)
WithArgs = TypeVar("WithArgs", Call, Question, Reviewed)


class MalformedMessage(Exception):
    """Not a message of planbus, or a broken one."""


class UnsupportedVersion(Exception):
    """Written by a later version of planbus, which must be the one to read it."""


class Part(msgspec.Struct):
    path: Path
    blob: Blob


class InParts(msgspec.Struct):
    v: int
    spilled: dict[str, Any]
    blobs: list[Part] | Blob


class _Splitter:
    """Takes large values out of a document before it is encoded, since it may hold one thousands of times."""

    def __init__(self, shared: SharedValues) -> None:
        self._shared = shared
        self.parts: list[tuple[Path, Any]] = []

    def record(self, record: Record) -> Record:
        events = list(record.events)
        for index, event in enumerate(events):
            if isinstance(event, QuestionAsked):
                question = self._question(event.question, ["events", index, "question"])
                events[index] = replace(event, question=question)
            elif isinstance(event, StepSucceeded) and self._shared.by_value(event.value):
                self.parts.append((["events", index, "value"], event.value))
                events[index] = replace(event, value=None)
        return replace(record, events=events)

    def envelope(self, envelope: Envelope) -> Envelope:
        payload = envelope.payload
        if isinstance(payload, Call):
            payload = self._args(payload, ["payload"])
        elif isinstance(payload, Asked):
            payload = replace(payload, question=self._question(payload.question, ["payload", "question"]))
        elif isinstance(payload, ChildReport):
            listed = enumerate(payload.questions)
            questions = [self._question(each, ["payload", "questions", index]) for index, each in listed]
            payload = replace(payload, questions=questions)
        return replace(envelope, payload=payload)

    def _question(self, question: Question, path: Path) -> Question:
        calls = [self._args(call, [*path, "calls", index]) for index, call in enumerate(question.calls)]
        return replace(self._args(question, path), calls=calls)

    def _args(self, holder: WithArgs, path: Path) -> WithArgs:
        rest, parts = self._shared.split(holder.args)
        path = [*path, "args"]
        self.parts += [(path + within, part) for within, part in parts]
        return replace(holder, args=rest)


def _has_questions(document: Envelope | Record) -> bool:
    if isinstance(document, Record):
        return QuestionAsked in map(type, document.events)
    return isinstance(document.payload, Asked | ChildReport)


#: With no blobs, however large the document is.
encode_inline = msgspec.json.Encoder().encode
# These return views of the bytes, and build no values.
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_DECODERS: dict[type, msgspec.json.Decoder[Any]] = {t: msgspec.json.Decoder(t) for t in (Envelope, Record)}
_IN_EVERY_VERSION: dict[type, set[str]] = {Envelope: {"id", "from", "to"}, Record: {"commit", "run_id"}}
_NEWEST: dict[type, int] = {Envelope: VERSION, Record: FORMAT}
DECODE_ERRORS = (msgspec.MsgspecError, UnicodeError, RecursionError)


class Codec:
    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    async def encode(self, document: Envelope | Record, shared: SharedValues | None = None) -> bytes:
        """`shared` are the values of the document's run, which are then not encoded and stored again."""
        is_record = isinstance(document, Record)
        if not (_has_questions(document) or (shared and is_record)):
            if len(data := encode_inline(document)) <= INLINE:
                if shared is not None and is_record:
                    shared.memory += memory_for(data)
                return data
            del data
        return await self._encode_parts(document, SharedValues() if shared is None else shared)

    def _owner(self, document: Envelope | Record) -> str | None:
        """The sender or recipient that is not the router. Records and a router's broadcasts have none."""
        if isinstance(document, Record):
            return None
        if isinstance(document.payload, Call | Consult):
            return self._blobs.owner(document.to)
        return None if document.sender == "router" else self._blobs.owner(document.sender)

    async def _encode_parts(self, document: Envelope | Record, shared: SharedValues) -> bytes:
        run_id, owner, splitter = document.run_id or "", self._owner(document), _Splitter(shared)
        rest = splitter.record(document) if isinstance(document, Record) else splitter.envelope(document)
        parts = [Part(path, await self._store(document, path, part, shared)) for path, part in splitter.parts]
        data = encode_inline(rest)
        if isinstance(document, Record):
            shared.memory += memory_for(data)
        if len(data) <= INLINE and not parts:
            return data
        tree: dict[str, Any] = _fields(data)

        async def spill(field: Any, path: Path) -> Any:
            if len(part := encode_inline(field)) <= _LARGE_PART:
                return field
            parts.append(Part(path, await self._blobs.put(run_id, part, owner)))
            return None

        async def spill_fields(raw: msgspec.Raw, path: Path) -> dict[str, Any]:
            holder: dict[str, Any] = _fields(raw)
            for key, field in holder.items():
                if key in _SPILLED_BY_FIELD and memoryview(field)[0] == ord("{") and path[-1] != "args":
                    holder[key] = await spill_fields(field, [*path, key])
                holder[key] = await spill(holder[key], [*path, key])
            return holder

        if len(data) > INLINE:
            if isinstance(document, Record):
                body, events = "events", enumerate(_items(tree["events"]))
                tree[body] = [await spill_fields(event, [body, index]) for index, event in events]
            else:
                body = "payload"
                tree[body] = await spill_fields(tree[body], [body])
            if len(encode_inline(tree)) > INLINE:
                tree[body] = await spill(tree[body], [body])
        if isinstance(document, Record):
            shared.by_event = _by_event(parts)
        if len(listed := encode_inline(parts)) > INLINE:
            return encode_inline(InParts(document.v, tree, await self._blobs.put(run_id, listed, owner)))
        return encode_inline(InParts(document.v, tree, parts))

    async def _store(self, document: Envelope | Record, path: Path, value: Any, shared: SharedValues) -> Blob:
        run_id, owner = document.run_id or "", self._owner(document)
        if (known := shared.by_value(value)) and (known.run_id, known.blob.owner) == (run_id, owner):
            return known.blob
        blob = await self._blobs.put(run_id, data := encode_inline(value), owner)
        if isinstance(document, Record) and (equal := shared.by_blob(blob)):
            # The run keeps what its record holds, and would otherwise have a copy for each question.
            _put_at(document, path, equal.value)
        elif _has_questions(document):
            shared.add(SharedValue(value, blob, run_id), data)
        return blob

    async def decode(self, data: bytes, kind: type[T], shared: SharedValues | None = None) -> T:
        """Raises MalformedMessage or UnsupportedVersion. With `shared`, each blob becomes one object."""
        if shared is not None:
            memory = memory_for(data)
            shared.memory += memory if kind is Record else 0
            shared.referenced_bytes += len(data)
            if shared.reserve:
                await shared.reserve(memory)
        try:
            document: T = _DECODERS[kind].decode(data)
        except DECODE_ERRORS as error:
            # Keep only the text: the error refers to this frame, and would keep its values until the next GC.
            cause = str(error)
        else:
            _check_version(document.v, kind)
            if kind is Envelope:
                check_depth(data)
            return document
        shared = SharedValues() if shared is None and kind is Record else shared
        return await self._decode_parts(data, kind, cause, shared)

    async def _decode_parts(self, data: bytes, kind: type[T], cause: str, shared: SharedValues | None) -> T:
        fields = peek_fields(data)
        if isinstance(version := fields.get("v"), int) and fields.keys() >= _IN_EVERY_VERSION[kind]:
            _check_version(version, kind)
        try:
            spilled = msgspec.json.decode(data, type=InParts)
        except DECODE_ERRORS:
            raise MalformedMessage(cause) from None
        parts = await self._parts(spilled, shared)
        if kind is Envelope:
            check_depth(data)
            blobs = [part.blob for part in parts]
            if sum(abs(blob.size) for blob in (blobs if shared is None else set(blobs))) > _MAX_ENVELOPE:
                raise MalformedMessage(f"its blobs come to over {_MAX_ENVELOPE} bytes")
        # A value that has parts put into it is changed, and so cannot be shared.
        filled = {
            tuple(part.path[:depth]) for part in parts for depth in range(min(len(part.path), _MAX_DEPTH))
        }
        try:
            for part in reversed(parts):
                if len(part.path) > _MAX_DEPTH or any(isinstance(key, int) and key < 0 for key in part.path):
                    raise IndexError
                holder: Any = spilled.spilled
                for key in part.path[:-1]:
                    holder = holder[key]
                run_id, keep = spilled.spilled["run_id"], tuple(part.path) not in filled
                holder[part.path[-1]] = await self._load(run_id, part.blob, kind, shared, keep=keep)
            if shared is not None and kind is Record:
                shared.by_event = _by_event(parts)
            return msgspec.convert(spilled.spilled, kind, str_keys=True)
        except (*DECODE_ERRORS, BlobMissing) as error:
            raise MalformedMessage(str(error)) from None
        except (LookupError, TypeError):
            raise MalformedMessage("it has blobs, and no run id or no place for one of them") from None

    async def _parts(self, spilled: InParts, shared: SharedValues | None) -> list[Part]:
        if not isinstance(blob := spilled.blobs, Blob):
            return blob
        if not isinstance(run_id := spilled.spilled.get("run_id"), str) or blob.size > _MAX_ENVELOPE:
            raise MalformedMessage("its list of blobs is too large, or it has no run id")
        if shared is not None and shared.reserve:
            await shared.reserve(blob.size)
        try:
            return msgspec.json.decode(await self._blobs.get(run_id, blob), type=list[Part])
        except (*DECODE_ERRORS, BlobMissing) as error:
            raise MalformedMessage(str(error)) from None

    async def _load(
        self, run_id: str, blob: Blob, kind: type, shared: SharedValues | None, *, keep: bool
    ) -> Any:
        if shared is not None:
            shared.referenced_bytes += blob.size
            if keep and (known := shared.by_blob(blob)):
                return known.value
            if shared.reserve:
                await shared.reserve(blob.size)
        data = await self._blobs.get(run_id, blob)
        if shared is not None and shared.reserve:
            await shared.reserve(memory_for(data) - len(data))
        value = msgspec.json.decode(data)
        if kind is Envelope:
            check_depth(data)
        if shared is not None and keep:
            shared.add(SharedValue(value, blob, run_id), data)
        elif shared is not None:
            shared.memory += memory_for(data)
        return value


def _put_at(holder: Any, path: Path, value: Any) -> None:
    *steps, last = path
    for key in steps:
        holder = getattr(holder, str(key)) if isinstance(holder, msgspec.Struct) else holder[key]
    if isinstance(holder, msgspec.Struct):
        setattr(holder, str(last), value)
    else:
        holder[last] = value


def _by_event(parts: list[Part]) -> dict[str | int, set[Blob]]:
    found: dict[str | int, set[Blob]] = {}
    for part in parts:
        if len(part.path) > 1:
            found.setdefault(part.path[1], set()).add(part.blob)
    return found


def decode_inline(data: bytes) -> Envelope | None:
    """None for anything but a valid envelope of this version, with no blobs."""
    try:
        envelope: Envelope = _DECODERS[Envelope].decode(data)
        check_depth(data)
    except (*DECODE_ERRORS, MalformedMessage):
        return None
    return envelope if envelope.v == VERSION else None


def check_depth(data: bytes) -> None:
    """Refuse valid JSON that nests too deep. It scans the bytes: a walk in Python would stall a router."""
    if len(data) <= 2 * _MAX_DEPTH or data.count(b"[") + data.count(b"{") <= _MAX_DEPTH:
        return
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_ONE_BRACKET, _NOT_STRUCTURE)
    brackets = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    for _ in range(_MAX_DEPTH):
        if not (brackets := brackets.replace(b"[]", b"")):
            return
    raise MalformedMessage(f"it is nested over {_MAX_DEPTH} deep")


def peek_fields(data: bytes) -> dict[str, Any]:
    """A document's top-level fields, with no blob fetched. Empty if it is malformed."""
    try:
        tree = msgspec.json.decode(data, type=dict[str, Any])
    except DECODE_ERRORS:
        return {}
    return tree["spilled"] if isinstance(tree.get("spilled"), dict) else tree


def _check_version(version: int, kind: type) -> None:
    if version < 1:
        raise MalformedMessage(f"there is no version {version}")
    if version > _NEWEST[kind]:
        raise UnsupportedVersion(f"it has version {version}, and this planbus reads up to {_NEWEST[kind]}")
