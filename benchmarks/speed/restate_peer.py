"""Restate, with its log synced. A step is `ctx.run` in the same process, or a call to another service."""

import argparse
import asyncio
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import hypercorn.asyncio
import killing
import restate
import uvloop
from granian.constants import HTTPModes, Interfaces
from granian.server.embed.asyncio import Server
from processes import Process, free_ports, isolate, running, while_alive

import common

_NO_TELEMETRY = {"RESTATE_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
_TUNING = {
    # With one log in place of 24, many runs share each sync.
    "RESTATE_DEFAULT_NUM_PARTITIONS": "1",
    "RESTATE_DEFAULT_RETRY_POLICY__INITIAL_INTERVAL": "50ms",
    # By default one connection would carry all 64 runs, and so only one worker would get any.
    "RESTATE_WORKER__INVOKER__HTTP2_STREAMS_PER_CONNECTION_LIMIT": "8",
}
_WORKERS = 2
tools, flows = restate.Service("tools"), restate.Service("flows")


async def add(n: int, seconds: float = 0) -> int:
    if seconds:
        await asyncio.sleep(seconds)
    return n + 1


@tools.handler()
async def add_one(_: restate.Context, n: int) -> int:
    return n + 1


def step(ctx: restate.Context, n: int, remote: bool) -> restate.RestateDurableFuture[int]:
    return ctx.service_call(add_one, n) if remote else ctx.run_typed("add", add, n=n)


@flows.handler()
async def chain(ctx: restate.Context, job: dict) -> int:
    n = 0
    for _ in range(job["size"]):
        n = await step(ctx, n, job["remote"])
    return n


@flows.handler()
async def fanout(ctx: restate.Context, job: dict) -> int:
    started = [step(ctx, n, job["remote"]) for n in range(job["size"])]
    return sum([await each for each in started])


@flows.handler()
async def branch(ctx: restate.Context, sleeps: list[float]) -> int:
    n = 0
    for seconds in sleeps:
        n = await ctx.run_typed("sleep", add, n=n, seconds=seconds)
    return n


@flows.handler()
async def uneven(ctx: restate.Context, _: dict) -> int:
    # Concurrent sequences of steps must be invocations of their own, to keep the journal's order fixed.
    started = [ctx.service_call(branch, sleeps) for sleeps in common.BRANCHES]
    return sum([await each for each in started])


@flows.handler()
async def fragile(ctx: restate.Context, _: dict) -> int:
    n = await ctx.run_typed("slow", killing.slow_add_one, n=await step(ctx, 0, False))
    return await step(ctx, n, False)


class RestatePeer:
    def __init__(self, http: aiohttp.ClientSession, ingress: int, remote: bool) -> None:
        self.http, self.url, self.remote = http, f"http://127.0.0.1:{ingress}/flows", remote

    async def run(self, name: str, size: int = 0) -> int:
        async with self.http.post(f"{self.url}/{name}", json={"size": size, "remote": self.remote}) as reply:
            return await reply.json()

    async def chain(self, steps: int) -> int:
        return await self.run("chain", steps)

    async def fanout(self, width: int) -> int:
        return await self.run("fanout", width)

    async def uneven(self) -> int:
        return await self.run("uneven")


@contextmanager
def server(args: argparse.Namespace, node: int, ingress: int, admin: int) -> Iterator[Process]:
    doors = {
        "RESTATE_INGRESS__BIND_ADDRESS": f"127.0.0.1:{ingress}",
        "RESTATE_ADMIN__BIND_ADDRESS": f"127.0.0.1:{admin}",
    }
    loopback = ["--bind-ip=127.0.0.1", f"--bind-port={node}", "--advertised-host=127.0.0.1"]
    with tempfile.TemporaryDirectory(prefix="bench-restate-") as store:
        argv = [args.server, *loopback, "--listen-mode=tcp", f"--base-dir={store}"]
        with running(
            argv, env=os.environ | _NO_TELEMETRY | doors | ({} if args.untuned else _TUNING)
        ) as process:
            yield process


async def worker(port: int, *, untuned: bool) -> None:
    """Granian's workers share the port, so a new connection goes to one that is alive."""
    app = restate.app([tools, flows])
    if untuned:
        unbounded = dict.fromkeys(["h2_max_concurrent_streams", "keep_alive_max_requests"], 2**31 - 1)
        host = hypercorn.asyncio.serve(
            app, hypercorn.Config.from_mapping(unbounded, bind=f"127.0.0.1:{port}")
        )
    else:
        host = Server(app, port=port, interface=Interfaces.ASGINL, http=HTTPModes.http2, backlog=4096).serve()
    await asyncio.gather(host, killing.idle())


async def post_until_accepted(http: aiohttp.ClientSession, url: str, body: Any) -> None:
    async with asyncio.timeout(60):
        while True:
            with suppress(aiohttp.ClientError):
                async with http.post(url, json=body) as reply:
                    if reply.ok:
                        return
            await asyncio.sleep(0.1)


async def measure(args: argparse.Namespace) -> common.Result:
    node, ingress, admin, service = free_ports(4)
    with server(args, node, ingress, admin) as process, killing.workers() as pool:
        for _ in range(1 if args.untuned else _WORKERS):
            await pool.spawn(f"--port={service}", *(["--untuned"] if args.untuned else []))
        async with aiohttp.ClientSession() as http:
            peer, deployment = RestatePeer(http, ingress, args.remote), {"uri": f"http://127.0.0.1:{service}"}
            await post_until_accepted(http, f"http://127.0.0.1:{admin}/deployments", deployment)
            await post_until_accepted(http, f"{peer.url}/chain", {"size": 1, "remote": False})
            if args.workload == "recovery":
                run = asyncio.create_task(peer.run("fragile"))
                return await pool.kill_and_wait(lambda: run)
            return await while_alive([process], common.measure(peer, args.workload, args))


def main() -> None:
    cli = common.parser(__doc__, [*common.TIMED, "recovery", "worker"])
    cli.add_argument("--server", type=Path, help="the program restate-server")
    cli.add_argument("--remote", action="store_true", help="make each step a call to another service")
    cli.add_argument("--untuned", action="store_true", help="the default settings, and one Hypercorn")
    cli.add_argument("--port", type=int, help="for a worker: where it listens")
    args = cli.parse_args()
    if args.workload == "worker":
        return uvloop.run(worker(args.port, untuned=args.untuned))
    if not args.server:
        cli.error("it needs --server")
    if args.untuned and args.workload == "recovery":
        cli.error("--untuned has one worker, so none would take over")
    isolate()
    common.emit(uvloop.run(measure(args)))


if __name__ == "__main__":
    main()
