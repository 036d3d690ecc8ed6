"""The workloads and their timing, the same for every system. Only the standard library may be used here."""

import argparse
import asyncio
import json
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

RUN_STEPS = 10
BRANCHES = [[0.5, 0.05, 0.05], [0.05, 0.05, 0.5]]
CRITICAL_PATH_S = max(sum(branch) for branch in BRANCHES)
TIMED = ["throughput", "chain", "fanout", "uneven"]

Result = dict[str, Any]


class Peer(Protocol):
    """Each method submits one run, of steps that each add 1, and returns its result."""

    async def chain(self, steps: int) -> int: ...
    async def fanout(self, width: int) -> int: ...
    async def uneven(self) -> int: ...


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return number


def parser(doc: str | None, workloads: list[str]) -> argparse.ArgumentParser:
    cli = argparse.ArgumentParser(description=doc, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    cli.add_argument("workload", choices=workloads)
    cli.add_argument("--steps", type=positive, default=100, help="length of the chain")
    cli.add_argument("--runs", type=positive, default=200, help="runs of ten steps, for throughput")
    cli.add_argument("--at-once", type=positive, default=64, help="runs under way, for throughput")
    cli.add_argument("--width", type=positive, default=1000, help="steps of the fan-out")
    cli.add_argument("--samples", type=positive, default=9, help="most samples to take")
    cli.add_argument("--budget", type=float, default=1.5, help="seconds after which no third sample starts")
    cli.add_argument("--seconds", type=positive, default=6, help="length of the appends, or of idling")
    cli.add_argument("--grow", type=positive, default=1000, help="steps of the smaller run, for growth")
    return cli


def emit(result: Result) -> None:
    print(json.dumps(result), flush=True)


def check(got: object, want: object) -> None:
    if got != want:
        raise RuntimeError(f"wrong result: got {got!r:.200}, want {want!r:.200}")


def median_of(samples: list[float], unit: str) -> Result:
    rounded = [round(sample, 4) for sample in samples]
    return {"value": round(statistics.median(samples), 4), "unit": unit, "samples": rounded}


def percentiles(seconds: list[float]) -> Result:
    ranked = sorted(seconds)
    cuts = {f"p{p}_ms": round(ranked[len(ranked) * p // 100] * 1e3, 3) for p in (50, 99)}
    return {**cuts, "count": len(ranked)}


async def each(count: int, at_once: int, work: Callable[[int], Awaitable[object]]) -> None:
    numbers = iter(range(count))

    async def worker() -> None:
        for number in numbers:
            await work(number)

    await asyncio.gather(*(worker() for _ in range(at_once)))


async def many_runs(peer: Peer, runs: int, at_once: int, steps: int = RUN_STEPS) -> int:
    results = []

    async def one(_: int) -> None:
        check(result := await peer.chain(steps), steps)
        results.append(result)

    await each(runs, at_once, one)
    return sum(results)


async def measure(
    peer: Peer,
    workload: str,
    args: argparse.Namespace,
    meter: AbstractContextManager[Any] | None = None,
    *,
    warm_up: bool = True,
) -> Result:
    """After one sample that does not count, the median of the times from submission to a checked result."""
    total, width, uneven = args.runs * RUN_STEPS, args.width, sum(map(len, BRANCHES))
    run, steps, unit, convert = {
        "chain": (lambda: peer.chain(args.steps), args.steps, "ms/step", lambda s: s * 1e3 / args.steps),
        "throughput": (
            lambda: many_runs(peer, args.runs, args.at_once),
            total,
            "steps/s",
            lambda s: total / s,
        ),
        "fanout": (lambda: peer.fanout(width), width, "s", lambda s: s),
        "uneven": (peer.uneven, uneven, "x", lambda s: s / CRITICAL_PATH_S),
    }[workload]
    want = width * (width + 1) // 2 if workload == "fanout" else steps
    if warm_up:
        check(await run(), want)
    seconds: list[float] = []
    with meter or nullcontext():
        while len(seconds) < args.samples and (len(seconds) < 2 or sum(seconds) < args.budget):
            start = time.perf_counter()
            got = await run()
            seconds.append(time.perf_counter() - start)
            check(got, want)
    totals = {"seconds": round(statistics.median(seconds), 6), "steps": steps * len(seconds)}
    return median_of([convert(s) for s in seconds], unit) | totals
