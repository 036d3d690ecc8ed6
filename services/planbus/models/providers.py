"""Builds pydantic-ai's client for a model, or says what is missing. Nothing here sends a request."""

import difflib
import inspect
import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import httpx2
from pydantic_ai.models import Model, infer_model
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel, OpenAIResponsesModelSettings
from pydantic_ai.profiles.openai import OpenAIModelProfile
from pydantic_ai.providers import Provider, infer_provider, infer_provider_class
from pydantic_ai.settings import ModelSettings

from planbus.common.model_spec import MAX_SECONDS, ModelSpec
from planbus.common.proxies import must_bypass_proxy, unusable_proxy
from planbus.common.text import preview, printable
from planbus.models.faults import without_keys
from planbus_schemas.errors import BadInput

_USUAL = (
    *("openai", "anthropic", "google", "ollama", "vllm"),
    *("openrouter", "azure", "bedrock", "groq", "mistral"),
)
_OWN_SERVER = "For any server with OpenAI's API, write openai:MODEL,url=http://HOST:PORT/v1"
# Given nothing, a client would send the provider's usual key to whatever address was named.
_NO_KEY = "no-key"
# As in pydantic-ai's own clients. The default of 100 would hold up a planner's other requests.
_CONNECTIONS = httpx2.Limits(max_connections=1000, max_keepalive_connections=100)
# The SDKs that add headers from the environment to every request, each with the providers that go to its
# own server. Most other providers are reached through OpenAI's SDK too.
_SDKS = {
    "openai": ("openai", "openai-chat", "openai-responses", "litellm"),
    "anthropic": ("anthropic",),
    "groq": ("groq",),
}


def client_for(spec: ModelSpec) -> Model:
    """A new client. It belongs to the event loop that first uses it."""
    try:
        if is_compatible(spec):
            return _restrict_sdk(spec, _compatible(spec))
        return _restrict_sdk(spec, infer_model(spec.name, lambda _: _provider(spec)))
    except BadInput:
        raise
    except Exception as error:  # Each provider's SDK has exceptions of its own.
        if (why := unusable_proxy(error)) or not isinstance(error, ImportError):
            why = why or _advice(spec, str(error))
            raise BadInput(f"Cannot use model {preview(spec.name)}. {why}") from None
        extra = re.search(r"pydantic-ai-slim\[[\w,-]+\]", str(error))
        fix = f'Run: pip install "{extra[0]}"' if extra else printable(str(error), 300)
        raise BadInput(f"Model {preview(spec.name)} needs a package that is not installed. {fix}") from None


def settings_for(spec: ModelSpec, client: Model) -> ModelSettings:
    settings = OpenAIResponsesModelSettings(timeout=MAX_SECONDS)
    if not _sdk_name(client):
        settings["max_retries"] = 0
    # Servers that only imitate chat completions store nothing by that key, and some refuse it.
    at_openai = client.system in ("openai", "azure") and not is_compatible(spec)
    if at_openai or isinstance(client, OpenAIResponsesModel):
        settings["openai_store"] = False
    if spec.thinking is not None:
        settings["thinking"] = spec.thinking
    if spec.temperature is not None:
        settings["temperature"] = spec.temperature
    if spec.max_tokens is not None:
        settings["max_tokens"] = spec.max_tokens
    return settings


def _sdk_name(client: Model) -> str | None:
    package = type(getattr(client, "client", None)).__module__.partition(".")[0]
    return package if package in _SDKS else None


def _restrict_sdk(spec: ModelSpec, client: Model) -> Model:
    """Turns off the client's retries, and removes headers from the environment meant for another server."""
    if (name := _sdk_name(client)) is None:
        return client
    sdk: Any = client.client  # type: ignore[attr-defined]
    # As a setting of the request, this would copy the SDK's client, and a copy reads the environment again.
    sdk.max_retries = 0
    if not _is_sdks_own_server(spec, name):
        lines = os.environ.get(f"{name.upper()}_CUSTOM_HEADERS", "").split("\n")
        ambient = {(key.strip(), value.strip()) for key, _, value in (line.partition(":") for line in lines)}
        # The SDKs have no option for this. Omitting a header by name would drop the model's own key too.
        sdk._custom_headers = dict(each for each in sdk._custom_headers.items() if each not in ambient)
        sdk.organization = sdk.project = None
    return client


def _is_sdks_own_server(spec: ModelSpec, sdk: str) -> bool:
    if spec.provider not in _SDKS[sdk]:
        return False
    if not spec.url:
        return True
    if address := os.environ.get(f"{sdk.upper()}_BASE_URL"):
        return spec.url == address.rstrip("/")
    return f".{urlsplit(spec.url).hostname}".endswith(f".{sdk}.com")


