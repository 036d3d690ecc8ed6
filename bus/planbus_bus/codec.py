"""Envelopes and records as bytes. Whatever is too large for one message travels by reference.

A document over `INLINE` bytes is sent as `{"v", "spilled", "blobs"}`: `spilled` is the document with
nulls in place of its large parts, and each of `blobs` gives the path of one and the blob that holds it.
"""

from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from planbus_bus.blobs import Blob, BlobMissing, Blobs
from planbus_schemas.events import FORMAT, Record
from planbus_schemas.messages import VERSION, Call, Consult, Envelope

INLINE = 256 << 10
_LARGE_PART = 32 << 10
# Above what any policy allows a value, and far below what Python can walk.
_DEEPEST = 256
_LARGEST_ENVELOPE = 1 << 30
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_ONE_BRACKET = bytes.maketrans(b"{}", b"[]")
# Their values spill one by one, so that a result shares its blob with the arguments and answer made of it.
_HOLDERS = {"args", "outcome", "intent", "question", "submission", "result"}

T = TypeVar("T", Envelope, Record)
Path = list[str | int]
#: By a value's identity and its blob's owner, the value (which keeps that identity its own) and the blob.
Spilled = dict[tuple[int, str | None], tuple[Any, Blob]]


class Junk(Exception):
    """Not a message of planbus, or a broken one."""


class Newer(Exception):
    """Written by a later version of planbus, which must be the one to read it."""


class Part(msgspec.Struct):
    path: Path
    blob: Blob


class InParts(msgspec.Struct):
    v: int
    spilled: dict[str, Any]
    blobs: list[Part]


_encode = msgspec.json.Encoder().encode
_DECODERS: dict[type, msgspec.json.Decoder[Any]] = {t: msgspec.json.Decoder(t) for t in (Envelope, Record)}
_IN_EVERY_VERSION: dict[type, set[str]] = {Envelope: {"id", "from", "to"}, Record: {"commit", "run_id"}}
_KNOWN: dict[type, int] = {Envelope: VERSION, Record: FORMAT}
UNREADABLE = (msgspec.MsgspecError, UnicodeError, RecursionError)


