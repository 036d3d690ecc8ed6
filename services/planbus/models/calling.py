"""Calls a model, with retries, simpler output modes and fallback models, and adds up the cost."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from planbus.common.cost import note_model, total_cost
from planbus.common.model_spec import MAX_SECONDS, ModelSpec, OutputMode, parse_model_specs
from planbus.common.text import preview
from planbus.models.chat import ModelError, Prompt, PromptTooLong, Reply
from planbus.models.faults import Fault
from planbus_schemas.errors import BadInput
from planbus_schemas.outcomes import Cost

if TYPE_CHECKING:
    from pydantic_ai.models import Model as Client

log = logging.getLogger(__name__)

_TIMEOUT = 120.0
_FIRST_PAUSE = 0.5
# A longer wait is left to the router, where it occupies no worker.
_MAX_PAUSE = 5.0
_MAX_RETRY_AFTER = 3600.0
_CACHE_SIZE = 256
_NO_PRICE = (
    "has no known price, so limits.usd could not stop it, and it was not asked. Add its US dollars for a "
    "million tokens in and out to its name, as in ,price=0.15/0.60, or ,price=0/0 if it is free."
)


@dataclass
class _Attempts:
    prompt: Prompt
    #: Every failed request, since some of them cost money.
    faults: list[Fault] = field(default_factory=list)

    def cost(self, *more: Cost) -> Cost:
        return total_cost([*(fault.cost for fault in self.faults if fault.cost), *more])


class _Clients:
    """One event loop's clients. A client for each request would load certificates and connect each time."""

    def __init__(self) -> None:
        self._open: dict[ModelSpec, tuple[Client, AsyncIterator[Client]]] = {}
        self._lock = asyncio.Lock()

    async def get(self, spec: ModelSpec) -> "Client":
        if spec not in self._open:
            async with self._lock:
                if spec not in self._open:
                    keeper = _kept_open(spec)
                    self._open[spec] = await anext(keeper), keeper
        return self._open[spec][0]


async def _kept_open(spec: ModelSpec) -> AsyncIterator["Client"]:
    """An event loop closes this generator, and so the client, when it is dropped or the loop shuts down."""
    # The first client takes seconds to import, which must not delay the loop's lease renewals.
    async with await asyncio.to_thread(_client_for, spec) as client:
        yield client


class Model:
    """A language model and its fallbacks, by name. Any event loop may ask it."""

    def __init__(self, *names: str) -> None:
        self._specs = parse_model_specs(",".join(names))
        self.name = self._specs[0].name
        # By model and schemas: the output mode that worked after another was refused.
        self._outputs: dict[tuple[ModelSpec, int], OutputMode] = {}
        self._unstreamed: set[ModelSpec] = set()
        self._clients: dict[asyncio.AbstractEventLoop, _Clients] = {}

    def __repr__(self) -> str:
        return f"Model({self.name!r})"

    def check(self) -> None:
        """Raise `BadInput` if a package, a provider or a key is missing. No model is asked."""
        for spec in self._specs:
            _client_for(spec)

    async def ask(self, prompt: Prompt) -> Reply:
        """The first reply that any of the models gives. Its cost includes the tries that failed."""
        attempts, end = _Attempts(prompt), time.monotonic() + MAX_SECONDS
        failed: list[tuple[ModelSpec, Fault]] = []
        for number, spec in enumerate(self._specs):
            # A model that hangs must leave its fallbacks some time.
            left = end - time.monotonic()
            share = max(left / (len(self._specs) - number), min(spec.timeout or 0, left))
            note_model(spec.name)
            try:
                reply = await self._ask_one(spec, attempts, time.monotonic() + share)
            except Fault as fault:
                failed.append((spec, fault))
                continue
            if failed:
                log.warning("%s replied in place of another model. %s", spec.name, _describe(failed))
            return replace(reply, cost=attempts.cost(reply.cost))
        raise _error(failed, attempts.cost())

    def _clients_here(self) -> _Clients:
        if (clients := self._clients.get(loop := asyncio.get_running_loop())) is None:
            for closed in [each for each in list(self._clients) if each.is_closed()]:
                self._clients.pop(closed, None)
            clients = self._clients[loop] = _Clients()
        return clients

    async def _ask_one(self, spec: ModelSpec, attempts: _Attempts, end: float) -> Reply:
        try:
            client = await self._clients_here().get(spec)
        except BadInput as error:
            raise Fault("unusable", str(error)) from None
        from planbus.models.prices import has_price
        from planbus.models.request import output_modes

        outputs = output_modes(spec, client, attempts.prompt)
        cache_key = (spec, hash(repr((attempts.prompt.schema, attempts.prompt.functions))))
        if known := self._outputs.get(cache_key):
            outputs = outputs[outputs.index(known) :]
        refusals: list[Fault] = []
        if attempts.prompt.needs_price and not has_price(spec, client):
            raise Fault("lasting", _NO_PRICE)
        for output in outputs:
            try:
                reply = await self._send(spec, client, attempts, output, end)
            except Fault as fault:
                if fault.kind != "form":
                    raise
                refusals.append(fault)
                continue
            if refusals:
                log.warning("%s is asked with output=%s, as it %s", spec.name, output, refusals[0].message)
            if refusals and not any(each.transient for each in refusals):
                if len(self._outputs) >= _CACHE_SIZE:
                    self._outputs.clear()
                self._outputs[cache_key] = output
            return reply
        raise refusals[-1]

    async def _send(
        self, spec: ModelSpec, client: "Client", attempts: _Attempts, output: OutputMode, end: float
    ) -> Reply:
        try:
            return await _send_with_retries(spec, client, attempts, output, end, spec not in self._unstreamed)
        except Fault as fault:
            if fault.kind != "stream":
                raise
            reply = await _send_with_retries(spec, client, attempts, output, end, False)
            log.warning("%s is asked without streaming, as it %s", spec.name, fault.message)
            self._unstreamed.add(spec)
            return reply


