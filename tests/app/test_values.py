"""What one tool returns reaches a tool with the same annotation equal, or a step fails and says why."""

import dataclasses
import math
import random
import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from enum import Enum, IntFlag, StrEnum
from fractions import Fraction
from ipaddress import IPv6Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import pydantic
import pytest
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    AwareDatetime,
    Base64Bytes,
    Base64Str,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    Json,
    PrivateAttr,
    Secret,
    SecretBytes,
    SecretStr,
    SerializeAsAny,
    computed_field,
    create_model,
)
from typing_extensions import TypedDict

from planbus import Answer, App, SyncContext
from planbus.plans.marks import has_marks
from planbus.testing import simulate, sync_context
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Failed
from support.calls import invoke, one_step, tool_of

OSLO = ZoneInfo("Europe/Oslo")
MORNING = datetime(2026, 3, 28, 9, tzinfo=OSLO)
OFFSET = "2026-03-28T09:00:00+01:00"
PNG = b"\x89PNG\xff"
SECRETS = (SecretStr, SecretBytes, Secret)


class Colour(Enum):
    RED = "red"
    TWO = 2


class Size(StrEnum):
    S = "s"


class Rights(IntFlag):
    READ = 1
    WRITE = 2


class Summer(tzinfo):
    """A zone with rules and no name, like those of dateutil."""

    def utcoffset(self, when):
        return when and timedelta(hours=1 + (3 < when.month < 11))

    def dst(self, when):
        return None


def giver(annotation, value):
    def give() -> annotation:
        return value

    return tool_of(give)


class Pair:
    """Two tools with one annotation. Each method gives what the second receives, or the failure."""

    def __init__(self, annotation):
        def give() -> annotation:
            return self._value

        def take(x: annotation):
            self._value = x

        self._give, self._take = tool_of(give), tool_of(take)

    def receive(self, data):
        result = invoke(self._take, {"x": data})
        return result if isinstance(result, Failed) else self._value

    def carry(self, value):
        self._value = value
        result = invoke(self._give)
        return result if isinstance(result, Failed) else self.receive(result.value)


def receive(annotation, data):
    return Pair(annotation).receive(data)


def carry(annotation, value):
    return Pair(annotation).carry(value)


def essence(value):
    """All that a tool can see of a value. Written apart from the product's own comparison."""
    if isinstance(value, np.generic):
        return essence(value.item())
    if isinstance(value, SECRETS):
        return "secret", essence(value.get_secret_value())
    if isinstance(value, pydantic.RootModel):
        return type(value), essence(value.root)
    if isinstance(value, BaseModel):
        return type(value), essence(dict(value))
    if dataclasses.is_dataclass(value):
        return type(value), essence(vars(value))
    if isinstance(value, dict):
        return dict, frozenset((essence(key), essence(each)) for key, each in value.items())
    if isinstance(value, set | frozenset):
        return set, frozenset(map(essence, value))
    if isinstance(value, list | tuple | deque):
        return type(value), tuple(map(essence, value))
    if isinstance(value, datetime):
        # The same time of day, half a year on, shows the zone's rules.
        return value.isoformat(), (value + timedelta(days=183)).isoformat()
    if isinstance(value, time):
        return value.isoformat(), isinstance(value.tzinfo, ZoneInfo)
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        return "text or number", value
    return type(value), str(value)


class Kind(NamedTuple):
    annotation: Any
    make: Callable[[random.Random], Any]
    #: Every value has to arrive. Others may be refused.
    sure: bool = True
    hashable: bool = True


def among(annotation, *values, sure=True):
    return Kind(annotation, lambda rng: rng.choice(values), sure)