class Codec:
    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    async def encode(self, document: Envelope | Record) -> bytes:
        return await self._encode(document, [])

    async def encode_request(self, envelope: Envelope, spilled: Spilled) -> bytes:
        """For one of many requests of a run: an argument that they share is encoded and hashed once."""
        if not isinstance(call := envelope.payload, Call):
            return await self.encode(envelope)
        parts: list[Part] = []
        if spilled:
            owner = self._owner(envelope)
            places = {name: (id(value), owner) for name, value in call.args.items()}
            known = {name: spilled[place][1] for name, place in places.items() if place in spilled}
            parts = [Part(["payload", "args", name], blob) for name, blob in known.items()]
            envelope = replace(envelope, payload=replace(call, args=call.args | dict.fromkeys(known)))
        data = await self._encode(envelope, parts)
        for part in parts:
            if len(part.path) == 3 and part.path[1] == "args":
                value = call.args[str(part.path[2])]
                spilled[id(value), self._owner(envelope)] = value, part.blob
        return data

    def _owner(self, document: Envelope | Record) -> str | None:
        """The agent that is not the router. What routers keep, or tell everyone, has no owner."""
        if isinstance(document, Record):
            return None
        if isinstance(document.payload, Call | Consult):
            return self._blobs.owner(document.to)
        return None if document.sender == "router" else self._blobs.owner(document.sender)

    async def _encode(self, document: Envelope | Record, parts: list[Part]) -> bytes:
        data = _encode(document)
        return data if len(data) <= INLINE and not parts else await self._spill(document, data, parts)

    async def _spill(self, document: Envelope | Record, data: bytes, parts: list[Part]) -> bytes:
        tree, owner = msgspec.json.decode(data), self._owner(document)

        async def spill(holder: dict[str, Any], key: str, path: Path) -> None:
            if len(part := _encode(holder[key])) > _LARGE_PART:
                parts.append(Part([*path, key], await self._blobs.put(tree["run_id"], part, owner)))
                holder[key] = None

        async def spill_fields(holder: dict[str, Any], path: Path) -> None:
            for key, field in holder.items():
                if key in _HOLDERS and isinstance(field, dict) and path[-1] != "args":
                    await spill_fields(field, [*path, key])
                await spill(holder, key, path)

        body = "payload" if isinstance(document, Envelope) else "events"
        if body == "payload":
            await spill_fields(tree[body], [body])
        else:
            for index, event in enumerate(tree[body]):
                await spill_fields(event, [body, index])
        if len(_encode(tree)) > INLINE:
            await spill(tree, body, [])
        return _encode(InParts(document.v, tree, parts))

    async def decode(self, data: bytes, kind: type[T]) -> T:
        """Raises Junk or Newer."""
        try:
            document: T = _DECODERS[kind].decode(data)
        except UNREADABLE as error:
            return await self._gather(data, kind, error)
        _check_version(document.v, kind)
        if kind is Envelope:
            check_depth(data)
        return document

    async def _gather(self, data: bytes, kind: type[T], cause: Exception) -> T:
        fields = outline(data)
        if isinstance(version := fields.get("v"), int) and fields.keys() >= _IN_EVERY_VERSION[kind]:
            _check_version(version, kind)
        try:
            spilled = msgspec.json.decode(data, type=InParts)
        except UNREADABLE:
            raise Junk(str(cause)) from None
        if kind is Envelope:
            check_depth(data)
            if sum(abs(part.blob.size) for part in spilled.blobs) > _LARGEST_ENVELOPE:
                raise Junk(f"its blobs come to over {_LARGEST_ENVELOPE} bytes")
        try:
            for part in reversed(spilled.blobs):
                holder: Any = spilled.spilled
                for key in part.path[:-1]:
                    holder = holder[key]
                content = await self._blobs.get(spilled.spilled["run_id"], part.blob)
                holder[part.path[-1]] = msgspec.json.decode(content)
                if kind is Envelope:
                    check_depth(content)
            return msgspec.convert(spilled.spilled, kind, str_keys=True)
        except (*UNREADABLE, BlobMissing) as error:
            raise Junk(str(error)) from None
        except (LookupError, TypeError):
            raise Junk("it has blobs, and no run id or no place for one of them") from None


def plain_bytes(envelope: Envelope) -> bytes:
    """With nothing spilled, however large."""
    return _encode(envelope)


def plain_envelope(data: bytes) -> Envelope | None:
    """None for anything but a sound envelope of this version, with no blobs."""
    try:
        envelope: Envelope = _DECODERS[Envelope].decode(data)
        check_depth(data)
    except (*UNREADABLE, Junk):
        return None
    return envelope if envelope.v == VERSION else None


def check_depth(data: bytes) -> None:
    """Of valid JSON. It works on the bytes, as a walk in Python would hold up a router on a large value."""
    if len(data) <= 2 * _DEEPEST or data.count(b"[") + data.count(b"{") <= _DEEPEST:
        return
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_ONE_BRACKET, _NOT_STRUCTURE)
    brackets = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    for _ in range(_DEEPEST):
        if not (brackets := brackets.replace(b"[]", b"")):
            return
    raise Junk(f"it is nested over {_DEEPEST} deep")


def outline(data: bytes) -> dict[str, Any]:
    """A document's top-level fields, with no blob fetched. Empty for junk."""
    try:
        tree = msgspec.json.decode(data, type=dict[str, Any])
    except UNREADABLE:
        return {}
    return tree["spilled"] if isinstance(tree.get("spilled"), dict) else tree


def _check_version(version: int, kind: type) -> None:
    if version < 1:
        raise Junk(f"there is no version {version}")
    if version > _KNOWN[kind]:
        raise Newer(f"it has version {version}, and this planbus reads up to {_KNOWN[kind]}")
