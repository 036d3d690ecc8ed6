"""What one tool returns reaches a tool with the same annotation equal, or a step fails and says why."""

import dataclasses
import math
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, timedelta, timezone
from typing import Annotated, Any
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import pydantic
import pytest
from pydantic import (
    AfterValidator,
    Base64Bytes,
    Base64Str,
    BaseModel,
    Field,
    HttpUrl,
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
from planbus.common.jsonschema.marks import has_marks
from planbus.testing import simulate, sync_context
from planbus_schemas.errors import BadInput
from support.calls import invoke, one_step, tool_of
from support.values import (
    MORNING,
    OFFSET,
    PNG,
    Colour,
    Size,
    Summer,
    carry,
    essence,
    giver,
    receive,
)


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