TEXT = among(str, "", "1", "null", "${a}", "größe\x00😀", '{"base64": ""}', "2026-03-28T09:00+01:00[CET]")
ZONED = among(
    datetime,
    MORNING,
    datetime(2026, 10, 25, 2, 30, tzinfo=OSLO),
    datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=OSLO),
    datetime(2026, 3, 29, 2, 30, tzinfo=OSLO),
    datetime(1880, 1, 1, tzinfo=ZoneInfo("America/New_York")),
    datetime(2026, 1, 1, 0, 0, 0, 1, tzinfo=ZoneInfo("Europe/London")),
    datetime(2026, 1, 1, tzinfo=ZoneInfo("UTC")),
    datetime(2026, 1, 1, tzinfo=timezone(timedelta(hours=-3, minutes=-30))),
)
KEYS = [
    TEXT,
    ZONED,
    among(int, 0, -1, 2**53 + 1, -(10**40), np.int64(3), np.uint8(255)),
    among(bool, True, False, np.bool_(True)),
    among(float, 0.1, -0.0, 1e308, 5e-324, 2.0, np.float32(0.1), np.float64(2.5)),
    among(Decimal, Decimal("1.10"), Decimal("1E+30"), Decimal("0." + "3" * 40)),
    among(date, date.min, date(2026, 2, 28)),
    among(UUID, UUID(int=7)),
    among(Size, Size.S),
    among(Path, Path("a/b"), Path("/")),
]
LEAVES = [
    *KEYS,
    among(None, None),
    among(bytes, b"", b"ab", PNG, "ü".encode(), b'{"base64": "AA=="}'),
    among(Annotated[bytes, Field(max_length=5)], b"ab", PNG),
    among(Base64Bytes, PNG, b"abcd", b"", sure=False),
    among(Base64Str, "hello", "YWJj", sure=False),
    among(SecretStr, SecretStr("made-up"), SecretStr("")),
    among(SecretBytes, SecretBytes(b"made-up"), SecretBytes(PNG)),
    among(Secret[date], Secret[date](date(2026, 1, 2))),
    among(datetime, datetime(2026, 1, 1), datetime(2026, 1, 1, tzinfo=UTC)),
    among(AwareDatetime, MORNING),
    among(time, time(9), time(9, 1, 2, 3, tzinfo=UTC)),
    among(timedelta, timedelta(days=400, microseconds=1), timedelta(seconds=-1.5)),
    among(Colour, *Colour),
    among(Rights, Rights.READ),
    among(Literal["a", 1, None], "a", 1, None),
    among(Fraction, Fraction(1, 3)),
    among(Annotated[int, AfterValidator(lambda n: n * 2)], 0, 2, sure=False),
    among(complex, 1 + 2j),
    among(IPv6Address, IPv6Address("::1")),
    among(HttpUrl, HttpUrl("https://example.com/a?b=c")),
]
# These do not fit their annotations, or have no JSON form. In a union they might stand for another choice.
MISFITS = [
    among(float, math.nan, math.inf, np.float32("nan"), 2**53 + 1, sure=False),
    among(Decimal, Decimal("NaN"), Decimal("Infinity"), sure=False),
    among(int, 10**5000, np.timedelta64(1, "ns"), sure=False),
    among(str, "\ud800", sure=False),
    among(Rights, Rights.READ | Rights.WRITE, sure=False),
    among(date, datetime(2026, 1, 1, 12), sure=False),
    among(time, time(9, tzinfo=OSLO), sure=False),
    among(datetime, MORNING.replace(tzinfo=Summer()), sure=False),
    among(datetime, MORNING.replace(tzinfo=timezone(timedelta(seconds=61))), sure=False),
    among(Json[str], "a", '"a"', sure=False),
]


def several(rng, kind):
    return [kind.make(rng) for _ in range(rng.randint(0, 3))]


def holding(make_class, build=lambda cls, value: cls(a=value), *, sure=True):
    def wrap(rng, inner):
        cls = make_class(inner.annotation)
        return Kind(cls, lambda rng: build(cls, inner.make(rng)), sure and inner.sure, hashable=False)

    return wrap


def model(field=..., *, sure=True, **config):
    def make_class(annotation):
        # With a default, a field that is not found would be reset without a word.
        return create_model("Model", __config__=ConfigDict(**config), a=(annotation | None, field))

    def optional(annotation):
        return make_class(Annotated[annotation, None])

    return holding(optional, lambda cls, value: cls.model_construct(a=value), sure=sure)


def collection(annotate, build):
    def wrap(rng, inner):
        return Kind(annotate(inner.annotation), lambda rng: build(several(rng, inner)), inner.sure, False)

    return wrap


def as_set(rng, inner):
    cls = rng.choice([set, frozenset])
    return collection(lambda it: cls[it], cls)(rng, inner) if inner.hashable else inner


def as_mapping(rng, inner):
    key, cls = (
        rng.choice([*KEYS, *KEYS, *[kind_of(rng, 1, LEAVES)] * 5]),
        rng.choice([dict, dict, OrderedDict]),
    )
    if not key.hashable or "Secret" in str(key.annotation):
        return inner

    def make(rng):
        return cls({each: inner.make(rng) for each in several(rng, key)})

    return Kind(cls[key.annotation, inner.annotation], make, inner.sure and key in KEYS, hashable=False)


