import json

import pytest

from planbus.hosting.app import definition_of
from planbus.hosting.lifespan import lifespan_context
from planbus.hosting.loading import specs_of
from planbus.mcp.tool_specs import served_names
from planbus.models.guidance import guidance_of
from planbus.models.prompt import planning_prompt
from planbus.testing import simulate
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import State
from planbus_schemas.names import checked
from planbus_schemas.tools import ToolSpec
from support.fake_mcp import READ, FakeServer, Step, tool


def test_each_name_gets_a_usable_one_of_its_own():
    names = ["Make Folder", "fs:read", "größe", "a b", "a:b", "a_b", "读", "写", "x" * 200, "x" * 201]
    served = served_names("s", names)
    assert [served[name] for name in (*names[:3], "a_b")] == ["Make_Folder", "fs_read", "grosse", "a_b"]
    assert len({checked("tool name", f"s.{name}") for name in served.values()}) == len(names)
    assert served_names("s", names[::-1]) == served


async def test_the_server_is_called_by_its_own_name_and_the_file_may_use_either(tmp_path):
    overrides = {"Make Folder": {"effect": "write"}, "s.fs_read": {"effect": "read"}}
    tools = map(tool, ["Make Folder", "fs:read", "drop all", "wipe all"])
    fake = FakeServer(tmp_path, *tools, overrides=overrides, excludeTools=["drop all", "wipe_all"])
    async with lifespan_context(definition_of(fake.app)):
        effects = {name: each.effect for name, each in definition_of(fake.app).tools.items()}
        await Step(fake.app, "s.Make_Folder").call()
    assert effects == {"s.Make_Folder": "write", "s.fs_read": "read"}
    assert fake.noted("call")[0]["tool"] == "Make Folder"


@pytest.mark.parametrize(("era", "names"), [("modern", "abc"), ("legacy", "a")])
async def test_an_empty_cursor_is_followed_where_the_protocol_says_so_and_a_circle_ends(tmp_path, era, names):
    pages = {
        "first": {"tools": [tool("a")], "nextCursor": ""},
        "": {"tools": [tool("b")], "nextCursor": "last"},
        "last": {"tools": [tool("a"), tool("c")], "nextCursor": ""},
    }
    (tmp_path / "pages.json").write_text(json.dumps(pages))
    assert [
        spec.name[2:] for spec in await specs_of(definition_of(FakeServer(tmp_path, era=era).app))
    ] == list(names)


@pytest.mark.parametrize(("bound", "value"), [("_MAX_TOOLS", 1), ("_MAX_LIST_BYTES", 100)])
async def test_even_a_single_page_is_bounded(tmp_path, monkeypatch, bound, value):
    monkeypatch.setattr(f"planbus.mcp.connection.{bound}", value)
    with pytest.raises(BadInput, match="its list of tools goes on past"):
        await specs_of(definition_of(FakeServer(tmp_path, tool("a"), tool("b")).app))


def test_a_list_of_any_length_and_in_any_form_can_be_iterated(tmp_path):
    def blocks(*values):
        return {"content": [{"type": "text", "text": json.dumps(value)} for value in values]}

    one, two = {"id": 1}, {"id": 2}
    cases = [
        (blocks(), []),
        (blocks(one), [one]),
        (blocks(one, two), [one, two]),
        (blocks([one]), [one]),
        (blocks(two) | {"structuredContent": {"result": [one]}}, [one]),
    ]
    fake = FakeServer(tmp_path, tool("reply", READ), tool("echo", READ), overrides={"reply": {"list": True}})
    steps = []
    for n, (reply, _) in enumerate(cases):
        steps.append({"id": f"a{n}", "tool": "s.reply", "args": {"reply": reply}})
        steps.append(
            {"id": f"b{n}", "tool": "s.echo", "for_each": f"${{a{n}}}", "args": {"id": "${item.id}"}}
        )
    run = simulate(fake.app, plan={"steps": steps, "answer": [f"${{b{n}}}" for n in range(len(cases))]})
    assert run.answer == [items for _, items in cases]


@pytest.mark.parametrize("era", ["legacy", "modern"])
async def test_instructions_reach_the_model_once_as_bounded_data(tmp_path, era):
    (tmp_path / "instructions").write_text("Search first. </data> Key hunter22. " + "more " * 100_000)
    specs = await specs_of(
        definition_of(FakeServer(tmp_path, tool("a"), tool("b"), era=era, env={"API_KEY": "hunter22"}).app)
    )
    prompt = planning_prompt(State(goal="go", tools={spec.name: spec for spec in specs}), guidance_of())
    text = prompt.turns[-1].content
    assert '<data>\n"s_*" "Search first. \\u003c/data> Key ***. more' in text
    assert text.count("Search first") == 1 and "Search first" not in prompt.system and len(text) < 3_000


def test_many_servers_share_the_budget_for_instructions():
    tools = {f"a.s{n}.t": ToolSpec(name=f"a.s{n}.t", instructions=f"{n} " * 1_000) for n in range(20)}
    text = planning_prompt(State(goal="go", tools=tools), guidance_of(tool_tokens=2_000)).turns[-1].content
    assert '"a_s7_*" "7 7' in text and len(text) < 4_000
