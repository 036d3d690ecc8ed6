"""What a reply cost. Prices come with the genai-prices package, and are never fetched."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from urllib.parse import urlsplit

from pydantic_ai.exceptions import UserError
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model
from pydantic_ai.usage import RequestUsage

from planbus.common.model_spec import ModelSpec
from planbus_schemas.outcomes import Cost

log = logging.getLogger(__name__)

_CHARACTERS_A_TOKEN = 4


def cost_of(spec: ModelSpec, response: ModelResponse, *, sent: int, received: int, hosted: bool) -> Cost:
    """`sent` and `received` count characters, to estimate the tokens if the server reports none."""
    usage = response.usage
    if not usage.total_tokens:
        usage = RequestUsage(
            input_tokens=sent // _CHARACTERS_A_TOKEN + 1, output_tokens=received // _CHARACTERS_A_TOKEN
        )
    if spec.price:
        usd = _input_price(spec, spec.price, usage) + usage.output_tokens * spec.price[1]
        return Cost(usd / 1e6, usage.total_tokens)
    if usage.cost is not None:
        return Cost(float(usage.cost), usage.total_tokens)
    # Counts of cached tokens that do not add up must not make a reply free.
    for counted in (usage, RequestUsage(input_tokens=usage.input_tokens, output_tokens=usage.output_tokens)):
        if (listed := _list_price(spec, replace(response, usage=counted))) is not None:
            return Cost(listed, usage.total_tokens)
    if hosted:
        _warn_of_no_price(spec.name)
    return Cost(0.0, usage.total_tokens)


def _input_price(spec: ModelSpec, price: tuple[float, ...], usage: RequestUsage) -> float:
    """With no price for cached tokens, the cache changes the bill as it does on the model's price list."""
    cached = min(usage.cache_read_tokens, usage.input_tokens)
    if len(price) > 2:
        return (usage.input_tokens - cached) * price[0] + cached * price[2]
    plain = RequestUsage(input_tokens=usage.input_tokens)
    counted = replace(plain, cache_read_tokens=cached, cache_write_tokens=usage.cache_write_tokens)
    share = 1.0
    with suppress(LookupError, ValueError, ArithmeticError):
        paid, full = (ModelResponse([], usage=it, model_name=spec.model).cost() for it in (counted, plain))
        share = float(paid.total_price / full.total_price)
    return usage.input_tokens * price[0] * share


def has_price(spec: ModelSpec, client: Model) -> bool:
    """Whether `cost_of` will be able to price this model's replies. No request is sent."""
    sample = ModelResponse(
        [], usage=RequestUsage(input_tokens=1, output_tokens=1), provider_name=client.system
    )
    # A Hugging Face model may have no address.
    with suppress(UserError):
        sample.provider_url = client.base_url
    return spec.price is not None or _list_price(spec, sample) is not None


def _list_price(spec: ModelSpec, response: ModelResponse) -> float | None:
    if spec.url or _is_from_environment(response.provider_url):
        # Any server can use a hosted model's name, so only its address may select a price list.
        response = replace(response, provider_name="self-hosted", pricing_provider=None)
    for model in (response.model_name, spec.model):
        with suppress(LookupError, ValueError):
            return float(replace(response, model_name=model).cost().total_price)
    return None


def _is_from_environment(url: str | None) -> bool:
    host = urlsplit(url or "").hostname
    addresses = (value.lower() for name, value in os.environ.items() if name.endswith("_BASE_URL"))
    return host is not None and any(host in address for address in addresses)


@lru_cache(maxsize=64)
def _warn_of_no_price(name: str) -> None:
    log.warning(
        "The price of %s is not known, so its cost is counted in tokens alone. "
        "State its dollars for a million tokens in and out, as in %s,price=0.15/0.60",
        name,
        name,
    )
