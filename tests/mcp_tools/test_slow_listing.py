import asyncio
import threading

from planbus.hosting.app import definition_of
from planbus.hosting.loading import specs_of
from planbus.mcp.tool_specs import parse_tool
from support.fake_mcp import FakeServer, tool


async def test_the_loop_goes_on_while_a_tool_is_compiled(tmp_path, monkeypatch):
    loop = asyncio.get_running_loop()

    def once_the_loop_has_turned(*args):
        loop.call_soon_threadsafe((turned := threading.Event()).set)
        assert turned.wait(10)
        return parse_tool(*args)

    monkeypatch.setattr("planbus.mcp.tools.parse_tool", once_the_loop_has_turned)
    app = definition_of(FakeServer(tmp_path, tool("a")).app)
    assert [spec.name for spec in await specs_of(app)] == ["s.a"]
