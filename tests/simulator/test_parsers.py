"""Whatever bytes arrive, an envelope or a record is read, or is refused as malformed or too new."""

import contextlib
import hashlib
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import inspect

from planbus.plans.references import BadReference, resolve, roots
from planbus.world.relay import run_blocking
from planbus_bus.encoding.blobs import Blob, BlobMissing
from planbus_bus.encoding.codec import (
    INLINE,
    Codec,
    MalformedMessage,
    UnsupportedVersion,
    check_depth,
    peek_fields,
)
from planbus_bus.stores.component import Context
from planbus_bus.stores.inbox import Inbox
from planbus_bus.stores.runlog import record_fields
from planbus_bus.subjects import Subjects, text_of, token
from planbus_bus.transport.api import Stored
from planbus_schemas import events as e
from planbus_schemas import messages as m

seeded = settings(derandomize=True, max_examples=40, suppress_health_check=list(HealthCheck))
TEXT = st.sampled_from(["", "r", "a.b *>", 'é\x00"\\', "[{", "${a}", "spilled"])
NUMBERS = st.sampled_from([0, 1, -1, 2**63, 10**30])
VALUES = st.recursive(
    st.sampled_from([None, True, 0.5, -1e308]) | NUMBERS | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=3,
)


class MemoryBlobs:
    def __init__(self):
        self.blobs = {}

    def owner(self, agent):
        return None

    async def put(self, run_id, data, owner):
        self.blobs[run_id, blob := Blob(hashlib.sha256(data).hexdigest(), len(data))] = data
        return blob

    async def get(self, run_id, blob):
        Subjects("t").of("blob", run_id, blob.sha256)
        if (run_id, blob) not in self.blobs:
            raise BlobMissing("it is missing")
        return self.blobs[run_id, blob]


def example_of(kind, draw):
    """A value of one of msgspec's types. It follows the schemas, so a new field needs no edit here."""
    match kind:
        case inspect.StructType():
            fields = [field for field in kind.fields if field.required or draw(st.integers(0, 2)) == 1]
            return kind.cls(**{field.name: example_of(field.type, draw) for field in fields})
        case inspect.UnionType():
            return example_of(kind.types[draw(st.integers(0, len(kind.types) - 1))], draw)
        case inspect.ListType() | inspect.VarTupleType():
            items = [example_of(kind.item_type, draw) for _ in range(draw(st.integers(0, 2)))]
            return items if isinstance(kind, inspect.ListType) else tuple(items)
        case inspect.DictType():
            size = draw(st.integers(0, 1))
            return {example_of(kind.key_type, draw): example_of(kind.value_type, draw) for _ in range(size)}
        case inspect.EnumType() | inspect.LiteralType():
            return draw(st.sampled_from(getattr(kind, "values", None) or list(kind.cls)))
    return draw(_SCALARS[type(kind)])


_SCALARS = {
    inspect.AnyType: VALUES,
    inspect.StrType: TEXT,
    inspect.IntType: st.sampled_from([0, 1, -1, 2**62]),
    inspect.FloatType: st.sampled_from([0.0, -0.5, 1e300]),
    inspect.BoolType: st.booleans(),
    inspect.NoneType: st.none(),
}
_TYPES = {kind: inspect.type_info(kind) for kind in (m.Envelope, e.Record)}
both = pytest.mark.parametrize("kind", _TYPES)


def document_of(kind, draw):
    return msgspec.structs.replace(example_of(_TYPES[kind], draw), v=1, run_id="r")


def places(tree):
    for key in range(len(tree)) if isinstance(tree, list) else tree if isinstance(tree, dict) else ():
        yield tree, key
        yield from places(tree[key])


def damaged(data, draw):
    tree = msgspec.json.decode(data)
    holder, key = draw(st.sampled_from(list(places(tree))))
    holder[key] = draw(VALUES)
    if draw(st.booleans()):
        del holder[key]
    return msgspec.json.encode(tree)


def read(codec, data, kind):
    peek_fields(data)
    record_fields(Stored("planbus.t.log.r", 1, data))
    with contextlib.suppress(MalformedMessage, UnsupportedVersion):
        assert isinstance(run_blocking(codec.decode(data, kind)), kind)


