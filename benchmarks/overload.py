"""What hostile plans, large values and many tools do to a router capped at 1 GB, and to other runs."""

import argparse
import asyncio
import os
import resource
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

from deployment import scratch_home
from processes import PLANBUS, Fleet, cpu_seconds, fleet, megabytes, verdict

import planbus
from planbus.client.client import Client
from planbus_schemas.outcomes import Outcome

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.hostile import HOSTILE, echo

APP = str(Path(__file__).with_name("load_app.py"))
CAP, MAX_MEGABYTES, MAX_SECONDS = 10**9, 300, 1.0
MB = 1_000_000

Bars = dict[str, bool]


class Stage(NamedTuple):
    services: Fleet
    client: Client
    router: subprocess.Popen[bytes]


def capped_router(services: Fleet) -> subprocess.Popen[bytes]:
    [router] = services.start("router")
    resource.prlimit(router.pid, resource.RLIMIT_DATA, (CAP, CAP))
    return router


@asynccontextmanager
async def staged() -> AsyncIterator[Stage]:
    with scratch_home() as home, fleet(home) as services:
        async with planbus.connect() as client:
            router = capped_router(services)
            services.start("executor", "--app", APP)
            yield Stage(services, client, router)


async def outcome_of(client: Client, *steps: dict[str, Any], **more: Any) -> Outcome:
    return await (
        await client.submit(plan={"steps": steps, "answer": f"${{{steps[-1]['id']}}}"}, **more)
    ).result(300)


async def small_runs(stop: asyncio.Event) -> float:
    """The slowest of one-step runs, made one after another."""
    slowest = 0.0
    async with planbus.connect() as client:
        while not (stop.is_set() and slowest):
            began = time.monotonic()
            if (outcome := await outcome_of(client, echo("a", 7))).answer != 7:
                raise SystemExit(f"wrong outcome: {outcome}")
            slowest = max(slowest, time.monotonic() - began)
            await asyncio.sleep(0.02)
    return slowest


async def beside(work: Awaitable[Any]) -> tuple[Any, float]:
    """The work's result, and the slowest small run meanwhile. Those come from a process of their own."""
    pipe = asyncio.subprocess.PIPE
    other = await asyncio.create_subprocess_exec(sys.executable, __file__, "small", stdin=pipe, stdout=pipe)
    assert other.stdout
    await other.stdout.readline()
    try:
        result = await work
    finally:
        slowest, _ = await other.communicate(b"\n")
    return result, float(slowest)


async def small() -> None:
    stop = asyncio.Event()
    asyncio.get_running_loop().add_reader(sys.stdin, stop.set)
    print(flush=True)
    print(await small_runs(stop))


async def hostile() -> Bars:
    worst, longest = (0.0, ""), (0.0, "")
    async with staged() as (_, client, router):

        async def fail(plan: dict[str, Any]) -> tuple[Outcome, float]:
            began = time.monotonic()
            return await (await client.submit(plan=plan)).result(60), time.monotonic() - began

        for name, (plan, code, cause) in HOSTILE.items():
            (outcome, seconds), slowest = await beside(fail(plan))
            if not (outcome.error and outcome.error.code == code and cause in outcome.error.message):
                raise SystemExit(f"wrong outcome of {name}: {outcome!r:.500}")
            worst, longest = max(worst, (slowest, name)), max(longest, (seconds, name))
        print(
            f"{len(HOSTILE)} hostile plans: each failed within {longest[0]:.2f} s ({longest[1]}), "
            f"the slowest run beside one took {worst[0]:.2f} s ({worst[1]}), "
            f"router {megabytes(router.pid, peak=True):.0f} MB"
        )
        return {
            "no run waits a second beside a hostile plan": worst[0] < MAX_SECONDS,
            "no hostile plan kills the router": router.poll() is None,
        }


async def approvals(count: int = 1000, size: int = 2 * MB) -> Bars:
    """The first router asks. A second takes over, and sends the calls once they are approved."""
    steps = [
        {"id": "body", "tool": "text", "args": {"size": size}},
        {
            "id": "m",
            "tool": "mail",
            "for_each": [*range(count)],
            "args": {"to": "${item}", "body": "${body}"},
        },
    ]
    async with staged() as (services, client, router):

        async def ask() -> list[Any]:
            await client.submit(plan={"steps": steps, "answer": "${m}"}, run_id="wide")
            while len(questions := (await run.status()).questions) < count:
                await asyncio.sleep(0.5)
            return list(questions)

        async def approve() -> Outcome:
            for question in questions:
                await run.approve(question)
            return await run.result(600)

        run = client.run("wide")
        questions, asking = await beside(ask())
        first = megabytes(router.pid, peak=True)
        services.kill([router])
        heir = capped_router(services)
        # Until the dead router's leases have lapsed, any run may wait for them.
        await asyncio.sleep(4)
        outcome, sending = await beside(approve())
        if outcome.answer != [size] * count:
            raise SystemExit(f"wrong outcome: {outcome!r:.500}")
        second = megabytes(heir.pid, peak=True)
    print(
        f"{count:,} approvals of {size // MB} MB: router {first:.0f} MB, its successor {second:.0f} MB, "
        f"slowest run beside them {max(asking, sending):.2f} s"
    )
    return {
        f"wide approvals keep a router under {MAX_MEGABYTES} MB": max(first, second) < MAX_MEGABYTES,
        "no run waits a second beside them": max(asking, sending) < MAX_SECONDS,
    }


