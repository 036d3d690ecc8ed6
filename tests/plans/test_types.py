"""References against the schemas of what produces them and what takes them."""

from typing import Annotated, Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, create_model

from planbus.common.jsonschema.validate import fits
from planbus.plans.context import ValidationContext
from planbus.plans.references import BadReference, resolve
from planbus.plans.validate import validate
from planbus_schemas.plans import Action, Plan, Step
from planbus_schemas.tools import ToolSpec


class Tree(BaseModel):
    name: str
    size: Annotated[int, Field(ge=0)] = 0
    children: list["Tree"] = []
    parent: "Tree | None" = None


class Loose(BaseModel):
    model_config = ConfigDict(extra="allow")
    n: int


class Numbered(BaseModel):
    name: int


def problems(result, template, wanted=Any, **producer):
    if not isinstance(result, dict):
        result = TypeAdapter(result).json_schema()
    if isinstance(wanted, dict):
        args = {"properties": {"x": wanted}}
    else:
        args = create_model("Args", x=(wanted, ...)).model_json_schema()
    tools = [
        ToolSpec(name="make", result=result),
        ToolSpec(name="count", result={"type": "integer"}),
        ToolSpec(name="take", args=args),
    ]
    each = "${a}" if "${item" in str(template) else None
    plan = Plan([Step("a", "make", **producer), Step("b", "take", {"x": template}, for_each=each)])
    return validate(plan, ValidationContext("default", {tool.pool: tool for tool in tools}))


DRAFT_7_PAIR = {"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"type": "string"}]}


@pytest.mark.parametrize(
    ("result", "template", "wanted"),
    [
        (Tree, "${a.children[0].parent.children[-1].name}", str),
        (Tree, "${a}", Tree | None),
        (float, "${a}", int),
        (int, "${a}", float),
        (str | None, "${a}", str),
        (str, "${a}", Literal["x"]),
        (int, "n=${a}", str),
        (Any, "${a.b[3].c}", int),
        (Loose, "${a.other}", str),
        (dict[str, int], '${a["any key"]}', int),
        (tuple[str, int], "${a[-1]}", int),
        (list[Tree], "${item.size}", int),
        (list[str], "${a}", list[int]),
        (str, {"name": "${a}", "children": [{"name": "$${x}"}]}, Tree | None),
        ({"properties": {"n": {}}, "allOf": [{"properties": {"m": {}}}]}, "${a.m}", int),
        ({"properties": {"n": {}}, "patternProperties": {"^m": {}}}, "${a.m}", int),
        ({"anyOf": [{"$ref": "#"}, {"type": "string"}]}, "${a.m}", int),
        ({"type": "not usable"}, "${a.m}", int),
        (DRAFT_7_PAIR, "${a[1]}", int),
    ],
)
def test_what_could_fit_is_accepted(result, template, wanted):
    assert problems(result, template, wanted) == []


@pytest.mark.parametrize(
    ("result", "template", "wanted", "expected"),
    [
        (Tree, "${a.children[0].parent.nmae}", Any, 'Did you mean "name"?'),
        (Tree, "${a.children.name}", Any, "use for_each"),
        (Tree, "${a.size}", str, "is an integer, but must be text"),
        (Tree, "${a}", Loose, 'has no field "n", which is required'),
        (Tree, "${a}", Numbered, 'has text in the field "name", which must be an integer'),
        (bool, "${a}", int, "is a boolean"),
        (int, "n=${a}", int, "one whole reference"),
        (Literal["x"], "${a}", Literal["y", "z"], 'one of "y", "z"'),
        (dict[str, int], "${a.key}", str, "is an integer"),
        (tuple[str, int], "${a[2]}", Any, "no item [2]"),
        (tuple[str, int], "${a[0]}", int, "is text"),
        (list[Tree] | None, "${item.nmae}", Any, 'Did you mean "name"?'),
        (list[str], "${a}", Annotated[list[int], Field(min_length=1)], "each item text"),
        (str, {"name": "${a}", "size": -1}, Tree | None, "args.x.size: -1 is less than the minimum of 0"),
        (str, {"name": "${a}", "children": [{}]}, Tree, "args.x.children[0].name is missing"),
        (str, ["${a}", "2"], tuple[str, int], "args.x[1] must be an integer"),
        (str, ["${a}"], tuple[str, int], "at least 2"),
        (DRAFT_7_PAIR, "${a[0]}", int, "is text"),
    ],
)
def test_what_can_never_fit_is_rejected(result, template, wanted, expected):
    (problem,) = problems(result, template, wanted)
    assert expected in problem.message


def test_a_result_takes_its_shape_from_the_whole_step():
    assert problems(str, "${a}", int, fallbacks=[Action(tool="count")]) == []
    assert problems(str, "${a}", int | None, optional=True) == []
    assert problems(Tree, "${a[0].name}", str, for_each=[1]) == []
    assert "is a list" in problems(str, "${a}", str, for_each=[1])[0].message
    assert "each item text" in problems(str, "${a}", list[int], for_each=[1])[0].message


keys = st.sampled_from("pq")
values = st.recursive(
    st.sampled_from([None, True, 1, 2.0, 0.5, "s"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner),
    max_leaves=4,
)


def schema_for(draw, value):
    """One of the many schemas that the value fits."""
    match draw(st.integers(0, 7)):
        case 0:
            return {"enum": [draw(values), value]}
        case 1:
            return {"anyOf": [schema_for(draw, draw(values)), schema_for(draw, value)]}
        case 2:
            return {"allOf": [schema_for(draw, value), schema_for(draw, value)]}
    if isinstance(value, dict):
        properties = {key: schema_for(draw, member) for key, member in value.items()}
        more = {"required": list(value), "additionalProperties": False} if draw(st.booleans()) else {}
        return {"type": "object", "properties": properties, **more}
    if isinstance(value, list):
        members = [schema_for(draw, member) for member in value] or [False]
        items = draw(
            st.sampled_from([{"prefixItems": members, "items": False}, {"items": {"anyOf": members}}])
        )
        return {"type": "array", "minItems": draw(st.integers(0, len(value))), **items}
    types = ("null", "boolean", "integer", "number", "string")
    return {"type": draw(st.sampled_from([name for name in types if fits({"type": name}, value)]))}


@settings(derandomize=True, max_examples=300)
@given(st.data(), values, st.lists(st.sampled_from([".p", ".q", "[0]", "[1]", "[-1]"]), max_size=2))
@pytest.mark.slow
def test_a_plan_that_some_result_lets_run_is_never_rejected(data, value, path):
    template = ["${a}", {"p": "${a" + "".join(path) + "}"}]
    try:
        argument = resolve(template, lambda root: value)
    except BadReference:
        template, argument = "${a}", value
    result, wanted = schema_for(data.draw, value), schema_for(data.draw, argument)
    assert fits(result, value) and fits(wanted, argument)
    assert problems(result, template, wanted) == []
