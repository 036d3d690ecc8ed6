import msgspec

from planbus.plans.diff import Change, PlanDiff, StepChange, diff, diff_lines
from planbus_schemas.plans import Plan, Step


def test_order_makes_no_difference():
    a, b = Step("a", "t"), Step("b", "t", after=["x", "y"])
    found = diff(Plan([a, b]), Plan([Step("b", "t", after=["y", "x"]), a]))
    assert not found
    assert diff_lines(found) == []


def test_changes_are_found_down_to_single_values():
    old = Plan([Step("a", "t", {"to": ["x", "y"], "n": 1, "gone": None}), Step("b", "t")], goal="old")
    changed = Step("a", "t", {"to": ["w", "x", "y"], "n": True}, optional=True)
    found = diff(old, Plan([changed, Step("c", "u", {"x": "\x1b"})], goal="new", answer="${c}"))
    assert diff_lines(found) == [
        '~ goal: "old" → "new"',
        '+ answer: "${c}"',
        "- step b: t",
        '+ step c: u {"x": "\\u001b"}',
        "~ step a",
        '    + args.to[0]: "w"',
        "    ~ args.n: 1 → true",
        "    - args.gone: null",
        "    + optional: true",
    ]
    assert msgspec.json.decode(msgspec.json.encode(found), type=PlanDiff) == found


def test_a_late_difference_in_long_text_is_shown():
    old, new = "x" * 500 + "old", "x" * 500 + "new"
    found = diff(Plan([Step("a", "t", why=old)]), Plan([Step("a", "t", why=new)]))
    assert found.changed == [StepChange("a", [Change("why", "changed", old, new)])]
    assert 'old" → ' in diff_lines(found)[1]