async def _send_with_retries(
    spec: ModelSpec, client: "Client", attempts: _Attempts, output: OutputMode, end: float, streams: bool
) -> Reply:
    """Only the first try is streamed, in case that is why it failed."""
    from planbus.models.request import send_request

    tries, sink = 0, attempts.prompt.sink
    while True:
        seconds = max(min(spec.timeout or _TIMEOUT, end - time.monotonic()), 0)
        try:
            prompt = replace(attempts.prompt, sink=sink if streams and not tries else None)
            return await send_request(spec, client, prompt, output, seconds)
        except Fault as fault:
            if sink:
                sink.reset()
            attempts.faults.append(fault)
            tries += 1
            pause = _pause(fault, tries)
            too_late = time.monotonic() + pause + 1 >= end
            if fault.kind != "passing" or tries >= spec.tries or pause > _MAX_PAUSE or too_late:
                raise
        await asyncio.sleep(pause)


def _pause(fault: Fault, tries: int) -> float:
    if fault.retry_after is not None:
        return fault.retry_after
    return min(_FIRST_PAUSE * 2.0 ** (tries - 1), _MAX_PAUSE) * random.uniform(0.5, 1)


def _client_for(spec: ModelSpec) -> "Client":
    try:
        from planbus.models import providers, request  # noqa: F401
    except ImportError:
        fix = 'Run: pip install "planbus[models]"'
        raise BadInput(f"Model {preview(spec.name)} needs the models extra. {fix}") from None
    return providers.client_for(spec)


def _describe(failed: list[tuple[ModelSpec, Fault]]) -> str:
    return " ".join(
        fault.message if fault.kind == "unusable" else f"Model {preview(spec.name)} {fault.message}"
        for spec, fault in failed
    )


def _error(failed: list[tuple[ModelSpec, Fault]], cost: Cost) -> ModelError:
    # The router may ask again as soon as any one of the models could answer.
    waits = [fault.retry_after or 0.0 for _, fault in failed if fault.kind == "passing"]
    kind = PromptTooLong if any(fault.kind == "too_long" for _, fault in failed) else ModelError
    return kind(
        _describe(failed),
        final=not waits,
        retry_after=min(min(waits, default=0.0), _MAX_RETRY_AFTER) or None,
        cost=cost if cost.tokens or cost.usd else None,
    )
