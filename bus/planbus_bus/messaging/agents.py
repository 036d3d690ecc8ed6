"""Messages between agents outside any run: broadcasts on topics, and requests by name."""

import asyncio
import math
import re
from collections.abc import Callable
from typing import Any

import msgspec
from nats.aio.msg import Msg

from planbus_bus.encoding.codec import INLINE, MalformedMessage, UnsupportedVersion
from planbus_bus.messaging.presence import AGENT, has_responder
from planbus_bus.stores.component import Component
from planbus_bus.trace import trace_headers
from planbus_bus.transport.consumer import Delivery, PullConsumer
from planbus_bus.transport.consumer_api import consumer_config, ensure_consumer
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import CallResult, Envelope, Notice, Request

#: How long the server keeps a request, and an agent's consumer that no process pulls from.
MAX_REQUEST_SECONDS = 86_400


def inline(what: str, envelope: Envelope) -> bytes:
    """Blobs belong to runs, so a message outside a run must fit in one message."""
    if len(data := msgspec.json.encode(envelope)) > INLINE:
        raise BadInput(
            f"The {what} is {len(data)} bytes, and the limit is {INLINE}. "
            "Put the value in the world or in a file, and send its key or path."
        )
    return data


class Agents(Component):
    area = "request"

    async def broadcast(self, envelope: Envelope, traceparent: str) -> None:
        assert isinstance(envelope.payload, Notice)
        subject = self._subjects.of("topic", envelope.payload.topic, envelope.sender)
        # With no `Nats-Msg-Id`, a retry after a lost acknowledgement would reach durable subscribers twice.
        headers = {"Nats-Msg-Id": envelope.id, **trace_headers(traceparent)}
        await self._js.store(subject, inline("broadcast", envelope), headers)

    async def open_notice(self, subject: str, data: bytes) -> Envelope:
        """Raises MalformedMessage or UnsupportedVersion."""
        envelope = await self._codec.decode(data, Envelope)
        notice, sender = envelope.payload, envelope.sender
        if not isinstance(notice, Notice) or subject != self._subjects.of("topic", notice.topic, sender):
            raise MalformedMessage("it is not a notice of the topic and the sender that its subject names")
        return envelope

    async def is_served(self, name: str) -> bool:
        return await has_responder(self._connection, self._subjects.of("rollcall", AGENT, name))

    def reply_subject(self, name: str, sender: str, request: str) -> str:
        return self._subjects.of("reply", name, sender, request)

    async def ask(self, envelope: Envelope, traceparent: str, seconds: float) -> CallResult:
        """Store a request, and wait for its response."""
        response: asyncio.Future[CallResult] = asyncio.get_running_loop().create_future()

        async def on_response(message: Msg) -> None:
            try:
                reply = await self._codec.decode(message.data, Envelope)
                if not isinstance(reply.payload, CallResult) or reply.sender != envelope.to:
                    raise MalformedMessage("it is not a response from the agent that was asked")
            except (MalformedMessage, UnsupportedVersion) as error:
                return self._dead_letters.put_nowait(message.subject, message.data, str(error))
            if not response.done():
                response.set_result(reply.payload)

        ttl = f"{math.ceil(seconds)}s"
        headers = {"Nats-Msg-Id": envelope.id, **trace_headers(traceparent), "Nats-TTL": ttl}
        subject = self._subjects.of("request", envelope.to, envelope.sender)
        subscription = await self._listeners.add(envelope.reply_to or "", on_response)
        try:
            await self._js.store(subject, inline("request", envelope), headers)
            return await response
        finally:
            await subscription.close()

    async def open_request(self, subject: str, data: bytes) -> Envelope:
        """Raises MalformedMessage or UnsupportedVersion."""
        envelope = await self._codec.decode(data, Envelope)
        name, sender = envelope.to, envelope.sender
        if not isinstance(envelope.payload, Request) or subject != self._subjects.of("request", name, sender):
            raise MalformedMessage(
                "it is not a request to the agent, and from the sender, that its subject names"
            )
        if max(map(len, (envelope.id, envelope.payload.id, envelope.trace_id, sender))) > 256:
            raise MalformedMessage("its id, sender or trace id is over 256 characters")
        # Otherwise a sender could make the agent publish on any subject that the agent may use.
        prefix = self._subjects.of("reply", name, sender)
        if not re.fullmatch(rf"{re.escape(prefix)}\.[A-Za-z0-9_:@%-]{{1,256}}", envelope.reply_to or ""):
            raise MalformedMessage(f"its reply_to is not {prefix}.ID")
        return envelope

    async def respond(self, request: Envelope, result: CallResult) -> None:
        """At most once. Raises BadInput if the result is too large."""
        data = inline("result", request.reply(result, "result"))
        await self._connection.publish(request.reply_to or "", data)

    def _config(self, name: str) -> dict[str, Any]:
        subject, expiry = f"{self._subjects.of('request', name)}.*", MAX_REQUEST_SECONDS * 10**9
        return consumer_config(self._subjects.consumer(name), subject, inactive_threshold=expiry)

    async def ensure_queue(self, name: str) -> None:
        """Create the agent's consumer, from whose backlog an autoscaler starts the first process."""
        await ensure_consumer(self._js, self._stream, self._config(name))

    def queue(self, name: str, slots: int, deliver: Callable[[Delivery], None]) -> PullConsumer:
        return PullConsumer(self._js, self._stream, self._config(name), slots, deliver)
