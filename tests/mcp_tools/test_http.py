"""Against the SDK's own server, in both of its protocols."""

import asyncio
import logging
import re
import socket
from contextlib import asynccontextmanager
from typing import Annotated

import pytest
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.resolve import Elicit, Resolve
from pydantic import BaseModel
from starlette.responses import Response

from planbus import App
from planbus.hosting.app import definition_of
from planbus.hosting.lifespan import lifespan_context
from planbus.hosting.loading import specs_of
from planbus_schemas.errors import BadInput
from support.calls import eventually
from support.fake_mcp import Step
from support.logs import log_everything

TOKEN = "hunter22"


class Person(BaseModel):
    name: str


def who(word: str) -> Elicit[Person]:
    return Elicit(f"{word} whom?", Person)


def greeter():
    server = MCPServer("greeter", log_level="CRITICAL")

    @server.tool()
    async def add(a: int, b: int) -> int:
        return a + b

    @server.tool()
    async def greet(word: str, person: Annotated[Person, Resolve(who)]) -> str:
        return f"{word} {person.name}"

    @server.tool()
    async def grow(ctx: Context) -> None:
        server.add_tool(add, name="plus")
        await ctx.notify_tools_changed()
        if ctx.protocol_version < "2026":
            await ctx.session.send_tool_list_changed()

    return server


class Site:
    def __init__(self, era="modern"):
        self.era, self.refusal, self.port = era, None, 0

    def app(self, token=TOKEN):
        path, kind = ("sse", "sse") if self.era == "sse" else ("mcp", "http")
        url = f"http://127.0.0.1:{self.port}/{path}"
        app = App()
        app.mcp({"s": {"type": kind, "url": url, "headers": {"Authorization": f"Bearer {token}"}}})
        return app

    @asynccontextmanager
    async def up(self):
        inner = greeter().sse_app() if self.era == "sse" else greeter().streamable_http_app()

        async def front(scope, receive, send):
            headers, reply = dict(scope.get("headers", ())), inner
            if scope["type"] == "http" and headers.get(b"authorization") != f"Bearer {TOKEN}".encode():
                reply = Response(status_code=401)
            elif self.era == "legacy" and headers.get(b"mcp-method") == b"server/discover":
                reply = Response(status_code=400)
            elif self.refusal and headers.get(b"mcp-method") == b"tools/call":
                reply = self.refusal
            if self.refusal == "hang" and scope["type"] == "http":
                await asyncio.Event().wait()
            await reply(scope, receive, send)

        with socket.create_server(("127.0.0.1", self.port)) as listener:
            self.port = listener.getsockname()[1]
            config = uvicorn.Config(front, log_config=None, timeout_graceful_shutdown=0.01, ws="none")
            server = uvicorn.Server(config)
            serving = asyncio.create_task(server.serve([listener]))
            await eventually(lambda: server.started)
            try:
                yield
            finally:
                server.should_exit = True
                await serving


@pytest.fixture(autouse=True)
def streams_stay_open(monkeypatch):
    """sse-starlette remembers for the whole process that a server has exited."""
    from sse_starlette.sse import AppStatus

    monkeypatch.setattr(AppStatus, "enable_automatic_graceful_drain", False)


@pytest.mark.parametrize("era", ["modern", "legacy", "sse"])
async def test_calls_and_questions_work_over_http(era):
    async with (site := Site(era)).up(), lifespan_context(definition_of(app := site.app())):
        assert (await Step(app, "s.add", {"a": 1, "b": 2}).call()).value == 3
        steps = [Step(app, "s.greet", {"word": word}, key=word) for word in ("Hi", "Bye")]
        questions = await asyncio.gather(*(step.call() for step in steps))
        assert [each.text.split("\n")[0] for each in questions] == ["Hi whom?", "Bye whom?"]
        assert [(await step.call({"name": "Ann"})).value for step in steps] == ["Hi Ann", "Bye Ann"]
        await Step(app, "s.grow").call()
        await eventually(lambda: "s.plus" in definition_of(app).tools)


@pytest.mark.parametrize("era", ["modern", "sse"])
async def test_no_level_of_logging_shows_a_message_or_an_address(era, monkeypatch, capsys):
    async with (site := Site(era)).up():
        log_everything(monkeypatch)
        async with lifespan_context(definition_of(app := site.app())):
            assert (await Step(app, "s.add", {"a": 987_654_321, "b": 0}).call()).value == 987_654_321
        logging.getLogger("client").debug("Its own line")
    # The server is in this process too.
    lines = [
        line
        for line in capsys.readouterr().err.splitlines()
        if re.search(r"\] (mcp.client|http|client)", line)
    ]
    assert [line.partition("] ")[2] for line in lines] == ["client: Its own line"]


@pytest.mark.parametrize("era", ["modern", "legacy"])
async def test_a_call_that_the_server_never_took_is_safe_to_repeat_once_it_is_back(era, monkeypatch):
    site = Site(era)
    async with (first := site.up()), lifespan_context(definition_of(app := site.app())):
        step = Step(app, "s.greet", {"word": "Hi"})
        if era == "modern":
            # Its state dies with the server.
            await step.call()
        await first.__aexit__(None, None, None)
        with monkeypatch.context() as patch:
            patch.setattr("planbus.mcp.tools._CONNECT_SECONDS", 0.05)
            result = await Step(app, "s.add", {"a": 1, "b": 2}, key="other").call()
        assert (result.failure.code, result.took_effect) == ("retry", "no")
        async with site.up():
            if era == "legacy":
                await step.call()
            assert (await step.call({"name": "Ann"})).value == "Hi Ann"


async def test_a_server_that_hangs_does_not_hold_up_the_exit(monkeypatch):
    monkeypatch.setattr("planbus.mcp.transports._DISCONNECT_SECONDS", 0.05)
    async with (site := Site("legacy")).up():
        async with lifespan_context(definition_of(app := site.app())):
            assert "s.add" in definition_of(app).tools
            site.refusal = "hang"
        assert definition_of(app).tools == {}


async def test_http_errors_are_distinguished():
    async with (site := Site()).up():
        with pytest.raises(BadInput, match=r'HTTP 401.*"headers"'):
            await specs_of(definition_of(site.app("wrong-token")))
        async with lifespan_context(definition_of(app := site.app())):
            for status, code, took_effect in (
                (429, "retry", "no"),
                (403, "tool_error", "no"),
                (502, "crashed", "maybe"),
            ):
                site.refusal = Response(status_code=status, headers={"Retry-After": "7"})
                result = await Step(app, "s.add", {"a": 1, "b": 2}).call()
                assert (result.failure.code, result.took_effect) == (code, took_effect)
                assert result.retry_after == (7 if status == 429 else None)
    with pytest.raises(BadInput, match=f"did not start: 127.0.0.1:{site.port}"):
        await specs_of(definition_of(site.app()))