def as_pair(rng, inner):
    other = rng.choice(LEAVES)
    annotation = tuple[inner.annotation, other.annotation]
    sure = inner.sure and other.sure
    return Kind(annotation, lambda rng: (inner.make(rng), other.make(rng)), sure, inner.hashable)


def as_union(rng, inner):
    choices = rng.sample([inner, kind_of(rng, 1, LEAVES)], 2)
    annotation = Annotated[choices[0].annotation, None] | Annotated[choices[1].annotation, None]
    return Kind(
        annotation, lambda rng: rng.choice(choices).make(rng), False, all(c.hashable for c in choices)
    )


WRAPPERS = [
    as_set,
    as_mapping,
    as_mapping,
    as_pair,
    as_union,
    as_union,
    collection(lambda it: list[it], list),
    collection(lambda it: tuple[it, ...], tuple),
    collection(lambda it: deque[it], deque),
    collection(lambda it: Sequence[it], list),
    holding(lambda it: dataclasses.make_dataclass("Data", [("a", it)])),
    holding(lambda it: TypedDict("Typed", {"a": it})),
    holding(lambda it: NamedTuple("Named", [("a", it)])),
    holding(lambda it: pydantic.RootModel[it], lambda cls, value: cls.model_construct(value), sure=False),
    model(),
    model(strict=True),
    model(Field(None, alias="A")),
    model(Field(None, serialization_alias="A")),
    model(Field(serialization_alias="A"), extra="forbid"),
    model(Field(None, validation_alias="A"), extra="allow"),
    model(Field(None, validation_alias=AliasChoices("B", "C"), serialization_alias="C")),
    model(Field(None, validation_alias=AliasPath("b", 0))),
    model(Field(None), alias_generator=pydantic.AliasGenerator(serialization_alias=str.upper)),
    model(Field(None, exclude=True), sure=False),
    model(ser_json_bytes="base64", sure=False),
    model(ser_json_bytes="hex", val_json_bytes="hex", ser_json_timedelta="float", sure=False),
]


def kind_of(rng, depth, leaves=(*LEAVES, *MISFITS)):
    if depth == 0:
        return rng.choice(leaves)
    wrap = rng.choice(WRAPPERS)
    return wrap(rng, kind_of(rng, rng.randrange(depth), LEAVES if wrap is as_union else leaves))


def check(kind, rng, story, tries=3):
    pair = Pair(kind.annotation)
    for _ in range(tries):
        value = kind.make(rng)
        got = pair.carry(value)
        if isinstance(got, Failed):
            assert not kind.sure, f"{story}: {kind.annotation} was refused: {got.failure.message}"
            assert got.failure.code in ("invalid_result", "invalid_arguments"), story
            assert "cannot be read" not in got.failure.message, story
            assert "made-up" not in got.failure.message or got.failure.code == "invalid_arguments", story
        else:
            assert essence(got) == essence(value), (
                f"{story}: {value!r} arrived as {got!r} in {kind.annotation}"
            )


@pytest.mark.parametrize("batch", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 16))])
def test_any_value_arrives_equal_or_is_refused(batch):
    for seed in range(batch * 60, batch * 60 + 60):
        rng = random.Random(seed)
        check(kind_of(rng, 3), rng, f"seed {seed}")


def test_every_simple_type_arrives_equal_or_is_refused():
    for seed, kind in enumerate([*LEAVES, *MISFITS]):
        check(kind, random.Random(seed), f"seed {seed}", 8)


class Transfer(BaseModel):
    dry_run: bool = Field(False, serialization_alias="dryRun")


class Login(BaseModel):
    password: SecretStr
    since: datetime = MORNING


class Order(BaseModel):
    items: int

    @computed_field
    @property
    def total(self) -> int:
        return self.items * 10


class Rush(Order):
    by: str


class Draft(BaseModel):
    note: str = Field("", exclude=True)
    _checked: bool = False
    _lock: Any = PrivateAttr(default_factory=threading.Lock)


def checked_draft():
    draft = Draft()
    draft._checked = True
    return draft


class Row(TypedDict):
    id: int


class Node(BaseModel):
    at: datetime
    children: list["Node"] = []


@dataclasses.dataclass
class Tally:
    count: int
    more: Iterable[int] = ()


