import hashlib

import pytest

from planbus.common.json_values import check_json, digest, same
from planbus.common.text import preview, suggest
from planbus_schemas.plans import Action, Step


@pytest.mark.parametrize("padding", [0, 100])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (float("nan"), "is nan"),
        (float("-inf"), "is -inf"),
        ({1: 2}, "has the key 1"),
        ({"\ud800": 2}, "keys must be valid text"),
        ((1,), "type tuple"),
        (b"x", "type bytes"),
        ("\udc80", "lone surrogate"),
        pytest.param(10**5000, "too long", id="huge"),
    ],
)
def test_what_is_not_json_is_named_with_its_path(value, expected, padding):
    reason = check_json({"rows": [0.5] * padding + [value]}, nesting=8)
    assert reason.startswith(f"rows[{padding}] ")
    assert expected in reason


def test_plain_json_passes():
    assert check_json({"é": [None, 1.5, "null", True, 10**30] * 20, "b": {}}, nesting=2) is None


def test_depth_is_bounded_and_a_cycle_is_called_one():
    assert check_json([[[1]]], nesting=3) is None
    assert "limits.nesting" in check_json([[[[]]]], nesting=3)
    loop = {"a": []}
    loop["a"] += [loop, loop]
    assert "a[0] contains itself" in check_json(loop, nesting=64)
    assert "contains itself" in check_json(loop, nesting=10**6)


def test_a_digest_is_that_of_canonical_json():
    assert digest({"b": [True], "a": "é"}) == hashlib.sha256('{"a":"é","b":[true]}'.encode()).hexdigest()[:32]


def test_true_is_not_one_at_any_depth():
    def step(value):
        return Step("a", "t", undo=Action(tool="t", args={"x": [value]}))

    assert same({"a": 1, "b": 2}, {"b": 2.0, "a": 1})
    assert same(step(1), step(1.0))
    assert not same(step(1), step(True))
    assert not same(0, False)


def test_a_preview_is_one_short_printable_line():
    loop = []
    loop.append(loop)
    assert preview({"a": [1, None]}) == '{"a": [1, null]}'
    assert preview(loop, 10) == "[[[[[[[[[…"
    assert len(preview(["x" * 10**6] * 10**5)) == 120
    assert preview("\n\x9b\u202e\ud800") == '"\\n\\u009b\\u202e\\ud800"'


def test_only_a_near_option_is_suggested():
    assert (
        suggest("send_pgae", [f"tool{n}" for n in range(500)] + ["send_page"]) == ' Did you mean "send_page"?'
    )
    assert suggest("PATH", ["path"]) == ' Did you mean "path"?'
    assert suggest("zebra", ["path"]) == ""
