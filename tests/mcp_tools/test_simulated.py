from planbus.testing import simulate
from support.fake_mcp import READ, FakeServer, takes, tool

FIND = tool(
    "find",
    READ,
    inputSchema=takes(title={"type": "string"}, page={"type": "integer", "default": 1}),
    outputSchema=takes(id={"type": "string"}),
)


def calling(name, **args):
    return {"steps": [{"id": "a", "tool": f"s.{name}", "args": args}], "answer": "${a}"}


def test_a_stub_gets_the_tools_arguments_by_name_and_is_held_to_its_output_schema(tmp_path):
    app, plan = FakeServer(tmp_path, FIND).app, calling("find", title="milk")
    run = simulate(app, plan=plan, stubs={"s.find": lambda title, page: {"id": f"{title}-{page}"}})
    assert run.answer == {"id": "milk-1"}
    assert simulate(app, plan=plan, stubs={"s.find": {"id": 7}}).steps["a"].error.code == "invalid_result"


def test_a_simulation_that_waits_takes_no_tool_from_the_next(tmp_path):
    app = FakeServer(tmp_path, tool("send")).app
    with (
        simulate(app, plan=calling("send", n=1)) as first,
        simulate(app, plan=calling("send", n=2)) as second,
    ):
        assert (first.approve().answer, second.approve().answer) == ({"n": 1}, {"n": 2})
