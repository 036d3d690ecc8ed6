"""Schemas and patterns that are too costly are refused, and ordinary ones are not."""

import uuid
from typing import Annotated, Any, Literal

import jsonschema_rs
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, TypeAdapter

from planbus.common.jsonschema.keywords import places
from planbus.common.jsonschema.normal_form import forms_of
from planbus.common.jsonschema.patterns import Pattern
from planbus.common.jsonschema.tighten import restriction_matches, tight_violations
from planbus.common.jsonschema.validate import (
    SchemaCache,
    Undecidable,
    evaluate,
    fits,
    schema_error,
    violations,
)
from planbus.plans.context import ValidationContext
from planbus.plans.secrets import Mask
from planbus.plans.validate import validate
from planbus.policy.grant import Grant
from planbus.policy.policy import Policy
from planbus_schemas.errors import BadInput
from planbus_schemas.plans import Plan, Step
from planbus_schemas.tools import ToolSpec
from support.hostile import chain, nested

FAN_OUT = chain(14, lambda next: {"anyOf": [next] * 9}, {"minLength": 5})
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,8}|(?=[\d.]{1,11}0*$)\d{0,8}\.\d{0,2}0*$)"
PASSWORD = r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?!.*\s).{8,64}$"
HOST = r"^([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?\.)+[a-z]{2,63}$"
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
UUID = r"^[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}$"
BASE64 = r"^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
JSON = {
    "anyOf": [
        {"type": ["string", "number", "boolean", "null"]},
        {"type": "array", "items": {"$ref": "#"}},
        {"type": "object", "additionalProperties": {"$ref": "#"}},
    ]
}


class Number(BaseModel):
    op: Literal["number"]
    value: int


class Add(BaseModel):
    left: "Term"
    right: "Term"
    op: Literal["add"]


class Multiply(BaseModel):
    left: "Term"
    right: "Term"
    op: Literal["multiply"]


class Row(BaseModel):
    id: int
    note: str | None = None


Term = Annotated[Number | Add | Multiply, Field(discriminator="op")]
TERM = TypeAdapter(Term).json_schema()
ONE = {"op": "number", "value": 1}


def sum_of(depth, innermost):
    return nested(depth, lambda inner: {"left": inner, "right": ONE, "op": "add"}, innermost)


def each(pattern):
    return {"items": {"pattern": pattern}}


