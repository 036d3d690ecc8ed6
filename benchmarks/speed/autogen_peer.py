"""autogen-core's gRPC runtime (not durable). One step is one request/reply through the host.

The host and the calling runtime share this process; the agent runs in a second process.
"""

import asyncio
from dataclasses import dataclass

import killing
from autogen_core import (
    AgentId,
    MessageContext,
    RoutedAgent,
    message_handler,
    try_get_known_serializers_for_type,
)
from autogen_ext.runtimes.grpc import GrpcWorkerAgentRuntime, GrpcWorkerAgentRuntimeHost
from processes import free_ports

import common


@dataclass
class Step:
    n: int
    sleep_s: float = 0.0


class Adder(RoutedAgent):
    def __init__(self) -> None:
        super().__init__("adds one")

    @message_handler
    async def add_one(self, message: Step, ctx: MessageContext) -> Step:
        if message.sleep_s:
            await asyncio.sleep(message.sleep_s)
        return Step(message.n + 1)


class AutogenPeer:
    def __init__(self, runtime: GrpcWorkerAgentRuntime) -> None:
        self.runtime = runtime

    async def _steps(self, n: int, sleeps: list[float]) -> int:
        for seconds in sleeps:
            n = (await self.runtime.send_message(Step(n, seconds), AgentId("adder", "default"))).n
        return n

    async def chain(self, steps: int) -> int:
        return await self._steps(0, [0.0] * steps)

    async def fanout(self, width: int) -> int:
        return sum(await asyncio.gather(*(self._steps(i, [0.0]) for i in range(width))))

    async def uneven(self) -> int:
        return sum(await asyncio.gather(*(self._steps(0, b) for b in common.BRANCHES)))


async def connect(address: str) -> GrpcWorkerAgentRuntime:
    runtime = GrpcWorkerAgentRuntime(host_address=address)
    runtime.add_message_serializer(try_get_known_serializers_for_type(Step))
    await runtime.start()
    return runtime


async def main() -> None:
    cli = common.parser(__doc__, [*common.TIMED, "worker"])
    cli.add_argument("--address", default=f"127.0.0.1:{free_ports(1)[0]}")
    args = cli.parse_args()
    if args.workload == "worker":
        await Adder.register(await connect(args.address), "adder", Adder)
        await killing.idle()
        return
    host = GrpcWorkerAgentRuntimeHost(address=args.address)
    host.start()
    with killing.workers() as pool:
        await pool.spawn("--address", args.address)
        runtime = await connect(args.address)
        common.emit(await common.measure(AutogenPeer(runtime), args.workload, args))
        await runtime.stop()
    await host.stop(grace=0)


if __name__ == "__main__":
    asyncio.run(main())