class Reading(msgspec.Struct):
    at: datetime
    raw: Any = None


@pytest.mark.parametrize(
    ("annotation", "value", "data"),
    [
        (Transfer, Transfer(dry_run=True), {"dryRun": True}),
        (Order, Order(items=2), {"items": 2, "total": 20}),
        (Draft, Draft(), {}),
        (bytes, PNG, {"base64": "iVBOR/8="}),
        (Base64Bytes, PNG, "iVBOR/8="),
        (Base64Bytes, b"YWJj", "WVdKag=="),
        (Base64Str, "hello", "aGVsbG8="),
        (SecretStr, SecretStr("made-up"), "made-up"),
        (SecretStr, "made-up", "made-up"),
        (
            Login,
            {"password": SecretStr("p"), "since": MORNING.astimezone(UTC)},
            {"password": "p", "since": "2026-03-28T08:00:00Z"},
        ),
        (datetime, MORNING, "2026-03-28T09:00:00+01:00[Europe/Oslo]"),
        (datetime, datetime(2026, 1, 1, tzinfo=ZoneInfo("UTC")), "2026-01-01T00:00:00Z"),
        (int, np.array([1, 2]).sum(), 3),
        (list[float], np.array([0.5, 2]), [0.5, 2]),
        (Tally, Tally(np.int32(2), [1]), {"count": 2, "more": [1]}),
        (Sequence[int], (1, 2), [1, 2]),
        (Order | str, {"items": 2}, {"items": 2, "total": 20}),
        (dict[str, int], Counter("aa"), {"a": 2}),
        (
            dict,
            {"n": np.int8(1), "on": date(2026, 1, 2), "row": (1,)},
            {"n": 1, "on": "2026-01-02", "row": [1]},
        ),
        (Any, {Size.S: np.bool_(True)}, {"s": True}),
        (dict, {"at": MORNING}, {"at": OFFSET}),
        (Any, [MORNING, Node(at=MORNING)], [OFFSET, {"at": OFFSET, "children": []}]),
        (tuple[datetime, Any], (MORNING, MORNING), [f"{OFFSET}[Europe/Oslo]", OFFSET]),
        (tuple[datetime, dict], [MORNING, {"at": MORNING}], [f"{OFFSET}[Europe/Oslo]", {"at": OFFSET}]),
        (Any, Draft(note="left out"), {}),
        (Any, Reading(MORNING, np.int8(1)), {"at": OFFSET, "raw": 1}),
    ],
)
def test_the_json_form_of_a_result(annotation, value, data):
    assert invoke(giver(annotation, value)).value == data


@pytest.mark.parametrize(
    ("annotation", "value", "words"),
    [
        (Order, Rush(items=1, by="air"), "it is of type Rush and would arrive as Order"),
        (list[Draft], [Draft(note="x")], "[0].note would arrive with another value"),
        (Draft, checked_draft(), "_checked would arrive with another value"),
        (Order | dict, {"items": 1, "by": "air"}, "of type dict and would arrive as Order"),
        (Transfer, {"dry": True}, "has no key that is a field of Transfer"),
        (Row, {"id": 1, "name": "a"}, "name would be lost"),
        (str | date, date(2026, 1, 2), "of type date and would arrive as str"),
        (list[int] | tuple[int, ...], (1,), "of type tuple and would arrive as list"),
        (dict[int | str, int], {1: 1}, "a key of type int"),
        (dict, {404: 1}, "a key of type int"),
        (dict, {"codes": {404: 1}}, "a key of type int"),
        (Any, [{404: 1}], "a key of type int"),
        (float, 2**53 + 1, "another value"),
        (set[float], {2**53 + 1}, "an item of type int"),
        (Annotated[str, AfterValidator(str.lower)], "A", "another value"),
        (datetime, MORNING.replace(tzinfo=Summer()), "would lose its time zone"),
        (Tally, Tally(1, iter([1])), "more is of type list_iterator"),
        (Any, np.datetime64(1, "ns"), "datetime64"),
        (Any, Reading(MORNING, b"a"), "bytes"),
        (Any, Login(password="made-up"), "nothing marks as secret"),
        (dict, {"key": SecretStr("made-up")}, "nothing marks as secret"),
        (tuple[SecretStr, Any], (SecretStr("a"), Login(password="made-up")), "nothing marks as secret"),
        (list[Any], [1, math.nan], "nan"),
        (str, SecretStr("made-up"), "Declare it as SecretStr"),
        (tuple[SecretStr, str], [SecretStr("a"), SecretStr("made-up")], "Declare it as SecretStr"),
        (int, SecretStr("made-up"), "valid integer"),
    ],
)
def test_a_result_that_would_change_is_refused_with_the_place_and_no_secret(annotation, value, words):
    failure = invoke(giver(annotation, value)).failure
    assert failure.code == "invalid_result"
    assert words in failure.message
    assert "made-up" not in failure.message


