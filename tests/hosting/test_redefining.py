"""Running a cell again replaces what it defined, also while the app is served."""

import importlib
import subprocess
import sys
import textwrap

import pytest

import planbus
from planbus import App, BadInput
from planbus.hosting.app import definition_of
from planbus.testing import simulate
from support.services import asked

TOOL = """
@app.tool(effect="read")
def greet() -> str:
    return {!r}
"""
GREET = {"steps": [{"id": "g", "tool": "greet"}], "answer": "${g}"}


class Notebook:
    """As a kernel does it: one namespace, and a file name that follows from the cell's text."""

    def __init__(self):
        self.app = App()
        self.names = {
            "app": self.app,
            **{name: getattr(planbus, name) for name in ("Answer", "Plan", "Step")},
        }

    def __call__(self, cell):
        exec(compile(textwrap.dedent(cell), f"<cell {hash(cell)}>", "exec"), self.names)


@pytest.fixture
def cell():
    return Notebook()


async def outcome(client, *goal, **options):
    return await (await client.submit(*goal, **options)).result(30)


def test_a_later_cell_replaces_a_tool_whether_or_not_it_was_edited(cell):
    for text in "old", "old", "new":
        cell(TOOL.format(text))
    assert simulate(cell.app, plan=GREET).answer == "new"


@pytest.mark.parametrize(
    "twice",
    [
        TOOL.format("a") + TOOL.format("b"),
        "for n in 1, 2: app.tool(name='t')(lambda: n)",
        "for n in 1, 2: app.planner(lambda state: n)",
        "for n in 1, 2: app.declare('k', ttl=n)",
        "for n in 1, 2: app.trigger('t', fact='k', goal='go')",
    ],
)
def test_two_of_one_name_in_one_cell_are_an_error(cell, twice):
    with pytest.raises(BadInput, match=r"two|twice"):
        cell(twice)


def test_a_module_may_be_reloaded_but_not_replace_anothers_tool(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "the_app.py").write_text("import planbus\napp = planbus.App()")
    for name in "first_tools", "other_tools":
        (tmp_path / f"{name}.py").write_text("from the_app import app" + TOOL.format(name))
    try:
        module = importlib.import_module("first_tools")
        (tmp_path / "first_tools.py").write_text("from the_app import app\n\n" + TOOL.format("edited"))
        assert simulate(importlib.reload(module).app, plan=GREET).answer == "edited"
        with pytest.raises(BadInput, match="two tools"):
            importlib.import_module("other_tools")
    finally:
        del sys.modules["the_app"], sys.modules["first_tools"]


def test_a_check_replaces_only_an_earlier_version_of_itself(cell):
    for _ in range(2):
        cell("for n in 1, 2: app.check(lambda plan, n=n: f'lambda {n}')")
    cell("app.check(lambda plan: 'another')")
    for text in "old", "new":
        cell(f"@app.check\ndef named(plan): return {text!r}")
    verdicts = [check(None) for check in definition_of(cell.app).checks]
    assert verdicts == ["lambda 1", "lambda 2", "another", "new"]


def test_imported_checks_that_share_a_name_both_apply(cell):
    for name in "billing", "shipping", "shipping":
        module = {"__name__": name}
        exec(f"def check(plan): return {name!r}", module)
        cell.names[name] = module["check"]
        cell(f"app.check({name})")
    assert [check(None) for check in definition_of(cell.app).checks] == ["billing", "shipping"]


def test_an_agent_replaces_the_earlier_one_and_its_tools(cell):
    pytest.importorskip("pydantic_ai")
    for name in "old", "old", "new":
        cell(f"from pydantic_ai import Agent\ndef {name}(): ...\napp.agent(Agent('test', tools=[{name}]))")
    assert list(definition_of(cell.app).tools) == ["new"]


