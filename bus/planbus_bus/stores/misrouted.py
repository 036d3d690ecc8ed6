"""Catches what was meant for the inbox, on a subject that its stream does not take."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from nats.aio.msg import Msg

from planbus_bus.bus import Bus
from planbus_bus.transport.connection import is_inbox

_REFUSAL = b'{"error":{"code":400,"description":"the inbox is planbus.NAMESPACE.inbox.KIND.SENDER.RUN"}}'


@asynccontextmanager
async def catching_strays(bus: Bus) -> AsyncIterator[None]:
    """For as long as a router runs. A sender that waits for an acknowledgement is refused."""

    async def catch(message: Msg) -> None:
        bus.dead_letters.put_nowait(
            message.subject, message.data, "the inbox's subjects end in KIND.SENDER.RUN"
        )
        if is_inbox(message.reply):
            await bus.connection.publish(message.reply, _REFUSAL)

    async with AsyncExitStack() as stack:
        for tail in "inbox", "inbox.*", "inbox.*.*", "inbox.*.*.*.>":
            subscription = await bus.connection.subscribe(f"{bus.subjects.root}.{tail}", catch)
            stack.push_async_callback(subscription.close)
        yield