class Shop(BaseModel, use_enum_values=True, extra="allow"):
    colour: Colour = Colour.RED
    _id: UUID = PrivateAttr(default_factory=uuid4)
    _seen: list[int] = PrivateAttr(default_factory=list)

    @computed_field
    @property
    def open(self) -> bool:
        return True


class Site(BaseModel):
    url: HttpUrl = "https://example.com"


def test_defaults_that_pydantic_has_not_validated_arrive_as_their_types():
    assert carry(Shop, Shop()).colour == "red"
    assert carry(Site, Site()).url == HttpUrl("https://example.com")
    either = create_model("Either", on=(str | date, date(2026, 1, 2)))
    assert "on is of type date" in carry(either, either()).failure.message


def test_a_computed_field_does_not_come_back_as_an_extra_one():
    assert carry(Shop, Shop(floor=2)).model_extra == {"floor": 2}


def test_a_private_attribute_that_its_factory_would_not_give_is_missed():
    shop = Shop()
    shop._seen.append(1)
    assert "_seen has 1 items" in carry(Shop, shop).failure.message


def test_a_subclass_that_is_written_whole_is_sent_and_not_read_in_part():
    class Basket(BaseModel):
        order: SerializeAsAny[Order]

    class Private(Order):
        pin: SecretStr

    rush = Basket(order=Rush(items=1, by="air"))
    assert invoke(giver(Basket, rush)).value == {"order": {"items": 1, "total": 10, "by": "air"}}
    failure = carry(Basket, rush).failure
    assert (failure.code, 'Order has no field "by"' in failure.message) == ("invalid_arguments", True)
    assert carry(Basket, Basket(order=Order(items=1))) == Basket(order=Order(items=1))
    assert "does not mark" in carry(Basket, Basket(order=Private(items=1, pin="made-up"))).failure.message


def test_a_recursive_model_arrives_whole():
    tree = Node(at=MORNING, children=[Node(at=MORNING)])
    assert essence(carry(Node, tree)) == essence(tree)


def test_the_users_own_classes_dump_and_validate_as_before():
    carry(Login, Login(password="made-up"))
    carry(Transfer, Transfer())
    assert Login(password="made-up").model_dump(mode="json")["password"] == "**********"
    assert not Transfer.model_validate({"dryRun": True}).dry_run


def test_a_result_is_a_copy():
    rows = {"rows": [[1]]}
    for annotation in (Any, dict, dict[str, list[Any]]):
        data = giver(annotation, rows).result.dump(rows, 64)
        assert data == rows
        assert data["rows"][0] is not rows["rows"][0]


@pytest.mark.parametrize(
    ("annotation", "data", "value"),
    [
        (bytes, "iVBOR/8=", b"iVBOR/8="),
        (bytes, '{"base64": "AA=="}', b'{"base64": "AA=="}'),
        (datetime, "2026-03-28T09:00:00+01:00", MORNING.astimezone(timezone(timedelta(hours=1)))),
        (datetime, "2026-03-28T08:00:00Z[Europe/Oslo]", MORNING),
        (datetime, "2026-03-28T09:00[Europe/Oslo]", MORNING),
        (date | datetime, "2026-03-28T00:00:00", datetime(2026, 3, 28)),
        (Transfer, {"dryRun": True}, Transfer(dry_run=True)),
        (Transfer, {"dry_run": True}, Transfer(dry_run=True)),
        (Iterable[int], [1], [1]),
    ],
)
def test_stored_and_written_forms_are_read_as_they_were_meant(annotation, data, value):
    assert essence(receive(annotation, data)) == essence(value)


