import json

from hypothesis import example, given, settings
from hypothesis import strategies as st

from planbus.common.documents import read_document, yaml_text

PIECES = [*"ab \n\n\t\r:#-?|>'\"\\{}[],&*!%@`~$/.1é\x85\xa0\u2028\ufeff", "---", "...", "<<", "null", "1e3"]
TEXT = st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.text(max_size=5)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=8)


@settings(max_examples=40, database=None)
@given(VALUES)
@example({"k" * 2000: {"é" * 600: ["a\n  b\n\n# c\n", "a\n\n", "\U000e0041", "./a", ".5", "a:"]}})
def test_any_value_reads_back_as_it_was(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "written.yaml"
    path.write_text(text := yaml_text({"value": value, "last": value}), encoding="utf-8")
    assert json.dumps(read_document(path, "plan")) == json.dumps({"value": value, "last": value})
    assert text.replace("\n", "").isprintable()


def test_only_what_would_be_misread_is_quoted():
    step = {"tool": "team:find", "args": {"id": "${a.id}", "on": "No", "text": "Hi,\nyou"}, "after": []}
    assert yaml_text({"steps": [step]}) == (
        "steps:\n  - tool: team:find\n    args:\n      id: ${a.id}\n"
        '      "on": "No"\n      text: |-\n        Hi,\n        you\n    after: []\n'
    )
