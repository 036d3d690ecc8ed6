import copy

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from planbus.plans.references import BadReference, dependencies, literal, resolve, roots
from planbus_schemas.plans import Action, Step

VALUES = {
    "a": {"n": 3, "list": [1, {"x": "é"}], "none": None, "odd key}": True, "": 0, "text": "${input}"},
    "input": {"name": "Ada"},
    "item": 7,
    "खोजें-1": {"नाम": "ok"},
}
tricky = st.lists(st.sampled_from([*"${}.[]\"'\\a0- ", "${", "${a", "$${", ".list", "\ud800"])).map("".join)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | tricky,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(tricky, inner, max_size=3),
    max_leaves=8,
)


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("${a.n}", 3),
        ("${a.none}", None),
        ("${input}", {"name": "Ada"}),
        ("${item}", 7),
        ("${a.list[-1].x}", "é"),
        ('${a["odd key}"]}', True),
        ("${a['odd key}']}", True),
        ('${a[""]}', 0),
        ("${खोजें-1.नाम}", "ok"),
        ("${input.name}: ${a.list} ${a.none}", 'Ada: [1,{"x":"é"}] null'),
        ("${a.n}${item}", "37"),
        ("$${a.n} costs $5 {each}", "${a.n} costs $5 {each}"),
        ("${a.text}", "${input}"),
        ("see ${a.text}", "see ${input}"),
        ({"${a}": [{"deep": "${a.n}"}]}, {"${a}": [{"deep": 3}]}),
    ],
)
def test_a_template_resolves_and_is_left_as_it_was(template, value):
    before = copy.deepcopy(template)
    assert resolve(template, VALUES.__getitem__) == value
    assert template == before


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("${a.lsit}", '${a.lsit}: a has no field "lsit". Did you mean "list"? It has "n", "list"'),
        ("${a.list[2]}", "a.list is a list of 2 items"),
        ("${a.list[-3]}", "no item [-3]"),
        ("${a.list.x}", "use for_each"),
        ("${a.none.x}", "a.none is null"),
        ("${a.text[0]}", "no item [0]"),
        ("${a[0]}", "is an object"),
        ("${gone}", 'no value for "gone"'),
        ("${a + b}", "no spaces or operators"),
        ("${a", 'Close it with "}"'),
        ("${}", "$${"),
        ("${a\x1b[2J}", "\\u001b"),
    ],
)
def test_a_bad_reference_says_what_was_there(template, expected):
    with pytest.raises(BadReference) as raised:
        resolve(template, VALUES.__getitem__)
    assert expected in str(raised.value)


def test_roots_are_distinct_and_in_order():
    template = {"x": ["${b.c} ${input.d}", "$${no}", "${bad one}"], "y": "${item}${b}"}
    assert roots(template) == ["b", "input", "item"]


def test_dependencies_come_from_every_part_of_a_step():
    step = Step(
        "me",
        "t",
        args={"x": "${b} ${item} ${input} ${a}"},
        after=["a"],
        for_each=["${c}"],
        fallbacks=[Action(tool="t", args={"x": "${d}"})],
        undo=Action(tool="t", args={"x": "${me.id} ${e}"}),
    )
    assert dependencies(step) == ["a", "b", "c", "d", "e"]


@settings(derandomize=True, max_examples=200)
@given(json_values)
@example("$$${")
@example("$${a}$")
def test_a_literal_resolves_to_itself(value):
    assert resolve(literal(value), {}.__getitem__) == value
    assert roots(literal(value)) == []


@settings(derandomize=True, max_examples=300)
@given(tricky | st.text())
def test_any_text_resolves_or_is_a_printable_bad_reference(text):
    try:
        resolve(text, VALUES.__getitem__)
    except BadReference as error:
        assert str(error).isprintable()
    else:
        assert set(roots(text)) <= VALUES.keys()