@pytest.mark.parametrize(
    ("annotation", "data", "words"),
    [
        (datetime, "2026-03-28T09:00:00+05:00[Europe/Oslo]", "offset is not that of its time zone"),
        (datetime, "2026-03-28T09:00:00+01:00[Europe/Olso]", "time zone is not known"),
        (datetime, "2026-03-28T09:00:00+01:00[../Oslo]", "time zone is not known"),
        (datetime, "soon", "x: Input should be a valid datetime"),
        (pydantic.NaiveDatetime, "2026-03-28T09:00:00+01:00[Europe/Oslo]", "should not have timezone"),
        (Transfer, {"dryRun": "true"}, "boolean"),
        (bytes, {"base64": "no!"}, "base64"),
        (Annotated[bytes, Field(max_length=2)], {"base64": "iVBOR/8="}, "at most 2 bytes"),
    ],
)
def test_a_bad_form_is_refused_with_one_reason(annotation, data, words):
    failure = receive(annotation, data).failure
    assert failure.code == "invalid_arguments"
    assert words in failure.message
    assert ";" not in failure.message


@pytest.mark.parametrize("annotation", [SecretStr, SecretBytes, Secret[int], list[Login]])
def test_every_kind_of_secret_is_marked_in_both_schemas(annotation):
    def echo(x: annotation) -> annotation: ...

    spec = tool_of(echo).spec
    assert has_marks(spec.args)
    assert has_marks(spec.result)


@pytest.mark.parametrize("annotation", [Reading, np.int64])
def test_a_type_that_pydantic_cannot_read_is_refused_at_registration(annotation):
    with pytest.raises(BadInput, match="gives no JSON Schema"):
        giver(annotation, None)


def test_secrets_as_keys_are_refused_at_registration():
    with pytest.raises(BadInput, match="keys are secrets"):
        giver(dict[tuple[SecretStr, int], int], None)


class Payment(BaseModel, extra="forbid"):
    cents: int = Field(serialization_alias="Cents")
    receipt: bytes
    due: datetime


PAYMENT = Payment(cents=5, receipt=PNG, due=MORNING)


def paying(seen):
    app = App()

    @app.tool(effect="read")
    def draft() -> Payment:
        return PAYMENT

    @app.tool(effect="read")
    def pay(payment: Payment) -> None:
        seen.append(payment)

    return app


@pytest.mark.parametrize("source", ["${draft}", "${input.payment}", PAYMENT])
def test_a_value_passes_validation_and_the_router_whole(source):
    seen = []
    steps = [{"id": "draft", "tool": "draft"}, {"id": "pay", "tool": "pay", "args": {"payment": source}}]
    run = simulate(
        paying(seen), plan={"steps": steps, "answer": "${draft.Cents}"}, input={"payment": PAYMENT}
    )
    assert run.answer == 5, run.transcript
    assert essence(seen) == essence([PAYMENT])


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (SecretStr("a"), "get_secret_value"),
        (Login(password="a"), "get_secret_value"),
        (Draft(note="a"), "note"),
        ([MORNING.replace(tzinfo=Summer())], "time zone"),
    ],
)
def test_input_answers_and_facts_refuse_what_would_change_or_be_shown(value, words):
    with pytest.raises(BadInput, match=words):
        simulate(paying([]), plan=one_step("draft"), input={"x": value})
    with pytest.raises(BadInput, match=words):
        sync_context(answers=[value])
    with pytest.raises(BadInput, match=words):
        sync_context().world.put("key", value)


@pytest.mark.parametrize("name", ["cents", "Cents"])
def test_a_rule_sees_a_field_under_either_name(name):
    bound = {"payment": {"properties": {"cents": {"minimum": 100}}, "required": ["cents"]}}
    policy = {"rules": [{"tool": "pay", "args": {"properties": bound}, "review": "deny"}]}
    for cents, status in ((5, "succeeded"), (500, "failed")):
        payment = {name: cents, "receipt": "", "due": "2026-01-02T00:00:00Z"}
        assert (
            simulate(paying([]), plan=one_step("pay", {"payment": payment}), policy=policy).status == status
        )


def test_once_and_the_world_keep_secrets_zones_and_numbers():
    ctx: SyncContext = sync_context()
    for _ in range(2):
        login = receive(Login, ctx.once("login", lambda: Login(password="made-up")))
        assert essence(login) == essence(Login(password="made-up"))
    ctx.world.put("seen", [np.int64(2), MORNING])
    assert essence(receive(tuple[int, datetime], ctx.world.get("seen").value)) == essence((2, MORNING))


def test_a_planners_answer_has_times_that_the_standard_library_reads():
    app = App()
    app.planner(lambda state: Answer({"at": MORNING}))
    assert simulate(app, "when").answer == {"at": OFFSET}
