import json
from urllib.parse import quote

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planbus.common.text import preview
from planbus.plans.secrets import Mask
from planbus.runs.secrets import mask_of_plan
from planbus_schemas.tools import ToolSpec

SECRET = {"writeOnly": True}
TOOLS = {
    "default:t": ToolSpec(name="t", args={"properties": {"key": SECRET, "password": SECRET, "user": {}}}),
    "default:u": ToolSpec(name="u", args={"properties": {"key": {}}}),
}


def holding(*values):
    mask = Mask()
    mask.add(list(values))
    return mask


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (SECRET, {"any": ["hidden"]}),
        ({"format": "password"}, "hidden"),
        ({"anyOf": [{"type": "null"}, {"$ref": "#/$defs/a~1b"}]}, "hidden"),
        ({"additionalProperties": SECRET, "properties": {"user": {}}}, {"user": "shown", "x": "hidden"}),
        ({"prefixItems": [{}, SECRET]}, ["shown", "hidden", "shown"]),
        ({"items": [{}], "additionalItems": SECRET}, ["shown", "hidden"]),
        ({"$ref": "#"}, {"it": {"it": {"key": "hidden"}}, "other": "shown"}),
    ],
)
def test_a_mark_is_found_at_any_depth_and_covers_nothing_beside_it(schema, value):
    whole = {"properties": {"it": schema, "key": SECRET}, "$defs": {"a/b": SECRET}}
    assert Mask.of(whole, {"it": value}).text("shown, hidden") == "shown, ***"


def test_a_plans_secrets_are_followed_to_inputs_results_and_items():
    steps = [
        {"tool": "t", "args": {"key": "Bearer ${input.a}", "user": "${input.b}"}},
        {"tool": "t", "args": "${login}"},
        {"tool": "t", "args": {"key": "${item.key}"}, "for_each": "${input.rows}"},
        {"tool": "u", "args": {"key": "plain"}, "undo": {"tool": "t", "args": {"key": "undone"}}},
        {"tool": "t", "args": {"key": "${later.key}"}},
        "no step",
    ]
    known = {
        "input": {"a": "aaaa", "b": "bbbb", "rows": [{"key": "cccc", "n": "dddd"}]},
        "login": {"key": 12345},
    }
    mask = mask_of_plan({"steps": steps}, TOOLS, "default", known)
    said = "aaaa bbbb cccc dddd 12345 912345 plain undone Bearer ${later.key}"
    assert mask.text(said) == "*** bbbb *** dddd *** 912345 plain *** Bearer ${later.key}"


@pytest.mark.parametrize(
    "plan",
    [
        {"steps": [{"tool": "misspelt", "args": {"login": [{"password": "${input.a}"}], "user": "bbbb"}}]},
        {"steps": [{"tool": "t", "args": {"pasword": "${input.a}", "usr": "bbbb"}}]},
        {"steps": [{"tool": "t", "arguments": {"password": "aaaa", "user": "bbbb"}}]},
        {"steps": {"a": {"tool": "t", "args": {"password": "aaaa", "user": "bbbb"}}}},
    ],
)
def test_a_slip_in_a_plan_does_not_make_its_secret_public(plan):
    assert mask_of_plan(plan, TOOLS, "default", {"input": {"a": "aaaa"}}).text("aaaa bbbb") == "*** bbbb"


def test_a_preview_reads_only_what_it_shows():
    class Unread(list):
        def __iter__(self):
            raise AssertionError("it was read")

    value = {"pin": 731, "key": "hunter22", "rows": ["x" * 20 + "hunter22"] * 1000, "rest": Unread([1])}
    shown = holding(731, "hunter22").preview(value, 200)
    assert shown.startswith('{"pin":"***","key":"***","rows":["xxx') and len(shown) == 200
    assert "hunt" not in shown


@settings(max_examples=60, derandomize=True)
@given(st.text(st.characters(codec="utf-8"), max_size=90), st.integers(8, 120))
def test_a_secret_is_hidden_however_it_is_escaped_or_cut(middle, limit):
    secret = f"zqjx{middle}zqjx"
    mask = holding(secret)
    forms = (
        secret,
        repr(secret),
        json.dumps(json.dumps(secret)),
        quote(secret, safe=""),
        preview(secret, limit),
    )
    for form in forms:
        assert mask.text(f"<{form}>").strip("<>\"'\\…") == "***"


def test_both_ends_of_what_pydantic_shortens_and_secrets_that_overlap_are_hidden():
    with pytest.raises(pydantic.ValidationError) as caught:
        pydantic.TypeAdapter(int).validate_python(secret := "zqjx" + "-" * 90 + "xvkw")
    assert "input_value='***'" in holding(secret).text(str(caught.value))
    assert holding("abcdef", "defghi").text("abcdefghi, abcdzz") == "***, abcdzz"


def test_a_short_secret_leaves_a_documents_own_numbers_and_names():
    report = {"status": "failed", "attempts": 1, "args": {"pin": 1, "word": "failed", "on": True}}
    hidden = {"status": "failed", "attempts": 1, "args": {"pin": "***", "word": "***", "on": True}}
    assert holding(1, "failed").document(report) == hidden
