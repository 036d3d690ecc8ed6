import functools
import math
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Generic, Literal, NotRequired, TypedDict, TypeVar

import pytest
from pydantic import BaseModel, Field, field_validator
from typing_extensions import Doc

from planbus import App, Context, SyncContext
from planbus.hosting.app import definition_of
from planbus_schemas.errors import BadInput
from support.calls import invoke, tool_of

T = TypeVar("T")


class Box(TypedDict, Generic[T]):
    item: T


class Colour(Enum):
    RED = "red"


class Person(BaseModel):
    name: str = Field(alias="fullName")

    @field_validator("name")
    @classmethod
    def capitalised(cls, name):
        if not name:
            raise ValueError("a name is needed")
        return name.title()


class Tree(TypedDict):
    label: str
    children: NotRequired[list["Tree"]]


@dataclass
class Garden:
    tree: Tree


def taking(annotation, seen):
    def take(x: annotation):
        seen.append(x)

    return take


@pytest.mark.parametrize(
    ("annotation", "given", "received"),
    [
        (int, 2.0, 2),
        (int, 10**30, 10**30),
        (float, 2, 2.0),
        (int | str, "5", "5"),
        (Colour, "red", Colour.RED),
        (Literal["a", "b"], "b", "b"),
        (datetime, "2026-01-02T03:04:05Z", datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)),
        (Path, "a/b", Path("a/b")),
        (Decimal, "1.10", Decimal("1.10")),
        (tuple[int, str], [1, "a"], (1, "a")),
        (set[int], [1, 2], {1, 2}),
        (dict[int, str], {"1": "a"}, {1: "a"}),
        (Person, {"fullName": "ada"}, Person(fullName="Ada")),
        (list["Colour"], ["red"], [Colour.RED]),
        (Tree, {"label": "a", "children": [{"label": "b"}]}, {"label": "a", "children": [{"label": "b"}]}),
        (Box[Colour], {"item": "red"}, {"item": Colour.RED}),
        (Garden, {"tree": {"label": "a"}}, Garden({"label": "a"})),
    ],
)
def test_an_argument_arrives_as_its_annotation_says(annotation, given, received):
    seen = []
    invoke(taking(annotation, seen), {"x": given})
    assert seen == [received]
    assert type(seen[0]) is type(received)


@pytest.mark.parametrize(
    ("annotation", "given"),
    [
        (int, "5"),
        (int, 2.5),
        (int, True),
        (bool, 1),
        (bool, "true"),
        (str, 5),
        (float, "1.5"),
        (list[int], ["1"]),
        (Colour, "blue"),
        (datetime, "soon"),
        (Annotated[int, Field(gt=0)], 0),
        (Person, {"fullName": ""}),
        (Tree, {"label": "a", "children": [{}]}),
    ],
)
def test_an_argument_of_another_type_never_reaches_the_tool(annotation, given):
    seen = []
    result = invoke(taking(annotation, seen), {"x": given})
    assert (result.failure.code, result.took_effect, seen) == ("invalid_arguments", "no", [])
    assert result.failure.message.startswith("x")


def test_a_tool_stays_callable_and_needs_no_annotations():
    app = App()

    @app.tool
    def add(a, b=1):
        """Add two things."""
        return a + b

    spec = definition_of(app).tools["add"].spec
    assert add(2) == 3
    assert (spec.description, spec.effect, spec.idempotent) == ("Add two things.", "irreversible", False)
    assert invoke(definition_of(app).tools["add"], {"a": "x", "b": "y"}).value == "xy"
    assert invoke(definition_of(app).tools["add"], {"a": 1, "c": 1}).failure.code == "invalid_arguments"


def test_string_annotations_find_local_classes():
    @dataclass
    class Inner:
        n: "int"

    @dataclass
    class Outer:
        inner: "Inner"

    app = App()

    @app.tool
    def double(outer: "Outer", ctx: "SyncContext") -> "Outer":
        return Outer(Inner(outer.inner.n * 2))

    assert invoke(definition_of(app).tools["double"], {"outer": {"inner": {"n": 2}}}).value == {
        "inner": {"n": 4}
    }


def test_parameters_may_have_any_name_or_an_alias():
    def odd(json, _id, model_config, schema, p0, größe, from_: Annotated[int, Field(alias="from")]):
        return [json, _id, model_config, schema, p0, größe, from_]

    names = ["json", "_id", "model_config", "schema", "p0", "größe", "from"]
    assert invoke(odd, {name: n for n, name in enumerate(names)}).value == list(range(7))


def test_a_mutable_default_is_not_shared_between_calls():
    def grow(items: list[int] = []):  # noqa: B006
        items.append(1)
        return items

    tool = tool_of(grow)
    assert [invoke(tool).value, invoke(tool).value] == [[1], [1]]


