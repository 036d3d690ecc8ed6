from decimal import Decimal
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import AfterValidator, AliasChoices, BaseModel, Field, SecretStr

from planbus import App
from planbus.hosting.app import definition_of
from planbus.policy.files import load_grant
from planbus.policy.grant import Grant
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Returned
from support.calls import invoke, outcome_of, serving, tool_of

CONFINED = {"paths": {"path": ["workspace"]}}
DROP = {"pattern": "DROP(?! VIEW)"}
AT_MOST_900 = {"args": {"properties": {"usd": {"maximum": 900}}}}


def granted(fn, entry, args):
    result = invoke(fn, args, grant=Grant({"tools": {"it": entry}}))
    assert isinstance(result, Returned) or (result.failure.code, result.took_effect) == ("not_granted", "no")
    return isinstance(result, Returned)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("workspace/sub/deep", "workspace2", "outside/deep"):
        Path(folder).mkdir(parents=True)
    for file in ("workspace/a", "workspace2/a", "outside/a"):
        Path(file).write_text(file)
    links = {
        "workspace/to_file": "outside/a",
        "workspace/to_folder": "outside/deep",
        "workspace/dangling": "outside/new",
        "workspace/within": "workspace/a",
        "workspace/down": "workspace/sub/deep",
        "workspace/loop": "workspace/loop",
        "outside/inward": "workspace/a",
    }
    for link, target in links.items():
        Path(link).symlink_to(tmp_path / target)
    return tmp_path


INSIDE = ["", "/", "/a", "/new/file", "/sub/../a", "/within", "/a b$"]
OUTSIDE = [
    *("/..", "/../outside/a", "2/a", "/to_file", "/to_folder", "/to_folder/", "/to_folder/new"),
    *("/to_folder/../a", "/dangling", "/new/../to_file", "/down/../../outside/a", "/loop/a"),
    *("/../outside/inward", "/a\0", "/$PLANBUS_HOME"),
]


@pytest.mark.parametrize("annotation", [str, Path])
def test_a_path_is_confined_to_its_folders(files, annotation):
    def touch(path: annotation): ...

    tool = tool_of(touch)
    for root in ("workspace", "./workspace", str(files / "workspace")):
        passed = [end for end in INSIDE + OUTSIDE if granted(tool, CONFINED, {"path": root + end})]
        assert passed == INSIDE
    others = ["", ".", "outside/inward", str(files / "outside/a"), "~/a", f"file://{files}/outside/a"]
    assert [path for path in others if granted(tool, CONFINED, {"path": path})] == []


def test_every_path_in_a_list_or_a_nested_argument_is_confined(files):
    def edit(path, edits): ...

    entry = {"paths": {"path": [files / "workspace"], "edits.file": ["workspace"]}}
    good, bad = "workspace/a", "outside/a"
    assert granted(edit, entry, {"path": [good, [good]], "edits": [{"file": good}]})
    assert not granted(edit, entry, {"path": [good, [bad]], "edits": []})
    assert not granted(edit, entry, {"path": good, "edits": [{"file": good}, {"file": bad}]})
    assert not granted(edit, entry, {"path": good, "edits": [{}]})
    assert not granted(edit, entry, {"path": {"a": bad}, "edits": []})


def test_a_default_is_bound_like_a_given_value(files):
    def book(usd: int = 1000, path: str = "outside/a"): ...

    def lazily(usd: int = Field(default_factory=lambda: 1000)): ...

    assert not granted(book, AT_MOST_900, {})
    assert not granted(book, CONFINED, {})
    assert not granted(lazily, AT_MOST_900, {})
    assert granted(book, AT_MOST_900 | CONFINED, {"usd": 900, "path": "workspace/a"})


@pytest.mark.parametrize(
    ("annotation", "within", "beyond"),
    [
        (Decimal, "20.50", "5000"),
        (Decimal, 900, "9e9"),
        (int | str, 5, "all of it"),
        (int | None, 5, None),
        (int | list[int], 5, [5000]),
        (Annotated[int, AfterValidator(abs)], -5, -5000),
    ],
)
def test_no_other_form_of_a_value_slips_under_a_bound(annotation, within, beyond):
    def book(usd: annotation): ...

    assert granted(book, AT_MOST_900, {"usd": within})
    assert not granted(book, AT_MOST_900, {"usd": beyond})


def test_the_grant_sees_what_aliases_and_validators_make_of_a_value(files):
    class Order(BaseModel):
        usd: int = Field(1, validation_alias=AliasChoices("usd", "dollars"))
        code: SecretStr = SecretStr("ok")

    def book(order: Order): ...

    def touch(path: Annotated[str, AfterValidator(lambda path: path.replace("\\", "/"))]): ...

    bound = {"properties": {"usd": {"maximum": 900}, "code": {"const": "ok"}}}
    entry = {"args": {"properties": {"order": bound}}}
    assert granted(book, entry, {"order": {"dollars": 5}})
    assert not granted(book, entry, {"order": {"dollars": 5000}})
    assert not granted(touch, CONFINED, {"path": "workspace/..\\outside\\a"})


def test_a_bound_on_an_argument_that_no_tool_has_is_refused():
    spec = tool_of(lambda used: None).spec
    with pytest.raises(BadInput, match=r'argument "usd".*Did you mean "used"'):
        Grant({"tools": {"it": AT_MOST_900}}).inspect([spec])
    assert "matches no tool" in Grant({"tools": {"other": {}}}).inspect([spec])[0]