def is_compatible(spec: ModelSpec) -> bool:
    """Whether the server only imitates OpenAI. All such have chat completions, and few have more."""
    if spec.provider in ("ollama", "vllm"):
        return True
    url = spec.url or os.environ.get("OPENAI_BASE_URL")
    if spec.provider not in ("openai", "openai-chat") or not url:
        return False
    return not f".{urlsplit(url).hostname}".endswith(".openai.com")


def key_variable(spec: ModelSpec) -> str | None:
    """Where the model's key is read from."""
    if spec.key_env or spec.url:
        return spec.key_env
    names = _provider_class(spec).credential_env_vars
    return next((name for name in names if os.environ.get(name)), names[0] if names else None)


def _compatible(spec: ModelSpec) -> Model:
    provider = _provider(spec)
    # The SDK imports this on first use, which would otherwise be on the event loop.
    _ = provider.client.chat
    profile = OpenAIModelProfile(
        # Such servers turn the schema into a grammar, and rewriting it for OpenAI's rules narrows that.
        json_schema_transformer=None,
        supports_json_schema_output=True,
        supports_json_object_output=True,
        supports_thinking=True,
        # Any server can use a hosted model's name, and one that does refuse functions says so.
        openai_chat_function_tools_require_reasoning_off=False,
        openai_chat_supports_max_completion_tokens=bool(re.match(r"gpt-[5-9]|o\d", spec.model)),
    )
    return OpenAIChatModel(spec.model, provider=provider, profile=profile)


def _provider_class(spec: ModelSpec) -> type[Provider[Any]]:
    try:
        return infer_provider_class(spec.provider)
    except ValueError:
        near = difflib.get_close_matches(spec.provider.lower(), _USUAL, 1, 0.7)
        hint = f'Did you mean "{near[0]}"?' if near else f"The usual ones are {', '.join(_USUAL)}."
        unknown = f"There is no model provider {preview(spec.provider)}."
        raise BadInput(f"{unknown} {hint} {_OWN_SERVER}") from None


def _provider(spec: ModelSpec) -> Provider[Any]:
    kind: Any = _provider_class(spec)
    address = f"{spec.provider.partition('-')[0].upper()}_BASE_URL"
    if not spec.url and not re.match("https?://", os.environ.get(address, "http://"), re.IGNORECASE):
        raise BadInput(f"{address} does not start with http:// or https://. Fix it, or unset it.")
    variable = key_variable(spec)
    key = os.environ.get(variable, "") if variable else ""
    if key and not re.fullmatch(r"[!-~]+", key):
        fix = "Set it again, to the key alone."
        raise BadInput(f"{variable} holds a space, a line break or another character that no key has. {fix}")
    if not key and (spec.key_env or (variable == "OPENAI_API_KEY" and "OPENAI_BASE_URL" not in os.environ)):
        raise BadInput(f"Cannot use model {preview(spec.name)}. {_no_key(variable)}")
    given = {"base_url": spec.url, "api_key": key or _NO_KEY}
    local = must_bypass_proxy(spec.url or os.environ.get(address, ""))
    if not spec.url:
        del given["base_url"]
        if not spec.key_env and not is_compatible(spec):
            return _without_proxy(kind, {}) if local else infer_provider(spec.provider)
    if spec.provider.startswith("gateway/") or not given.keys() <= inspect.signature(kind).parameters.keys():
        option = "url" if spec.url else "key_env"
        raise BadInput(f"The provider {preview(spec.provider)} takes no {option}. {_OWN_SERVER}")
    provider: Provider[Any] = _without_proxy(kind, given) if local else kind(**given)
    return provider


def _without_proxy(kind: Callable[..., Provider[Any]], given: dict[str, Any]) -> Provider[Any]:
    """A provider that uses no proxy, if it takes an HTTP client of this kind."""
    taken = inspect.signature(kind).parameters.get("http_client")
    if taken is None or "httpx.AsyncClient" in str(taken.annotation):
        return kind(**given)
    # Given a transport, the client reads no proxy from the environment, and still reads its certificates.
    transport = httpx2.AsyncHTTPTransport(limits=_CONNECTIONS)
    http = httpx2.AsyncClient(transport=transport, timeout=httpx2.Timeout(MAX_SECONDS, connect=5))
    provider = kind(**given, http_client=http)
    # This makes the provider close the client with the model, as it does a client that it made itself.
    provider._own_http_client = http
    return provider


def _no_key(variable: str | None) -> str:
    return f"It needs a key, and {variable} is not set. Run: export {variable}=YOUR-KEY"


def _advice(spec: ModelSpec, detail: str) -> str:
    wanted = re.search(r"`([A-Z][A-Z0-9_]+)` environment variable", detail)
    if not wanted:
        return printable(without_keys(detail), 400)
    if wanted[1].endswith("_BASE_URL"):
        port = 11434 if spec.provider == "ollama" else 8000
        return f"It needs an address. Write {spec.name},url=http://localhost:{port}/v1 or set {wanted[1]}."
    return _no_key(wanted[1]) if wanted[1].endswith(("KEY", "TOKEN")) else f"Set the variable {wanted[1]}."
