import pytest

from planbus.common.jsonschema.keywords import misspelt_keywords
from planbus.common.jsonschema.validate import (
    SchemaCache,
    fits,
    schema_error,
    violations,
    with_defaults,
)


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "int"}, "integer"),
        ({"minimum": "1"}, "minimum"),
        ({"pattern": "("}, "regex"),
        ({"$ref": "#/nowhere"}, "/nowhere"),
        ('{"type": "string"}', "a schema is an object"),
    ],
)
def test_an_unusable_schema_is_explained_and_nothing_fits_it(schema, expected):
    assert expected in schema_error(schema)
    assert not fits(schema, "x")
    assert "not usable" in violations(schema, "x")[0]


def test_a_reference_to_a_file_is_not_followed(tmp_path):
    target = tmp_path / "schema.json"
    target.write_text('{"type": "string"}')
    assert "only point inside" in schema_error({"$ref": target.as_uri()})


def test_a_violation_names_its_path_and_the_nearest_alternative():
    row = {"anyOf": [{"type": "object", "properties": {"usd": {"maximum": 5}}}, {"type": "null"}]}
    schema = {"properties": {"rows": {"items": row}}}
    assert violations(schema, {"rows": [None, {"usd": 5}]}) == []
    assert violations(schema, {"rows": [{"usd": 6}, 1]}) == [
        "rows[0].usd: 6 is greater than the maximum of 5",
        'rows[1]: 1 is not of type "object" or "null"',
    ]


@pytest.mark.parametrize("count", [10, 10_000])
def test_violations_are_bounded(count):
    found = violations({"items": {"type": "integer"}}, ["x" * 1000] * count)
    assert 1 <= len(found) <= 5
    assert all(len(message) <= 300 and message.endswith('"integer"') for message in found)


def test_defaults_fill_only_what_is_absent_and_are_not_shared():
    schema = {"properties": {"a": {"default": 1}, "b": {"default": []}, "c": {}, "d": True}}
    with_defaults(schema, {})["b"].append(1)
    assert with_defaults(schema, {"a": None}) == {"a": None, "b": []}


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"minitems": 1}, 'Did you mean "minItems"?'),
        ({"properties": {"usd": {"maximun": 1}}}, '"maximun" in properties.usd'),
        ({"anyOf": [{"items": {"max": 1}}]}, 'Did you mean "maximum"?'),
        ({"usd": {"maximum": 5}}, 'write {"properties": {"usd": {"maximum": 5}}}'),
        ({"status": "ok"}, '{"status": {"const": "ok"}}'),
    ],
)
def test_a_keyword_that_would_check_nothing_is_named(schema, expected):
    (message,) = misspelt_keywords(schema)
    assert expected in message


def test_names_and_data_are_not_taken_for_keywords():
    schema = {"x-own": {"a": 1}, "properties": {"usd": {"const": {"b": 1}}}, "$defs": {"c": True}}
    assert misspelt_keywords(schema) == []


def test_the_cache_builds_equal_schemas_once_and_is_bounded():
    built = []
    cache = SchemaCache(lambda schema: built.append(schema) or schema["const"], entries=3)
    assert [cache.get({"const": n}) for n in (1, 1, 2, 3, 1)] == [1, 1, 2, 3, 1]
    assert [schema["const"] for schema in built] == [1, 2, 3, 1]