async def idle(count: int = 200, size: int = 20 * MB) -> Bars:
    """Half of them wait out a delay and half a person, who then approves them all at once."""

    def plan(n: int) -> dict[str, Any]:
        wait = {"tool": "mail", "args": {"to": n}} if n % 2 else {"tool": "echo", "delay": 86_400}
        large = {"id": "large", "tool": "text", "args": {"size": size, "seed": n}}
        return {"steps": [large, {"id": "wait", "after": ["large"], **wait}], "answer": "${wait}"}

    async with staged() as (_, client, router):

        async def park() -> None:
            for n in range(count):
                await client.submit(plan=plan(n), run_id=f"r{n}")
                if n % 2:
                    # A few at a time, as the executor has to hold each result.
                    await anext(questions)

        async def wake() -> None:
            await asyncio.gather(*(client.run(f"r{n}").approve() for n in range(1, count, 2)))
            for n in range(1, count, 2):
                if (outcome := await client.run(f"r{n}").result(600)).answer != 0:
                    raise SystemExit(f"wrong outcome: {outcome}")

        questions = client.questions()
        _, parking = await beside(park())
        parked = megabytes(router.pid, peak=True)
        _, waking = await beside(wake())
        woken = megabytes(router.pid, peak=True)
    print(
        f"{count} idle runs of {size // MB} MB: router {parked:.0f} MB, and {woken:.0f} MB once half woke, "
        f"slowest run beside them {max(parking, waking):.2f} s"
    )
    return {f"idle runs keep a router under {MAX_MEGABYTES} MB": woken < MAX_MEGABYTES}


async def consumers(client: Client) -> int:
    info = await client._bus.js.api(f"STREAM.INFO.{client._bus.subjects.stream('call')}")
    return int(info["state"]["consumer_count"])


def with_tools(count: int) -> dict[str, str]:
    return {"APP": "many", "TOOLS": str(count)}


async def tools(count: int = 5000) -> Bars:
    async with staged() as (services, client, router):
        before, began = await consumers(client), time.monotonic()
        starting = asyncio.to_thread(services.start, "executor", "--app", APP, env=with_tools(count - 3))
        [executor], registering = await beside(starting)
        ready = time.monotonic() - began
        steps = [{"id": f"s{n}", "tool": f"many:t{n}", "args": {"x": n}} for n in range(count - 3)]
        run = await client.submit(plan={"steps": steps, "answer": [f"${{{step['id']}}}" for step in steps]})
        outcome, calling = await beside(run.result(600))
        if outcome.answer != [*range(count - 3)]:
            raise SystemExit(f"wrong outcome: {outcome!r:.500}")
        await asyncio.sleep(10)
        pids = executor.pid, router.pid, services.server()
        used = [*map(cpu_seconds, pids)]
        await asyncio.sleep(20)
        shares = [f"{(cpu_seconds(pid) - was) / 20:.0%}" for pid, was in zip(pids, used, strict=True)]
        memory, most = [f"{megabytes(pid, peak=True):.0f}" for pid in pids], await consumers(client)
        executor.terminate()
        executor.wait()
        began = time.monotonic()
        subprocess.run([*PLANBUS, "tools", "--forget", "many:*"], check=True, capture_output=True)
        while (left := await consumers(client) - before) > 0 and time.monotonic() < began + 300:
            await asyncio.sleep(0.5)
        unanswered = [line for line in services.complaints() if "does not answer" in line]
    print(
        f"{count:,} tools: ready in {ready:.0f} s, and each was called. Executor, router and server took "
        f"{', '.join(memory)} MB, and {', '.join(shares)} of a core when idle. Of {most - before:,} "
        f"consumers, {max(left, 0)} were left {time.monotonic() - began:.0f} s after they were forgotten. "
        f"The slowest run took {registering:.2f} s beside the start and {calling:.2f} s beside the calls"
    )
    return {
        "forgotten tools leave no consumer": left <= 0,
        "the server answers others throughout": not unanswered,
    }


async def limits() -> Bars:
    """Each is passed by one."""
    bars = {}
    async with staged() as (_, client, _):

        async def run(*steps: dict[str, Any], **more: Any) -> str:
            error = (await outcome_of(client, *steps, **more)).error
            return error.message if error else ""

        async def register() -> str:
            command = [*PLANBUS, "executor", "--app", APP, "--register"]
            return subprocess.run(
                command, env=os.environ | with_tools(9_998), capture_output=True, text=True
            ).stderr

        trials: dict[str, tuple[str, Callable[[], Awaitable[Any]]]] = {
            "steps": ("plan_steps", lambda: run(*(echo(f"s{n}") for n in range(10_001)))),
            "items": ("limits.steps", lambda: run(echo("a", for_each=[0] * 100_001))),
            "a plan's size": ("plan_bytes", lambda: run(echo("a", "x" * (8 << 20)))),
            "a result's size": (
                "value_bytes",
                lambda: run({"id": "a", "tool": "text", "args": {"size": (64 << 20) + 10}}),
            ),
            "children": (
                "depth",
                lambda: run({"id": "a", "app": "default", "goal": "g"}, limits={"depth": 0}),
            ),
            "keys": ("999", lambda: client.world.put_many({f"k{n}": n for n in range(1000)})),
            "tools": ("10,000", register),
        }
        for what, (name, attempt) in trials.items():
            began = time.monotonic()
            try:
                said = str(await attempt())
            except planbus.PlanbusError as error:
                said = str(error)
            print(f"past the limit on {what}: {time.monotonic() - began:.2f} s, {said.strip():.160}")
            bars[f"the limit on {what} is named"] = name in said
    return bars


PARTS = {part.__name__: part for part in (hostile, approvals, idle, tools, limits)}

if __name__ == "__main__":
    if sys.argv[1:] == ["small"]:
        sys.exit(asyncio.run(small()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    only = parser.parse_args().only
    met: Bars = {}
    for name in [only] if only else PARTS:
        met |= asyncio.run(PARTS[name]())
    sys.exit(verdict(met))
