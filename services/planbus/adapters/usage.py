"""Counts, prices and traces the model calls that an agent makes."""

import logging
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from planbus.common.cost import note_model, total_cost
from planbus.models.chat import ModelError
from planbus.telemetry.spans import ActiveSpan, count_tokens, start_chat_span
from planbus_schemas.outcomes import Cost

log = logging.getLogger("planbus.planner")

#: Budgets are checked between steps, so this bounds an agent that never gets to one.
MAX_MODEL_CALLS = 25

#: Dollars for a million tokens in, and out.
Price = tuple[float, float]


class Tokens(NamedTuple):
    input: int
    output: int
    #: Among `input`.
    cache_read: int = 0
    cache_write: int = 0


class Meter:
    def __init__(self, price: Price | None, *, needs_price: bool = False) -> None:
        self._price, self._needs_price = price, needs_price
        self._costs: list[Cost] = []
        self._open: dict[Hashable, tuple[str, str, ActiveSpan]] = {}

    @property
    def cost(self) -> Cost:
        return total_cost(self._costs)

    @property
    def replies(self) -> int:
        return len(self._costs)

    def begin(self, key: Hashable, provider: str, model: str) -> None:
        if self.replies >= MAX_MODEL_CALLS:
            message = f"The agent asked its model {MAX_MODEL_CALLS} times with no valid call and no answer."
            raise ModelError(message, final=True)
        self.require_price(model)
        self._abandon(key)
        self._open[key] = provider, model, start_chat_span(provider, model)

    def require_price(self, model: str) -> None:
        if self._needs_price and self.usd(model, Tokens(1, 1)) is None:
            raise ModelError(
                f'The run has a limit in dollars, and the price of "{model}" is not known. Give its dollars '
                "for a million tokens in and out, as in app.agent(…, price=(0.15, 0.60)).",
                final=True,
            )

    def end(self, key: Hashable, tokens: Tokens, model: str | None = None) -> None:
        """`model` is the one that replied, which a fallback may have chosen."""
        provider, asked, span = self._open.pop(key)
        count_tokens(span, provider, asked, tokens.input, tokens.output)
        span.end()
        self.add(model if model and self.usd(model, tokens) is not None else asked, tokens)

    def add(self, model: str, tokens: Tokens) -> None:
        if (usd := self.usd(model, tokens)) is None and any(tokens):
            _warn_of_no_price(model)
        note_model(model)
        self._costs.append(Cost(usd or 0.0, tokens.input + tokens.output))

    def usd(self, model: str, tokens: Tokens) -> float | None:
        if self._price:
            return (tokens.input * self._price[0] + tokens.output * self._price[1]) / 1e6
        from genai_prices import Usage, calc_price

        # Counts of cached tokens that do not add up must not make a reply free.
        for read, written in (tokens.cache_read, tokens.cache_write), (0, 0):
            usage = Usage(
                input_tokens=tokens.input,
                output_tokens=tokens.output,
                cache_read_tokens=read,
                cache_write_tokens=written,
            )
            with suppress(LookupError, ValueError):
                return float(calc_price(usage, model).total_price)
        return None

    def close(self) -> None:
        for key in list(self._open):
            self._abandon(key)

    def _abandon(self, key: Hashable) -> None:
        if call := self._open.pop(key, None):
            call[2].fail("no_reply")
            call[2].end()


@lru_cache(maxsize=64)
def _warn_of_no_price(model: str) -> None:
    log.warning(
        "The price of %s is not known, so its cost is counted in tokens alone. State its dollars for a "
        "million tokens in and out, as in app.agent(…, price=(0.15, 0.60)).",
        model,
    )
