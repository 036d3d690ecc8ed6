"""Against an HTTP server that refuses as the reference server does."""

import asyncio
import gzip
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from planbus import App
from planbus.hosting.app import definition_of
from planbus.hosting.lifespan import lifespan_context
from planbus.hosting.loading import specs_of
from planbus_schemas.errors import BadInput
from support.fake_mcp import Step, tool
from support.model_server import ModelServer, Status

HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "s", "version": "1"}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        method, args = asked["method"], asked.get("params", {}).get("arguments", {})
        if method != "initialize" and self.headers["mcp-session-id"] != self.server.session:
            return self.reply(400, error={"code": -32000, "message": "Bad Request: who are you?"})
        if "refuse" in args:
            return self.reply(400, error={"code": -32000, "message": args["refuse"]})
        self.server.calls += method == "tools/call"
        results = {"initialize": HELLO, "tools/list": {"tools": [tool("pay")]}}
        tool_result = {"content": [{"type": "text", "text": "x" * args.get("size", 1)}]}
        self.reply(200 if "id" in asked else 202, id=asked.get("id"), result=results.get(method, tool_result))

    def reply(self, status, **body):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-encoding", "gzip")
        self.send_header("mcp-session-id", self.server.session)
        self.end_headers()
        self.wfile.write(gzip.compress(json.dumps({"jsonrpc": "2.0", **body}).encode()))

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.session, server.calls = "first", 0
        server.app = app_for(f"http://127.0.0.1:{server.server_port}/mcp")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def app_for(url):
    app = App()
    app.mcp({"s": {"url": url, "headers": {"X-Key": "hunter22"}}})
    return app


async def test_a_session_that_is_lost_with_400_is_opened_again(site):
    async with lifespan_context(definition_of(site.app)):
        site.session = "second"
        for lost in await asyncio.gather(*(Step(site.app, "s.pay", key=key).call() for key in "abcd")):
            assert (lost.failure.code, lost.took_effect) == ("retry", "no")
            assert "who are you?" in lost.failure.message
        assert (await Step(site.app, "s.pay").call()).value == "x"
    assert site.calls == 1


async def test_a_400_for_the_call_alone_fails_it_with_the_server_s_message(site):
    async with lifespan_context(definition_of(site.app)):
        refused = await Step(site.app, "s.pay", {"refuse": "No session at 9 for hunter22"}).call()
    assert (refused.failure.code, refused.took_effect) == ("tool_error", "no")
    assert "HTTP 400 (No session at 9 for ***)" in refused.failure.message


async def test_a_reply_is_bounded_as_it_inflates(site, monkeypatch):
    monkeypatch.setattr("planbus.mcp.transports._MAX_EVENT_BYTES", 1 << 20)
    async with lifespan_context(definition_of(site.app)):
        large = await Step(site.app, "s.pay", {"size": 2 << 20}).call()
        assert "over 1 MiB" in large.failure.message and large.took_effect == "maybe"
        assert (await Step(site.app, "s.pay").call()).value == "x"


async def test_loopback_skips_the_proxy_and_a_failure_behind_it_names_its_variable(site, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ModelServer(then=Status(502)) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.removesuffix("/v1"))
        assert len(await specs_of(definition_of(site.app))) == 1 and proxy.requests == []
        with pytest.raises(BadInput, match=r"HTTP 502.*HTTP_PROXY.*add tools\.test to NO_PROXY"):
            await specs_of(definition_of(app_for("http://tools.test/mcp")))
        monkeypatch.setenv("ALL_PROXY", proxy.url.replace("http", "socks"))
        with pytest.raises(BadInput, match="ALL_PROXY names a kind of proxy"):
            await specs_of(definition_of(app_for("http://tools.test/mcp")))