@pytest.mark.filterwarnings("error")
def test_defaults_come_from_field_and_need_not_be_json():
    unset = object()

    def find(n: int = Field(3, description="How many"), most: float = math.inf, mark=unset):
        return [n, most == math.inf, mark is unset]

    properties = tool_of(find).spec.args["properties"]
    assert {name: each["default"] for name, each in properties.items() if "default" in each} == {"n": 3}
    assert properties["n"]["description"] == "How many"
    assert invoke(find).value == [3, True, True]


def test_what_a_partial_fixes_is_out_of_a_plans_reach():
    def read(name: str, root: str):
        """Read a file."""
        return f"{root}/{name}"

    app = App()
    app.tool(functools.partial(read, root="safe"))
    tool = definition_of(app).tools["read"]
    assert tool.spec.description == "Read a file."
    assert invoke(tool, {"name": "a"}).value == "safe/a"
    assert invoke(tool, {"name": "a", "root": "other"}).failure.code == "invalid_arguments"


def test_decorated_functions_methods_and_callable_objects_are_tools():
    def logged(fn):
        @functools.wraps(fn)
        def wrapper(*args, **kwargs):
            return fn(*args, **kwargs)

        return wrapper

    class Shop:
        @logged
        async def price(self, colour: "Colour", ctx: Context) -> str:
            return f"{colour.value} {ctx.idempotency_key}"

        async def __call__(self, colour: "Colour") -> str:
            return colour.name

    @functools.cache
    def cached(colour: "Colour") -> str:
        return colour.value

    values = [invoke(fn, {"colour": "red"}).value for fn in (Shop().price, Shop(), cached)]
    assert values == ["red key", "RED", "red"]


class Opaque:
    def method(self): ...


def starred(*names): ...
def wrong_context(ctx: Context): ...
def bare_context(ctx): ...
def opaque_argument(x: Opaque): ...
def opaque_result() -> Opaque: ...
def lookahead(x: Annotated[str, Field(pattern="(?=a)")]): ...
def generator():
    yield


@pytest.mark.parametrize(
    ("fn", "options", "words"),
    [
        (starred, {}, "passes arguments by name"),
        (wrong_context, {}, "as SyncContext, not Context"),
        (bare_context, {}, "ctx: SyncContext"),
        (opaque_argument, {}, "Opaque"),
        (opaque_result, {}, "gives no JSON Schema"),
        (lookahead, {}, "gives no JSON Schema"),
        (generator, {}, "Return a list"),
        (Opaque.method, {}, "Register a bound one"),
        (lambda a: a, {"settle": lambda b: b}, 'takes "b", which the tool does not'),
    ],
)
def test_a_bad_definition_fails_at_once_with_its_place(fn, options, words):
    with pytest.raises(BadInput, match=r'calls\.py, line \d+: tool "it" ') as caught:
        tool_of(fn, **options)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"effect": "reads"},
        {"timeout": 0},
        {"timeout": True},
        {"timeout": math.nan},
        {"idempotent": "no"},
        {"isolated": "no"},
        {"settle": "check"},
        {"requires": [print]},
        {"name": "a b"},
    ],
)
def test_a_bad_option_is_refused_and_quoted(options):
    with pytest.raises(BadInput) as caught:
        tool_of(lambda: None, **options)
    assert repr(*options.values()) in str(caught.value)


def test_two_tools_cannot_share_a_name():
    app = App()
    app.tool(name="a")(lambda: 1)
    with pytest.raises(BadInput, match='two tools named "a"'):
        app.tool(name="a")(lambda: 2)


def test_text_in_an_annotation_is_the_description():
    class Trip(BaseModel):
        days: Annotated[int, "nights away"] = Field(1, alias="n")

    class Bag(TypedDict):
        kilos: NotRequired[Annotated[int, "its weight"]]

    @dataclass
    class Seat:
        row: Annotated[int, Doc("from the front")]

    def book(
        city: Annotated[str, "an IATA code"],
        via: Annotated[str, "a stop"] | None,
        note: Annotated[str, "loses", Field(description="wins")],
        trip: Annotated[Trip, "the trip"],
        bag: Bag,
        seat: Seat,
    ) -> Annotated[str, "a booking number"]: ...

    def described(schema):
        return {
            name: each["description"] for name, each in schema["properties"].items() if "description" in each
        }

    spec = tool_of(book).spec
    assert described(spec.args) == {
        "city": "an IATA code",
        "via": "a stop",
        "note": "wins",
        "trip": "the trip",
    }
    assert {name: described(each) for name, each in spec.args["$defs"].items()} == {
        "Trip": {"n": "nights away"},
        "Bag": {"kilos": "its weight"},
        "Seat": {"row": "from the front"},
    }
    assert spec.result["description"] == "a booking number"