ORDINARY = {
    "json": (JSON, [{"a": [n, "text", {"b": None}]} for n in range(5_000)]),
    "deep json": (JSON, nested(190, lambda inner: [inner], 1)),
    "union tree": (TERM, sum_of(50, ONE)),
    "decimals": (each(DECIMAL), [f"{n}.25" for n in range(3_000)]),
    "passwords": (each(PASSWORD), [f"Secret-{n}x" for n in range(1_000)]),
    "hosts": (each(HOST), [f"node-{n}.eu-west.example.org" for n in range(10_000)]),
    "emails": (each(EMAIL), [f"ann.lee{n}@example.org" for n in range(1_000)]),
    "uuids": (each(UUID), [str(uuid.UUID(int=n)) for n in range(10_000)]),
    "base64": ({"pattern": BASE64}, "QUJD" * 2_000_000),
    "long bound": ({"pattern": "^[^<>]{1,65535}$"}, "a" * 60_000),
    "names": (each(r"^\p{L}{1,50}( \p{L}{1,50})*$"), ["Zoë Müller"] * 100),
    "search": ({"pattern": r"\bDROP\s+TABLE\b"}, "INSERT 1; " * 200_000 + "DROP TABLE a"),
    "look-ahead search": ({"pattern": "DROP(?! VIEW)"}, "INSERT 1; " * 10_000 + "DROP TABLE a"),
    "nowhere": ({"pattern": "^(?!.*DROP).*$"}, "INSERT 1; " * 10_000),
    "ids": ({"uniqueItems": True}, [2**60 + n * 2**22 for n in range(10_000)]),
    "cents": ({"items": {"multipleOf": 0.01, "minimum": 0}}, [n + 0.25 for n in range(10_000)]),
    "choices": ({"items": {"enum": [*map(str, range(5_000)), None]}}, ["4999"] * 10_000),
    "titled choices": ({"oneOf": [{"const": f"zone{n}", "title": "A zone"} for n in range(600)]}, "zone599"),
    "a schema": ({"$ref": "https://json-schema.org/draft/2020-12/schema"}, TERM),
    "bundle": (
        {
            "$id": "https://example.org/a/root.json",
            "items": {"$ref": "../b/leaf.json#/$defs/n"},
            "$defs": {"b": {"$id": "/b/leaf.json", "$defs": {"n": {"$ref": "#m"}, "m": {"$anchor": "m"}}}},
        },
        [1],
    ),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_schema_is_checked_on_a_large_value(name):
    schema, value = ORDINARY[name]
    assert violations(schema, value) == []
    assert tight_violations(schema, value) == []


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        (
            TypeAdapter(list[Row] | None).json_schema(),
            [{"id": n} for n in range(20_000)] + [{"id": 1, "note": 2}],
            '[20000].note: 2 is not of type "string" or "null"',
        ),
        (
            TERM,
            sum_of(11, {"op": "number", "value": "1"}),
            "left." * 11 + 'value: "1" is not of type "integer"',
        ),
        (
            {"anyOf": [{"type": "array", "items": JSON["anyOf"][0], "maxItems": 9}, {"type": "null"}]},
            list(range(9_000)),
            "has more than 9 items",
        ),
        ({"maxItems": 9}, [1] * 1_100_000, 'does not fit {"maxItems": 9}'),
        (each(DECIMAL), ["1.5"] * 5_000 + ["-."], '[5000]: "-." does not match'),
    ],
    ids=["rows", "tree", "length", "huge", "pattern"],
)
def test_the_part_at_fault_is_named_where_the_errors_would_be_too_many(schema, value, expected):
    assert expected in violations(schema, value)[0]


@pytest.mark.parametrize(
    ("pattern", "is_quick"),
    [
        (HOST, True),
        (UUID, True),
        ("[0-9a-f]{40}", True),
        ("a[ab]{20}c", False),
        ("^[ab]*a[ab]{0,200}c", False),
        ("é[éè]{200}c", False),
        ("(?x) a [ab] {20} c # )", False),
    ],
)
def test_a_pattern_is_costly_only_if_its_automaton_is_large(pattern, is_quick):
    assert (Pattern(pattern).steps_per_character < 1) is is_quick


@pytest.mark.parametrize("large", [{"not": {"title": "x" * 2_000_000}}, {"enum": ["x" * 2_000_000, "y"]}])
def test_a_large_keyword_is_not_copied_into_the_error_of_each_item(large):
    assert len(violations({"items": large}, [1] * 900)) == 1


def test_recursion_that_branches_is_decided_without_its_errors():
    twice = {"type": "array", "allOf": [{"items": {"$ref": "#"}}] * 2}
    assert evaluate(twice, nested(60, lambda inner: [inner], []))
    assert not evaluate(twice, nested(60, lambda inner: [inner], 1))


def test_what_is_too_costly_to_check_is_undecidable_for_a_rule_and_refused_by_a_grant():
    bound, args = (
        {"properties": {"ids": {"not": {"uniqueItems": True}}}},
        {"ids": [10**30 + n for n in range(5_000)]},
    )
    with pytest.raises(Undecidable, match=r"properties\.ids\.uniqueItems takes more than"):
        restriction_matches(bound, args)
    grant = Grant({"tools": {"it": {"args": bound}}})
    assert "cannot be checked" in grant.objection(ToolSpec(name="it"), args)


def test_a_costly_bound_is_refused_when_written_and_refuses_its_calls_when_stored():
    with pytest.raises(BadInput, match="would apply to one value"):
        Policy.parse_new({"rules": [{"args": FAN_OUT, "review": "deny"}]})
    with pytest.raises(BadInput, match="would apply to one value"):
        Grant({"tools": {"it": {"args": FAN_OUT}}})
    stored = Grant({"tools": {"it": {"args": FAN_OUT}}}, stored=True)
    assert "would apply to one value" in stored.objection(ToolSpec(name="it"), {})


