"""`client.request`: one request to a named agent, and its response."""

import asyncio
import secrets
import time
from dataclasses import dataclass, field, replace
from typing import Any

from planbus.client.submission import json_value
from planbus.common.jsonschema.validate import violations
from planbus.telemetry.names import REQUEST
from planbus.telemetry.spans import client_span
from planbus_bus.bus import Bus
from planbus_bus.messaging.agents import MAX_REQUEST_SECONDS
from planbus_schemas import messages as m
from planbus_schemas.errors import BadInput, PlanbusError
from planbus_schemas.outcomes import Failure
from planbus_schemas.plans import Schema

# How long to wait for an agent that is restarting.
_GRACE_SECONDS = 1.0


class NotServed(PlanbusError):
    """No process serves the name. The request was not sent."""


@dataclass(frozen=True)
class AgentRequest:
    bus: Bus
    sender: str
    name: str
    body: dict[str, Any]
    timeout: float
    queue: bool
    trace_id: str | None
    # The handler's idempotency key, so it stays the same across clarifications and redeliveries.
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    answers: tuple[Any, ...] = ()

    async def send(self) -> "Response":
        timeout = self.timeout
        if (
            isinstance(timeout, bool)
            or not isinstance(timeout, int | float)
            or not 0 < timeout <= MAX_REQUEST_SECONDS
        ):
            raise BadInput(f"A request's timeout is a number of seconds, up to a day, not {timeout!r}.")
        with client_span(REQUEST, self.name, self.trace_id, waits=True) as span:
            result = await self._exchange(span.trace_id, span.traceparent)
            span.record_outcome(result)
        return Response(replace(self, trace_id=span.trace_id), result)

    async def _exchange(self, trace_id: str, traceparent: str) -> m.CallResult:
        agents, timeout = self.bus.agents, self.timeout
        deadline = time.time() + timeout
        await (agents.ensure_queue(self.name) if self.queue else self._require_server())
        message_id = secrets.token_hex(12)
        envelope = m.wrap(
            m.Request(id=self.id, body=self.body, answers=list(self.answers), not_after=deadline),
            id=message_id,
            sender=self.sender,
            to=self.name,
            trace_id=trace_id,
            run_id=None,
            reply_to=agents.reply_subject(self.name, self.sender, message_id),
        )
        try:
            async with asyncio.timeout(deadline - time.time()):
                return await agents.ask(envelope, traceparent, timeout)
        except TimeoutError:
            raise TimeoutError(
                f"Agent {self.name!r} gave no response in {timeout:g} s. It may have acted on the request. "
                "`planbus agents` shows its backlog."
            ) from None

    async def _require_server(self) -> None:
        deadline = time.monotonic() + min(_GRACE_SECONDS, self.timeout)
        while not await self.bus.agents.is_served(self.name):
            if time.monotonic() >= deadline:
                raise NotServed(
                    f'Nobody serves the agent {self.name!r} in namespace "{self.bus.namespace}". '
                    "Start it, or pass queue=True to wait for it. `planbus agents` lists who is alive."
                )
            await asyncio.sleep(0.1)


class Response:
    """A result, a `failure`, or a `question` to `answer`."""

    def __init__(self, request: AgentRequest, result: m.CallResult) -> None:
        self._request = request
        self._result = result
        self.trace_id = request.trace_id
        self.failure: Failure | None = result.failure if isinstance(result, m.Failed) else None
        self.question: str | None = result.text if isinstance(result, m.Clarify) else None
        #: The schema that the answer must match.
        self.schema: Schema | None = result.schema if isinstance(result, m.Clarify) else None

    def __repr__(self) -> str:
        return f"<response of {self._request.name!r}: {self._result!r:.200}>"

    @property
    def value(self) -> Any:
        """Raises unless there is a result, so that a failure cannot pass for None."""
        name, result = self._request.name, self._result
        if isinstance(result, m.Failed):
            raise PlanbusError(f"Agent {name!r} failed ({result.failure.code}): {result.failure.message}")
        if isinstance(result, m.Clarify):
            raise PlanbusError(
                f"Agent {name!r} asks {result.text!r}. Reply with `await response.answer(...)`."
            )
        return result.value

    async def answer(self, value: Any) -> "Response":
        """Send the request again, with this answer after any earlier ones."""
        if self.question is None:
            raise BadInput(f"Agent {self._request.name!r} has asked nothing.")
        value = json_value("answer", value)
        if self.schema is not None and (problems := violations(self.schema, value)):
            raise BadInput(f"That answer does not fit the question: {'; '.join(problems)}.")
        return await replace(self._request, answers=(*self._request.answers, value)).send()
