import json

import pytest

from planbus.common.documents import read_document
from planbus_schemas.errors import BadInput

DATA = {"目標": "café 😀", "steps": [{"tool": "team:search", "why": "a\nb\n"}]}
YAML = "目標: café 😀\nsteps:\n  - <<: {tool: team:search}\n    why: |\n      a\n      b\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
TOWER = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(300))


@pytest.fixture
def read(tmp_path):
    def read(content, name="plan.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_document(path, "plan")

    return read


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_a_file_from_windows_with_any_extension_reads_as_the_clean_file(read, mark):
    as_json = json.dumps(DATA, indent="\t")
    for text, name in [(YAML, "p.YML"), (YAML, "p"), (as_json, "p.JSON"), (as_json, "p.txt")]:
        assert read((mark + text.replace("\n", "\r\n")).encode(), name) == DATA


@pytest.mark.parametrize(
    "text", ["no", "on", "2026-01-02", "12:30", "007", "01.5", "1_000", "1.2.3", "=", "${a}"]
)
def test_what_only_looks_like_another_type_stays_text(read, text):
    assert read(f"a: {text}") == {"a": text}


def test_numbers_booleans_and_nulls_follow_yaml_1_2(read):
    data = read("[0, -12, 1e3, .5, 0x1F, 0o17, True, ~, '1', !!str 2, \"\\ud83d\\ude00\"]")
    assert json.dumps(data) == json.dumps([0, -12, 1000.0, 0.5, 31, 15, True, None, "1", "2", "😀"])


def test_keys_are_their_source_text(read):
    assert list(read("1.10: a\nnull: b\nTrue: c\n.inf: d")) == ["1.10", "null", "True", ".inf"]


def test_merges_give_way_to_own_keys_and_aliases_are_copies(read):
    data = read("a: &a {x: 1, y: [1]}\nb: &b {x: 2, z: 2}\nc: {z: 3, <<: [*a, *b]}\nd: {<<: *a, x: 4}\n---\n")
    assert (data["c"], data["d"]) == ({"x": 1, "y": [1], "z": 3}, {"x": 4, "y": [1]})
    assert data["c"]["y"] is not data["a"]["y"]


@pytest.mark.parametrize(
    ("suffix", "content", "expected"),
    [
        ("yaml", "a: 1\nb: 2\n'a': 3", 'line 3: the key "a" is repeated (first on line 1)'),
        (
            "json",
            '{"a": {"b": "{"},\n"b": 1,\n"\\u0061": 2}',
            'line 3: the key "a" is repeated (first on line 1)',
        ),
        ("yaml", b"a: 1\nb: caf\xe9", "line 2: the byte 0xE9 is not valid UTF-8"),
        ("yaml", "a: 1".encode("utf-16"), "it is UTF-16"),
        ("yaml", "a: .nan", "line 1: .nan is not a number"),
        ("yaml", "a: 1e999", "1e999 is not a number"),
        ("json", '{"a":\n-Infinity}', "line 2: -Infinity is not a number"),
        ("json", "[1e999]", "1e999 is not a number"),
        ("json", "9" * 5000, "is not a number"),
        ("json", '\n["\\ud800"]', 'line 2: "\\ud800" holds half of a surrogate pair'),
        ("json", '{"a": 1,\n}', "no trailing commas"),
        ("yaml", "a: !!python/name:len ''", "the tag !!python/name:len is not supported"),
        ("yaml", "a: !!set {b}", "the tag !!set"),
        ("yaml", "a: &a [*a]", "inside its own anchor"),
        ("yaml", "a: *.log", "put it in quotes"),
        ("yaml", BOMB, "aliases expand"),
        ("yaml", TOWER, "nested more than"),
        ("yaml", "a: " + "[" * 300, "nested more than"),
        ("json", "[" * 100_000, "nested more than"),
        ("yaml", "a: {<<: 1}", "merges mappings only"),
        ("yaml", "a: {{ b }}", "a key must be text"),
        ("yaml", "# nothing\n", "the file is empty"),
        ("json", " \n", "the file is empty"),
        ("yaml", "a: 1\n---\nb: 2", "line 3: a second document"),
        ("yaml", "a:\n\tb: 1", "line 2: YAML does not allow a tab"),
        ("yaml", "a:\n\xa0\xa0b: 1", "line 2: this line is indented with a no-break"),
        ("yaml", "a:\xa01\nb: 2", "no-break space on line 1"),
        ("yaml", "a: 1\nb: {x: ${c.d}}", "line 2: inside {…} or […], YAML cannot read an unquoted reference"),
        ("yaml", "a: [see ${c}]", 'as in "${c}"'),
        ("yaml", "a: note: this", "in quotes"),
        ("yaml", 'a: "C:\\dir"', "single quotes"),
        ("yaml", 'a: "\\UFFFFFFFF"', "not valid YAML"),
        ("yaml", "a: 1\nb: \x1b", 'line 2: the control character "\\u001b"'),
        ("yaml", "```yaml\na: 1\n```", "Markdown fence"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_faulty_file_gets_its_cause_and_line(read, suffix, content, expected):
    with pytest.raises(BadInput, match=f"Cannot read the plan .*plan.{suffix}") as raised:
        read(content, f"plan.{suffix}")
    assert expected in str(raised.value)


def test_a_path_that_is_no_readable_file_is_explained(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate((64 << 20) + 1)
    for name, expected in [(".", "directory"), ("gone", "no such file"), ("huge", "over 64 MiB")]:
        with pytest.raises(BadInput, match=expected):
            read_document(tmp_path / name, "policy")
