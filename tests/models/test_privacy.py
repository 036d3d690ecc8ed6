"""What a provider is sent besides the prompt, as a server on loopback receives it."""

import pytest

from planbus.common.model_spec import parse_model_specs
from planbus.models.calling import Model
from planbus.models.chat import Prompt
from planbus.models.providers import client_for, settings_for
from planbus_schemas.intents import Message
from support.model_server import ModelServer

pytestmark = pytest.mark.filterwarnings("ignore:Model .* is deprecated")

PROMPT = Prompt("Be brief.", [Message("user", "hello")])
AMBIENT = {
    "OPENAI_API_KEY": "ambient-openai-key",
    "OPENAI_ADMIN_KEY": "ambient-admin-key",
    "OPENAI_ORG_ID": "ambient-org",
    "OPENAI_PROJECT_ID": "ambient-project",
    "OPENAI_CUSTOM_HEADERS": "X-Gateway: ambient-gateway\nauthorization: Bearer ambient-bearer",
    "ANTHROPIC_API_KEY": "ambient-anthropic-key",
    "ANTHROPIC_AUTH_TOKEN": "ambient-token",
    "ANTHROPIC_CUSTOM_HEADERS": "X-Gateway : ambient-gateway\nAuthorization:Bearer ambient-bearer",
    "GOOGLE_API_KEY": "ambient-google-key",
    "GOOGLE_CLOUD_PROJECT": "ambient-cloud-project",
}


@pytest.fixture
def server(monkeypatch):
    for name, value in (AMBIENT | {"OWN_KEY": "own-key"}).items():
        monkeypatch.setenv(name, value)
    with ModelServer(then="hi") as server:
        for provider in ("OPENAI", "ANTHROPIC"):
            monkeypatch.setenv(f"{provider}_BASE_URL", server.url.replace("/v1", "/gateway/v1"))
        yield server


async def sent(server, name):
    await Model(f"{name},max_tokens=9".replace("URL", server.url)).ask(PROMPT)
    return server.requests[-1]


@pytest.mark.parametrize(
    "provider", ["openai", "openai-chat", "openai-responses", "anthropic", "google", "ollama", "vllm"]
)
async def test_a_named_address_gets_its_own_key_and_nothing_else_from_the_environment(server, provider):
    assert "ambient" not in str(await sent(server, f"{provider}:own,url=URL"))
    request = await sent(server, f"{provider}:own,url=URL,key_env=OWN_KEY")
    assert "ambient" not in str(request)
    assert "own-key" in str(request.headers)


@pytest.mark.parametrize(
    ("name", "address", "key"),
    [
        ("ollama:own,key_env=OWN_KEY", "OLLAMA_BASE_URL", "OWN_KEY"),
        ("sambanova:own", "SAMBANOVA_BASE_URL", "SAMBANOVA_API_KEY"),
        ("azure:own", "AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY"),
        ("gateway/openai:own", "PYDANTIC_AI_GATEWAY_BASE_URL", "PYDANTIC_AI_GATEWAY_API_KEY"),
        ("gateway/anthropic:own", "PYDANTIC_AI_GATEWAY_BASE_URL", "PYDANTIC_AI_GATEWAY_API_KEY"),
    ],
)
async def test_a_provider_that_borrows_an_sdk_gets_none_of_its_headers(
    server, monkeypatch, name, address, key
):
    monkeypatch.setenv(address, server.url)
    monkeypatch.setenv(key, "own-key")
    request = await sent(server, name)
    assert "ambient" not in str(request)
    assert "own-key" in str(request.headers)


async def test_the_server_that_the_variables_are_for_gets_them(server):
    gateway = server.url.replace("/v1", "/gateway/v1")
    for name in ("openai:any", f"openai-responses:any,url={gateway}"):
        headers = (await sent(server, name)).headers
        assert [headers[each] for each in ("x-gateway", "openai-organization", "openai-project")] == [
            "ambient-gateway",
            "ambient-org",
            "ambient-project",
        ]
    assert (await sent(server, "anthropic:any")).headers["x-gateway"] == "ambient-gateway"


async def test_an_api_that_can_store_a_prompt_is_told_not_to(server, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.url)
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "own-key")
    for name in ("openai-responses:any", "openai-responses:any,url=URL", "azure:any", "azure-responses:any"):
        assert (await sent(server, name)).body["store"] is False
    assert "store" not in (await sent(server, "openai:own,url=URL")).body


@pytest.mark.parametrize("name", ["openai:gpt-6.1-sol", "openai-chat:gpt-6.1-sol"])
def test_openai_itself_would_be_told_not_to_store(monkeypatch, name):
    monkeypatch.setenv("OPENAI_API_KEY", "own-key")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    [choice] = parse_model_specs(name)
    assert settings_for(choice, client_for(choice))["openai_store"] is False
