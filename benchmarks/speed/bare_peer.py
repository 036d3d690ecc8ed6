"""Bare nats-py: a client, a router and an executor that store the same three messages a step, and do no more.

The call and the result go through work queues, and each result is logged before the next call. Nothing is
validated or fenced, and the router counts in memory, so this is a floor and not a system.
"""

import asyncio
import itertools
import json
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import nats
import uvloop
from broker import broker
from meter import Meter, describe
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.api import AckPolicy, RetentionPolicy
from processes import isolate, running

import common

_CREDIT, _REFILL = 512, 64
_ROLES = ["router", "executor"]

# A branch is the number so far, the steps left, and the seconds that they sleep, if they do.
Branch = tuple[int, int, list[float]]


async def serve(nc: Client, queue: str, handle: Callable[[Any], Awaitable[None]]) -> None:
    """Pulls on the raw API, which is faster than `fetch`."""
    inbox, finished = nc.new_inbox(), itertools.count(1)

    async def pull(count: int) -> None:
        await nc.publish(f"$JS.API.CONSUMER.MSG.NEXT.{queue}.{queue}", str(count).encode(), inbox)

    async def work(message: Msg) -> None:
        await handle(json.loads(message.data))
        await message.ack()
        if next(finished) % _REFILL == 0:
            await pull(_REFILL)

    async with asyncio.TaskGroup() as tasks:

        async def deliver(message: Msg) -> None:
            tasks.create_task(work(message))

        await nc.subscribe(inbox, cb=deliver)
        await pull(_CREDIT)
        print("ready", flush=True)
        await asyncio.Event().wait()


async def role(name: str, url: str) -> None:
    nc = await nats.connect(url)
    js = nc.jetstream(timeout=60)
    open_branches: dict[str, int] = {}
    totals: dict[str, int] = {}

    async def store(subject: str, body: Any) -> None:
        await js.publish(subject, json.dumps(body).encode())

    async def execute(call: Any) -> None:
        n, left, sleeps = call["branch"]
        if sleeps:
            await asyncio.sleep(sleeps[0])
        await store("inbox.result", {"run": call["run"], "branch": (n + 1, left - 1, sleeps[1:])})

    async def route(message: Any) -> None:
        await store(f"log.{(run := message['run'])}", message)
        if branches := message.get("branches"):
            open_branches[run], totals[run] = len(branches), 0
            await asyncio.gather(*(store("call.add", {"run": run, "branch": each}) for each in branches))
        elif message["branch"][1]:
            await store("call.add", message)
        else:
            totals[run] += message["branch"][0]
            open_branches[run] -= 1
            if not open_branches[run]:
                del open_branches[run]
                await nc.publish(f"done.{run}", str(totals.pop(run)).encode())

    await (serve(nc, "inbox", route) if name == "router" else serve(nc, "call", execute))


class BarePeer:
    def __init__(self, nc: Client) -> None:
        self.js, self.ids = nc.jetstream(timeout=60), itertools.count()
        self.waiting: dict[str, asyncio.Future[int]] = {}

    async def finish(self, message: Msg) -> None:
        self.waiting.pop(message.subject.removeprefix("done.")).set_result(int(message.data))

    async def _run(self, branches: list[Branch]) -> int:
        run = str(next(self.ids))
        done = self.waiting[run] = asyncio.get_running_loop().create_future()
        await self.js.publish("inbox.submit", json.dumps({"run": run, "branches": branches}).encode())
        return await done

    async def chain(self, steps: int) -> int:
        return await self._run([(0, steps, [])])

    async def fanout(self, width: int) -> int:
        return await self._run([(n, 1, []) for n in range(width)])

    async def uneven(self) -> int:
        return await self._run([(0, len(sleeps), sleeps) for sleeps in common.BRANCHES])


async def main() -> None:
    cli = common.parser(__doc__, [*common.TIMED, *_ROLES])
    cli.add_argument("--fsync", action="store_true", help="set the server's sync_interval to always")
    cli.add_argument("--url", help="the server, for a router or an executor")
    args = cli.parse_args()
    if args.workload in _ROLES:
        return await role(args.workload, args.url or cli.error("a role needs --url"))
    isolate()
    with broker(fsync=args.fsync) as server:
        nc = await nats.connect(server.url)
        peer = BarePeer(nc)
        await nc.subscribe("done.*", cb=peer.finish)
        await peer.js.add_stream(name="log", subjects=["log.*"])
        for queue in ("inbox", "call"):
            await peer.js.add_stream(
                name=queue, subjects=[f"{queue}.*"], retention=RetentionPolicy.WORK_QUEUE
            )
            await peer.js.add_consumer(queue, durable_name=queue, ack_policy=AckPolicy.EXPLICIT)
        command = [sys.executable, __file__, "--url", server.url]
        with running([*command, "router"]) as router, running([*command, "executor"]) as executor:
            router.until_it_says("ready")
            executor.until_it_says("ready")
            meter = Meter(server, {"router": router.pid, "executor": executor.pid})
            result = await common.measure(peer, args.workload, args, meter)
            result["per_step"] = meter.per_step(result["steps"])
            describe(result)
        await nc.close()
    common.emit(result)


if __name__ == "__main__":
    uvloop.run(main())