@both
@seeded
@given(st.data())
def test_what_is_written_is_read_back_whatever_a_later_version_adds(kind, data):
    codec, document = Codec(MemoryBlobs()), document_of(kind, data.draw)
    written = run_blocking(codec.encode(document))
    assert run_blocking(codec.decode(written, kind)) == document
    tree = msgspec.json.decode(written) | {"from_the_future": data.draw(VALUES)}
    assert run_blocking(codec.decode(msgspec.json.encode(tree), kind)) == document
    with pytest.raises(UnsupportedVersion):
        run_blocking(codec.decode(msgspec.json.encode(tree | {"v": 2, "payload": 7, "events": 7}), kind))


@both
@seeded
@given(st.data())
def test_a_damaged_document_is_read_or_refused(kind, data):
    codec = Codec(MemoryBlobs())
    written = run_blocking(codec.encode(document_of(kind, data.draw)))
    at = data.draw(st.integers(0, len(written) - 1))
    read(codec, damaged(written, data.draw), kind)
    read(codec, written[:at] + data.draw(st.binary(max_size=3)) + written[at + 1 :], kind)
    with pytest.raises(MalformedMessage):
        run_blocking(codec.decode(written[:at], kind))


@both
@seeded
@given(st.data())
def test_a_large_document_travels_in_parts_and_bears_damage_to_them(kind, data):
    value = [data.draw(VALUES), "x" * INLINE]
    body = {"payload": m.Returned(call="c", value=value), "events": [e.StepSucceeded(step="s", value=value)]}
    name = "payload" if kind is m.Envelope else "events"
    codec, document = Codec(MemoryBlobs()), document_of(kind, data.draw)
    setattr(document, name, body[name])
    written = run_blocking(codec.encode(document))
    assert len(written) < 2000 and run_blocking(codec.decode(written, kind)) == document
    for _ in range(4):
        read(codec, damaged(written, data.draw), kind)


@seeded
@given(st.data())
def test_the_inbox_opens_an_envelope_only_on_the_subject_that_it_names(data):
    js = SimpleNamespace(salted_id=str, connection=None)
    inbox = Inbox(Context(js, Subjects("t"), Codec(MemoryBlobs()), dead_letters=None, listeners=None))
    envelope = msgspec.structs.replace(document_of(m.Envelope, data.draw), to="router")
    encoded = msgspec.json.encode(envelope)
    subject = "planbus.t.inbox.result.client.r"
    if taken := inbox.accepts(envelope):
        subject = run_blocking(inbox.message(envelope)).subject
        assert run_blocking(inbox.open(SimpleNamespace(subject=subject, data=encoded))) == envelope
    with pytest.raises(MalformedMessage):
        run_blocking(inbox.open(SimpleNamespace(subject=subject + "x" * taken, data=encoded)))


@seeded
@given(st.integers(250, 262), st.lists(st.text('[]{}"\\', max_size=4), min_size=1, max_size=3), st.booleans())
def test_depth_is_counted_by_structure_and_never_by_what_strings_hold(depth, texts, objects):
    value = texts
    for level in range(depth - 1):
        value = {texts[level % len(texts)]: value} if objects else [texts[-1], value]
    with pytest.raises(MalformedMessage) if depth > 256 else contextlib.nullcontext():
        check_depth(msgspec.json.encode(value))


@seeded
@given(st.text(max_size=8) | st.text("%.*> A2", max_size=4))
def test_any_text_is_one_literal_token_that_gives_it_back(text):
    word = token(text)
    assert word and word.isascii() and word.isprintable() and not set(word) & set(" .*>")
    assert text_of(word) == text


@seeded
@given(st.lists(st.sampled_from(["a", "b_1"]) | st.integers(0, 2), max_size=4), VALUES)
def test_a_reference_follows_its_path_and_never_reads_a_result_as_a_reference(path, leaf):
    value = leaf
    for part in reversed(path):
        value = {part: value} if isinstance(part, str) else [*"-" * part, value]
    text = "".join(f".{part}" if isinstance(part, str) else f"[{part}]" for part in path)
    results = {"step": value}.__getitem__
    assert roots(template := {"deep": [f"${{step{text}}}"]}) == ["step"]
    assert resolve(template, results) == {"deep": [leaf]}
    if isinstance(leaf, str):
        assert resolve(f"<${{step{text}}}>", results) == f"<{leaf}>"
    with pytest.raises(BadReference):
        resolve(f"${{step{text}.missing}}", results)
