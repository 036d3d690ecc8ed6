"""The client's CPU time per message, with and without each fast path in `transport/nats_patches.py`.

The passes alternate, so that a change of load hits both sides alike. Messages go out to a real server.
Those that come in are fed to the client's parser, so that the server's pace does not count.
"""

import asyncio
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import uvloop
from nats.aio.client import Client
from nats.aio.msg import Msg

from planbus_bus.embedded.lease import join
from planbus_bus.transport.nats_patches import PatchedClient, inline_handler

PASSES, MESSAGES, BURST = 9, 10_000, 10
DATA = b"x" * 300
ONE_HEADER = b"NATS/1.0\r\nNats-Msg-Id: 0123456789abcdef\r\n\r\n"
DIRECT_GET = (
    b"NATS/1.0\r\nNats-Stream: LOG\r\nNats-Subject: log.a\r\nNats-Sequence: 17\r\n"
    b"Nats-Time-Stamp: 2026-01-02T03:04:05.678Z\r\nNats-Num-Pending: 3\r\nNats-Last-Sequence: 16\r\n\r\n"
)
END_OF_PULL = (
    b"NATS/1.0 408 Request Timeout\r\nNats-Pending-Messages: 8\r\nNats-Pending-Bytes: 327680\r\n\r\n"
)

#: Handles MESSAGES messages, with the fast path or without it.
Case = Callable[[PatchedClient, bool], Awaitable[None]]


def publishing(headers: dict[str, str] | None) -> Case:
    async def case(client: PatchedClient, fast: bool) -> None:
        for _ in range(MESSAGES // BURST):
            for _ in range(BURST):
                if not (fast and client.publish_nowait("bench.out", DATA, "", headers)):
                    await client.publish("bench.out", DATA, "", headers)
            await asyncio.sleep(0)
        await client.flush()

    return case


def parsing(block: bytes) -> Case:
    async def case(client: PatchedClient, fast: bool) -> None:
        parse = (PatchedClient if fast else Client)._process_headers
        for _ in range(MESSAGES):
            await parse(client, block)

    return case


async def receiving_replies(client: PatchedClient, fast: bool) -> None:
    async def handle(message: Msg) -> None:
        reply.set_result(message)

    subscription = await client.subscribe("bench.in", cb=inline_handler(handle) if fast else handle)
    await client.flush()
    frame = b"MSG bench.in %d %d\r\n%s\r\n" % (subscription._id, len(DATA), DATA)
    for _ in range(MESSAGES):
        reply: asyncio.Future[Msg] = asyncio.get_running_loop().create_future()
        await client._ps.parse(frame)
        # In real use the requester is a task of its own, which wakes one round of the loop later.
        await (asyncio.sleep(0) if reply.done() else reply)
    await subscription.unsubscribe()


CASES: dict[str, Case] = {
    "publish_nowait, no headers": publishing(None),
    "publish_nowait, two headers": publishing({"Nats-Msg-Id": "0123456789abcdef", "Planbus-Direct": "1"}),
    "parse one header": parsing(ONE_HEADER),
    "parse the headers of a direct get": parsing(DIRECT_GET),
    "parse the end of a pull": parsing(END_OF_PULL),
    "inline_handler": receiving_replies,
}


async def main(url: str, token: str) -> None:
    await (client := PatchedClient()).connect(url, token=token, skip_subject_validation=True)
    print(f"{'microseconds per message':34} {'without':>8} {'with':>8}  passes won")
    for name, case in CASES.items():
        micros: dict[bool, list[float]] = {False: [], True: []}
        for fast in [False, True] * PASSES:
            began = time.process_time()
            await case(client, fast)
            micros[fast].append((time.process_time() - began) * 1e6 / MESSAGES)
        won = sum(with_it < without for without, with_it in zip(*micros.values(), strict=True))
        medians = " ".join(f"{statistics.median(each):8.2f}" for each in micros.values())
        print(f"{name:34} {medians}  {won} of {PASSES}")
    await client.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, join(Path(folder)) as server:
        uvloop.run(main(server.url, server.token))
