"""What a reply cost. Prices come with the genai-prices package, and are never fetched."""

import logging
from dataclasses import replace
from functools import lru_cache

from pydantic_ai.messages import ModelResponse
from pydantic_ai.usage import RequestUsage

from planbus.models.naming import Choice
from planbus_schemas.outcomes import Cost

logger = logging.getLogger(__name__)

_CHARACTERS_A_TOKEN = 4


def cost_of(choice: Choice, response: ModelResponse, *, sent: int, received: int, hosted: bool) -> Cost:
    """`sent` and `received` count characters, so that a budget binds a server that counts no tokens."""
    usage = response.usage
    if not usage.total_tokens:
        usage = RequestUsage(
            input_tokens=sent // _CHARACTERS_A_TOKEN + 1, output_tokens=received // _CHARACTERS_A_TOKEN
        )
    if choice.price:
        usd = (usage.input_tokens * choice.price[0] + usage.output_tokens * choice.price[1]) / 1e6
        return Cost(usd, usage.total_tokens)
    if usage.cost is not None:
        return Cost(float(usage.cost), usage.total_tokens)
    for model in (response.model_name, choice.model):
        try:
            price = replace(response, model_name=model, usage=usage).cost()
        except (LookupError, ValueError):
            continue
        return Cost(float(price.total_price), usage.total_tokens)
    if hosted:
        _warn_of_no_price(choice.name)
    return Cost(0.0, usage.total_tokens)


@lru_cache(maxsize=64)
def _warn_of_no_price(name: str) -> None:
    logger.warning(
        "The price of %s is not known, so it counts against a limit in tokens but not one in usd. "
        "State its dollars for a million tokens in and out, as in %s,price=0.15/0.60",
        name,
        name,
    )
