"""The proxy here is a scripted server on loopback, which answers 502 and forwards nothing."""

import os
from contextlib import closing

import pytest

from planbus.common.proxies import must_bypass_proxy, proxy_note
from planbus.models.calling import Model
from planbus.models.chat import Prompt
from planbus.telemetry.exporters import _exporter
from planbus_schemas.errors import PlanbusError
from planbus_schemas.intents import Message
from support.collector import Collector
from support.model_server import ModelServer, Status

PROMPT = Prompt("", [Message("user", "Hello")], None)


@pytest.fixture
def proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ModelServer(then=Status(502)) as server:
        server.address = server.url.removeprefix("http://").removesuffix("/v1")
        monkeypatch.setenv("HTTP_PROXY", f"http://ann:hunter22@{server.address}")
        yield server


def test_only_this_machine_is_reached_directly(proxy, monkeypatch):
    for host in ("localhost", "api.localhost.", "127.0.0.2", "[::1]", "[::ffff:127.0.0.1]", "0.0.0.0"):
        assert must_bypass_proxy(f"http://{host}:80/v1") and not proxy_note(f"http://{host}/v1")
    for host in ("localhost.test", "notlocalhost", "127.0.0.1.test", "localhost@models.test"):
        assert not must_bypass_proxy(f"http://{host}/v1") and "HTTP_PROXY" in proxy_note(f"http://{host}/v1")
    assert not proxy_note("https://models.test/v1")
    monkeypatch.setenv("NO_PROXY", "models.test")
    assert not proxy_note("http://models.test/v1")


@pytest.mark.parametrize("provider", ["openai", "ollama", "anthropic"])
@pytest.mark.parametrize("by_variable", [False, True])
async def test_a_model_on_loopback_is_reached(proxy, monkeypatch, provider, by_variable):
    monkeypatch.setenv("ALL_PROXY", f"socks5://{proxy.address}")
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", "key")
    with ModelServer("Hi") as server:
        if by_variable:
            monkeypatch.setenv(f"{provider.upper()}_BASE_URL", server.url)
        model = Model(f"{provider}:m,tries=1" + ("" if by_variable else f",url={server.url}"))
        assert (await model.ask(PROMPT)).text == "Hi"
    assert proxy.requests == []


async def test_a_failure_behind_a_proxy_names_its_variable_and_not_its_login(proxy, monkeypatch):
    name = "openai:m,url=http://models.test/v1,tries=1"
    with pytest.raises(PlanbusError, match=r"502.*HTTP_PROXY.*add models\.test to NO_PROXY") as raised:
        await Model(name).ask(PROMPT)
    assert "hunter22" not in str(raised.value)
    for scheme, words in (("socks5", "a SOCKS proxy"), ("socks", "a kind of proxy")):
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://ann:hunter22@{proxy.address}")
        with pytest.raises(PlanbusError, match=f"ALL_PROXY names {words}"):
            await Model(name).ask(PROMPT)


def test_a_collector_on_loopback_is_reached(proxy, monkeypatch):
    with closing(Collector()) as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        _exporter("TRACES", "otlp").export([])
        assert len(collector.bodies) == 1