def test_a_bound_on_a_nested_field_that_no_tool_has_is_refused():
    class Edit(BaseModel):
        file: str

    def edit(edits: list[Edit] | None, extras: dict): ...

    def inspect(entry):
        return Grant({"tools": {"it": entry}}).inspect([tool_of(edit).spec])

    assert inspect({"paths": {"edits.file": ["."], "extras.any.thing": ["."]}}) == []
    with pytest.raises(BadInput, match=r'"edits.fil".*Did you mean "file"'):
        inspect({"args": {"properties": {"edits": {"items": {"properties": {"fil": {"const": "a"}}}}}}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tool: {}", 'there is no key "tool". Did you mean "tools"?'),
        ("tools: [a]", "tools: should be a mapping"),
        ("tools:", "tools: this key has no value"),
        ("tools: {a: {path: {}}}", 'tools.a: there is no key "path". Did you mean "paths"?'),
        ("tools: {a: {paths: {p: here}}}", "tools.a.paths.p: should be a list"),
        ("tools: {a: {paths: {p: []}}}", "tools.a.paths.p: should have at least one"),
        ("tools: {a: {paths: {p: ['']}}}", "tools.a.paths.p[0]: should have some text"),
        ("tools: {a: {args: {properties: {n: {maximun: 1}}}}}", 'Did you mean "maximum"?'),
        ("tools: {a: {args: {n: {maximum: 1}}}}", '{"properties": {"n"'),
    ],
)
def test_a_faulty_grant_names_the_file_the_place_and_the_fix(tmp_path, text, message):
    (file := tmp_path / "grant.yaml").write_text(text)
    with pytest.raises(BadInput, match=r"grant\.yaml") as caught:
        load_grant(file)
    assert message in str(caught.value)


async def test_an_executor_serves_its_grant_and_another_may_serve_the_rest(nats, files, monkeypatch):
    app = App()
    for name in ("search_flights", "cancel"):
        app.tool(name=name)(lambda: "done")
    app.tool(name="book")(lambda usd: usd)
    app.tool(name="fs.read")(lambda path: Path(path).read_text())
    (grant := files / "grant.yaml").write_text(
        "tools:\n"
        "  search_flights: {}\n"
        "  book: {args: {properties: {usd: {maximum: 900}}}}\n"
        '  "fs.*": {paths: {path: [./workspace]}}\n'
    )
    monkeypatch.chdir("outside")
    async with serving(app, grant=grant) as client:
        assert (await outcome_of(client, "search_flights")).answer == "done"
        assert (await outcome_of(client, "book", {"usd": 900})).answer == 900
        assert (await outcome_of(client, "fs.read", {"path": "../workspace/a"})).answer == "workspace/a"
        for call in [("cancel",), ("book", {"usd": 901}), ("fs.read", {"path": "../workspace/to_file"})]:
            assert (await outcome_of(client, *call)).error.code == "not_granted"
        async with app.serve(grant={"tools": {"cancel": {}}}, router=False):
            assert (await outcome_of(client, "cancel")).answer == "done"


@pytest.mark.parametrize("bound", [{"not": DROP}, {"if": DROP, "then": False}, {"oneOf": [DROP, True]}])
def test_a_grant_that_cannot_be_evaluated_refuses_the_call_and_says_why(bound):
    def query(sql: str): ...

    grant = Grant({"tools": {"it": {"args": {"properties": {"sql": bound}}}}})
    result = invoke(query, {"sql": "INSERT 1; " * 110_000}, grant=grant)
    assert (result.failure.code, result.took_effect) == ("not_granted", "no")
    assert "cannot be checked, as the pattern at properties.sql" in result.failure.message


def test_a_grant_checks_formats():
    def ping(host: str): ...

    entry = {"args": {"properties": {"host": {"format": "ipv4"}}}}
    assert [granted(ping, entry, {"host": host}) for host in ("10.0.0.1", "example.com")] == [True, False]


def test_a_bound_is_not_lost_to_a_typo():
    def book(usd: int): ...

    (app := App()).tool(book)
    specs = [definition_of(app).tools["book"].spec]
    with pytest.raises(BadInput, match=r'"boko" matches no tool\. Did you mean "book"'):
        Grant({"tools": {"*": {}, "boko": AT_MOST_900}}).inspect(specs)
    assert len(Grant({"tools": {"*": {}, "book[s]": AT_MOST_900}}).inspect(specs)) == 1
    with pytest.raises(BadInput, match='no such tool has an argument "uds"'):
        Grant({"tools": {"book": {"args": {"allOf": [{"properties": {"uds": {"maximum": 9}}}]}}}}).inspect(
            specs
        )


@pytest.mark.parametrize(
    "data",
    [
        {"tools": {"*": {}, "book\u200b": AT_MOST_900}},
        {"tools": {"it": {"paths": {"path": ["my\xa0files"]}}}},
        {"tools": {"it": {"args": {"properties": {"env": {"not": {"const": "\ufeffprod"}}}}}}},
        {"tools": {}, "world": {"write": ["stock/*\t"]}},
    ],
)
def test_an_invisible_character_in_a_grant_is_refused(data):
    with pytest.raises(BadInput, match="cannot be seen"):
        Grant(data)