async def test_the_next_call_has_the_new_code_arguments_and_effect(client, cell):
    cell(TOOL.format("first"))
    async with cell.app.serve():
        # Enough for the router to send it directly.
        for number in range(12):
            cell(TOOL.format(str(number)))
            assert (await outcome(client, plan=GREET)).answer == str(number)
        cell("@app.tool\ndef greet(name: str) -> str: return name")
        run = await client.submit(
            plan=GREET | {"steps": [{"id": "g", "tool": "greet", "args": {"name": "Al"}}]}
        )
        await run.approve((await asked(run))[0])
        assert (await run.result(30)).answer == "Al"


async def test_a_call_under_way_ends_with_its_own_code(client, cell):
    cell("""
        import asyncio
        began, go = asyncio.Event(), asyncio.Event()
        @app.tool(effect="write")
        async def greet() -> str:
            began.set()
            await go.wait()
            return "old"
    """)
    async with cell.app.serve():
        run = await client.submit(plan=GREET)
        await cell.names["began"].wait()
        cell(TOOL.format("new") + "go.set()")
        assert [(await run.result(30)).answer, (await outcome(client, plan=GREET)).answer] == ["old", "new"]


async def test_whatever_is_defined_while_the_app_is_served_is_served(client, cell):
    async with cell.app.serve():
        cell(TOOL.format("hi"))
        for number in 1, 2:
            cell(f"@app.planner\ndef plan(state): return Answer({number})")
            assert (await outcome(client, "go")).answer == number
        cell("@app.check\ndef veto(plan): return 'never'")
        assert "never" in (await outcome(client, plan=GREET)).error.message
        cell("@app.check\ndef veto(plan): return None")
        assert (await outcome(client, plan=GREET)).answer == "hi"

        cell("app.declare('k', schema={'type': 'string'})")
        cell("app.declare('k', schema={'type': 'integer'})")
        with pytest.raises(BadInput, match="schema"):
            await client.world.put("k", "text")
        for key in "old", "k":
            cell(f"app.trigger('t', fact={key!r}, plan={GREET})")
        fact = await client.world.put("k", 1)
        async with client.subscribe(kinds="run_ended") as ended:
            await client.world.put("k", 2)
            assert (await anext(aiter(ended))).run_id.startswith("default:t@")
        assert (await client.run(f"default:t@r{fact.revision}").result(30)).answer == "hi"


@pytest.mark.parametrize(
    "faulty",
    [
        "@app.tool(isolated=True)\ndef greet() -> str: ...",
        "@app.tool\ndef greet(who: 'Missing') -> str: ...",
        "app.trigger('t', fact='k', plan={'steps': [{'id': 'a', 'tool': 'gret'}]})",
    ],
)
async def test_a_faulty_definition_fails_its_cell_and_no_other(client, cell, faulty):
    cell(TOOL.format("old"))
    async with cell.app.serve():
        with pytest.raises(BadInput):
            cell(faulty)
        assert (await outcome(client, plan=GREET)).answer == "old"
        cell(TOOL.format("new"))
        assert (await outcome(client, plan=GREET)).answer == "new"


SESSION = """
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in {!r}:
    shell.run_cell(cell, store_history=True)
"""


@pytest.mark.slow
def test_in_ipython_with_top_level_await(nats, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    ask = f"print('got', (await (await client.submit(plan={GREET})).result(30)).answer)"
    cells = [
        "import contextlib, planbus\napp, stack = planbus.App(), contextlib.AsyncExitStack()",
        TOOL.format("one"),
        TOOL.format("one"),
        "await stack.enter_async_context(app.serve())",
        "client = await stack.enter_async_context(planbus.connect())",
        ask,
        TOOL.format("two") + ask,
        TOOL.format("three").replace("def", "async def") + ask,
        TOOL.format("four") + TOOL.format("five"),
        ask,
        "await stack.aclose()\nprint('got out')",
    ]
    done = subprocess.run([sys.executable, "-c", SESSION.format(cells)], capture_output=True, text=True)
    got = [line.removeprefix("got ") for line in done.stdout.splitlines() if line.startswith("got ")]
    assert got == ["one", "two", "three", "four", "out"], done.stdout + done.stderr
    assert done.stdout.count('has two tools named "greet"') == 1