def test_the_schemas_of_one_policy_are_bounded_together():
    rules = [{"args": {**FAN_OUT, "title": "x" * 10**6}, "review": "deny"}] * 9
    with pytest.raises(BadInput, match="the schemas up to here have more than 40,000 parts"):
        Policy.parse({"rules": rules})


def test_a_grant_is_inspected_against_a_tool_whose_alternatives_multiply():
    spec = ToolSpec(name="it", args=chain(6, lambda next: {"anyOf": [next] * 99}, {"properties": {"a": {}}}))
    assert Grant({"tools": {"it": {"args": {"properties": {"a": {"maximum": 1}}}}}}).inspect([spec]) == []


def test_arguments_under_a_recursive_union_are_validated_in_bounded_work():
    either = [{"type": "array", "items": {"$ref": "#/$defs/d0"}, "minItems": n} for n in (0, 1)]
    args = {"properties": {"x": {"$ref": "#/$defs/d0"}}, "$defs": {"d0": {"anyOf": either}}}
    plan = Plan([Step(id="a", tool="it", args={"x": nested(50, lambda inner: [inner], "${b} and text")})])
    problems = validate(plan, ValidationContext("default", {"default:it": ToolSpec(name="it", args=args)}))
    assert problems[0].kind == "unknown_step"


def test_a_secret_that_references_multiply_is_masked_and_not_built():
    secret = "s3cret" * 200_000
    mask = Mask()
    schema = {"properties": {"key": {"writeOnly": True}}}
    assert mask.learn(schema, {"key": "${input}" * 10_000}, {"input": secret}.__getitem__)
    assert mask.holds(secret)


def test_the_cache_is_bounded_by_what_it_builds():
    built = []
    cache = SchemaCache(lambda schema: built.append(schema["const"]) or 1, size=2_900, weigh=lambda _: 1_000)
    for number in (1, 2, 1, 3, 4, 1):
        cache.get({"const": number})
    assert built == [1, 2, 3, 4, 1]


_KEYWORDS = st.sampled_from(
    [
        *(
            "anyOf",
            "oneOf",
            "allOf",
            "not",
            "if",
            "else",
            "items",
            "prefixItems",
            "contains",
            "enum",
            "const",
        ),
        *("properties", "patternProperties", "additionalProperties", "propertyNames", "dependentSchemas"),
        *(
            "dependentRequired",
            "dependencies",
            "required",
            "$defs",
            "$ref",
            "$id",
            "unevaluatedItems",
            "type",
        ),
        *("pattern", "minimum", "uniqueItems", "a"),
    ]
)
_LEAVES = st.sampled_from([True, False, 1, "a", "#", "#/$defs/a", "^(?!a)", "array", "object", {}])
_ANYTHING: st.SearchStrategy[Any] = st.recursive(
    _LEAVES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYWORDS, inner, max_size=2),
    max_leaves=6,
)


@given(
    st.dictionaries(_KEYWORDS, _ANYTHING, max_size=2),
    st.sampled_from([{}, {"$schema": "http://json-schema.org/draft-07/schema#"}]),
    _ANYTHING,
)
@example({"prefixItems": True}, {"$schema": "http://json-schema.org/draft-07/schema#"}, True)
def test_any_schema_is_refused_or_gets_the_librarys_verdict(keywords, draft, value):
    schema = keywords | draft
    if schema_error(schema) is None:
        verdict = jsonschema_rs.is_valid(schema, value)
        assert fits(schema, value) is verdict
        assert bool(violations(schema, value)) is not verdict
        assert not verdict or any(form.accepts(value) for form in forms_of(schema))
        assert restriction_matches(schema, value) is verdict
        assert next(places(schema))[0] == ()
    assert all(isinstance(message, str) for message in tight_violations(schema, value))
