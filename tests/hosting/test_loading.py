import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import pytest

from planbus import App
from planbus.hosting.app import definition_of
from planbus.hosting.lifespan import lifespan_context
from planbus.hosting.loading import load_app
from planbus_schemas.errors import BadInput

HEAD = "from planbus import App\napp = App('mine')\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__file__", "")).startswith(str(tmp_path)):
            del sys.modules[name]


def load(source, name="shop.py", pick=""):
    Path(name).write_bytes(source if isinstance(source, bytes) else source.encode())
    return load_app(name + pick)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (HEAD + "def f(:\n", r"shop.py, line 3: SyntaxError"),
        (HEAD + "import no_such_thing\n", r"shop.py, line 3: ModuleNotFoundError.*Install it"),
        (HEAD + "import sys\nsys.exit(0)\n", r"shop.py, line 4: it exits.*__main__"),
        (HEAD + "1 / 0\n", r"shop.py, line 3: ZeroDivisionError"),
        (HEAD + "@app.tool(effect='r')\ndef f(): ...\n", r"shop.py, line 3: 'r' is not an effect"),
        (HEAD + "@app.tool\ndef f(*a): ...\n", r'^\S*shop.py, line 3: tool "f" has the variadic'),
        (HEAD + "@app.tool\ndef f(a: 'Gone'): ...\n", r"shop.py, line 3: .*'Gone' is not defined"),
        ("x = 1\n", "defines no App"),
        ("from planbus import App\na, b = App('a'), App('b')\n", r"several apps \(a, b\).*shop.py:a"),
        (HEAD.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_broken_file_is_explained(source, message):
    with pytest.raises(BadInput, match=message):
        load(source)


@pytest.mark.parametrize("target", ["gone.py", "gone", "gone.app", "some/where"])
def test_a_missing_app_is_called_missing(target):
    with pytest.raises(BadInput, match="There is no app file"):
        load_app(target)


def test_one_of_several_apps_is_picked_by_name():
    assert load("from planbus import App\na, b = App('a'), App('b')\n", pick=":b").name == "b"


def test_a_bom_and_crlf_are_read():
    assert load(b"\xef\xbb\xbf" + HEAD.replace("\n", "\r\n").encode()).name == "mine"


@pytest.mark.parametrize("name", ["json", "test", "colorsys", "my app-2"])
def test_a_file_may_have_any_name_and_hides_no_standard_module(name, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    source = HEAD + "import json, colorsys\njson.dumps(colorsys.ONE_THIRD)\n"
    assert load(source, f"{name}.py").name == "mine"


def test_siblings_are_importable_and_see_the_same_app(monkeypatch):
    monkeypatch.delitem(sys.modules, "shop", raising=False)
    Path("shop_tools.py").write_text("from shop import app\n@app.tool\ndef buy(): ...\n")
    assert list(definition_of(load(HEAD + "import shop_tools\n")).tools) == ["buy"]


def test_a_fault_in_a_sibling_names_the_sibling():
    Path("shop_tools.py").write_text("\n1 / 0\n")
    with pytest.raises(BadInput, match=r"shop_tools.py, line 2"):
        load(HEAD + "import shop_tools\n")


def test_postponed_annotations_may_name_classes_defined_further_down():
    app = load(
        f"from __future__ import annotations\n{HEAD}"
        "import dataclasses, pydantic, typing\n"
        "class Order(pydantic.BaseModel):\n    item: Item\n"
        "@app.tool\ndef buy(order: Order): ...\n"
        "@app.tool\ndef sell(row: Row) -> Item: ...\n"
        "@dataclasses.dataclass\nclass Item:\n    n: int\n"
        "class Row(typing.TypedDict):\n    a: Item\n    b: typing.NotRequired[int]\n"
    )
    assert definition_of(app).tools["buy"].spec.args["$defs"]["Item"]["required"] == ["n"]
    assert definition_of(app).tools["sell"].spec.args["$defs"]["Row"]["required"] == ["a"]


def lifespans(events):
    def plain():
        yield "deps"
        events.append("closed")

    async def awaited(app):
        yield "deps" if isinstance(app, App) else None
        events.append("closed")

    class Manager:
        async def __aenter__(self):
            return "deps"

        async def __aexit__(self, *_):
            events.append("closed")

    factory = contextmanager(plain)
    return [plain, awaited, factory, factory(), asynccontextmanager(awaited), Manager, Manager()]


@pytest.mark.parametrize("form", range(len(lifespans([]))))
async def test_a_lifespan_of_any_form_is_entered_and_left(form):
    events = []
    async with lifespan_context(definition_of(App(lifespan=lifespans(events)[form]))) as deps:
        events.append(deps)
    assert events == ["deps", "closed"]


async def test_a_lifespan_may_simply_return_its_value():
    async def make():
        return {"a": 1}

    for lifespan in (make, lambda: {"a": 1}):
        async with lifespan_context(definition_of(App(lifespan=lifespan))) as deps:
            assert deps == {"a": 1}


async def test_a_lifespan_that_fails_or_is_none_is_explained():
    with pytest.raises(BadInput, match="A lifespan is a function"):
        App(lifespan={"db": 1})
    with pytest.raises(BadInput, match=r"lifespan .* ZeroDivisionError.*test_loading.py"):
        async with lifespan_context(definition_of(App(lifespan=lambda: 1 / 0))):
            pass
