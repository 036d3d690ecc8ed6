"""Ordinary schemas whose cost is easily overrated, and the library's habits that the ratings rest on."""

import jsonschema_rs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from planbus.common.jsonschema.subschemas import Graph, tags_in
from planbus.common.jsonschema.tighten import tight_violations
from planbus.common.jsonschema.validate import Undecidable, evaluate, violations


def blocks(kinds):
    union = {"oneOf": [{"$ref": f"#/$defs/k{n}"} for n in range(kinds)]}
    fields = ({"children": {"items": union}, "kind": {"const": f"k{n}"}} for n in range(kinds))
    return union | {"$defs": {f"k{n}": {"properties": each} for n, each in enumerate(fields)}}


def tree(depth, leaf):
    return {"kind": f"k{depth}", "children": [tree(depth - 1, leaf)] * 2} if depth else leaf


def test_a_recursive_discriminated_union_costs_one_alternative():
    assert violations(blocks(30), tree(8, {"kind": "k29"})) == []
    assert '"other" is not' in violations(blocks(30), tree(3, {"kind": "other"}))[0]
    with pytest.raises(Undecidable):
        evaluate(blocks(30), {"children": [{"children": [{}] * 100}] * 100})


_FIELDS = st.sampled_from(
    [{"const": "x"}, {"const": "y"}, {"const": 1}, {"enum": ["x", "y"]}, {}, {"$ref": "#/definitions/x"}]
)


@given(
    st.lists(
        st.tuples(st.dictionaries(st.sampled_from("bz"), _FIELDS), st.booleans()), min_size=2, max_size=5
    ),
    st.sampled_from(["anyOf", "oneOf"]),
    st.dictionaries(st.sampled_from("bz"), st.sampled_from("xy")),
    st.sampled_from([{}, {"$schema": "http://json-schema.org/draft-07/schema#"}]),
)
@pytest.mark.slow
def test_the_library_tries_no_alternative_that_is_left_out_of_the_cost(models, key, value, draft):
    shared, union, tried = {"x": {"const": "x"}}, [], set()
    for n, (fields, by_reference) in enumerate(models):
        shared[f"m{n}"] = {"properties": {"a": {"format": f"f{n}"}, "op": {"const": f"o{n}"}} | fields}
        union.append({"$ref": f"#/definitions/m{n}"} if by_reference else shared[f"m{n}"])
    schema, value = {key: union, "definitions": shared} | draft, {"a": "", "op": "o1"} | value
    formats = {f"f{n}": lambda _, n=n: tried.add(n) or True for n in range(len(models))}
    jsonschema_rs.validator_for(schema, formats=formats, validate_formats=True).is_valid(value)
    (graph := Graph(schema)).build()
    left_out = {each.path[-1] for each, (name, tag) in tags_in(graph).items() if value.get(name, tag) != tag}
    assert not tried & left_out


def test_a_pattern_that_forbids_a_word_reads_a_long_text():
    schema, text = {"pattern": "^((?!secret).)*$"}, "plain words " * 10_000
    assert tight_violations(schema, text) == []
    assert evaluate(schema, text + "secret") is False


def test_a_long_enum_of_integers_may_have_null():
    assert violations({"items": {"enum": [*range(600), None]}}, [599] * 30_000) == []


@pytest.mark.parametrize(
    ("listed", "value"),
    [(list(range(500)), 1.5), ([n + 0.5 for n in range(500)], 1), ([[n] for n in range(500)], [1.5])],
)
def test_an_enum_that_is_compared_as_fractions_counts_for_that(listed, value):
    assert "cannot be checked" in tight_violations({"items": {"not": {"enum": listed}}}, [value] * 20)[0]


def test_content_keywords_are_annotations_wherever_format_is():
    text = {"type": "string", "contentEncoding": "base64", "contentMediaType": "application/json"}
    fields = {"file": text, "contentEncoding": {"const": {"contentEncoding": "gzip"}}}
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "properties": fields}
    assert evaluate(schema, {"file": "!", "contentEncoding": {"contentEncoding": "gzip"}})
    assert evaluate(schema, "!", part=("properties", "file"))
    assert not evaluate(schema, {"contentEncoding": {}})
    assert not evaluate(schema, {"file": "!"}, formats=True)
