"""How long a new client takes to list one tenant's failures of last night, among many runs.

A router makes one run that succeeds and one that fails. The store is then filled with copies of their logs
and index entries, dated over 30 days. They are all stored now, as after a restore, so the server cannot skip
to last night: that is the slower case.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from processes import verdict

import planbus
from planbus_bus.embedded.binary import find_server
from planbus_bus.transport.jetstream import Outgoing
from planbus_schemas.events import Record, RunStarted
from planbus_schemas.outcomes import Summary

DAY, DAYS, TENANTS, BATCH = 86_400, 30, 20, 500
FAILING, FAILING_LAST_NIGHT = 0.05, 0.5
MAX_SECONDS = 1.0
#: The first has half of all runs.
LISTED = ("large", "small-0")
Template = tuple[Summary, list[Record]]


@contextmanager
def server() -> Iterator[None]:
    """Unlike the embedded server it does not sync each write, which would only slow the filling."""
    with tempfile.TemporaryDirectory(prefix="planbus-bench-") as folder:
        flags = ["-js", "-sd", folder, "-a", "127.0.0.1", "-p", "-1", "--ports_file_dir", folder]
        process = subprocess.Popen([find_server(), *flags], stderr=subprocess.DEVNULL)
        try:
            give_up = time.monotonic() + 30
            while not (text := "".join(p.read_text() for p in Path(folder).glob("*.ports"))).endswith("}"):
                if time.monotonic() > give_up:
                    raise SystemExit("nats-server did not start")
                time.sleep(0.05)
            os.environ["NATS_URL"] = json.loads(text)["nats"][0]
            yield
        finally:
            process.kill()
            process.wait()


async def templates(client: planbus.Client) -> dict[bool, Template]:
    app, made = planbus.App(), {}

    @app.tool(effect="read")
    async def look(fails: bool) -> str:
        if fails:
            raise planbus.ToolError("the depot is down")
        return "found"

    async with app.serve():
        for fails in False, True:
            run = await client.submit(plan={"steps": [{"id": "a", "tool": "look", "args": {"fails": fails}}]})
            await run.result(60)
            records = [record async for _, record in client._bus.log.read(run.id) if record]
            made[fails] = (await client.runs(limit=1))[0], records
    return made


async def copy_of(
    client: planbus.Client, source: Template, name: str, tenant: str, at: float
) -> list[Outgoing]:
    bus, replace, principal = client._bus, msgspec.structs.replace, {"tenant": tenant, "user": f"u-{name}"}
    messages = []
    for record in source[1]:
        events = [
            replace(each, submission=replace(each.submission, principal=principal))
            if isinstance(each, RunStarted)
            else each
            for each in record.events
        ]
        data = await bus.codec.encode(replace(record, run_id=name, at=at, events=events))
        messages.append(Outgoing(bus.subjects.of("log", name), data))
    end = replace(source[0], run_id=name, principal=principal, started_at=at)
    start = replace(end, status=planbus.RunStatus.PLANNING, error=None)
    return [*messages, *map(bus.indexes.run_message, [start, end] if end.error else [start])]


async def fill(count: int, now: float, since: float, until: float) -> dict[str, set[str]]:
    """The runs that each listing must find."""
    chance, expected = random.Random(1), {tenant: set[str]() for tenant in LISTED}
    async with planbus.connect() as client:
        sources, batch = await templates(client), []
        for n in range(count):
            at, name = now - DAYS * DAY * (1 - n / count), f"{chance.getrandbits(64):016x}"
            tenant = "large" if n % 2 else f"small-{chance.randrange(TENANTS)}"
            last_night = since <= at < until
            fails = chance.random() < (FAILING_LAST_NIGHT if last_night else FAILING)
            if fails and last_night and tenant in expected:
                expected[tenant].add(name)
            batch += await copy_of(client, sources[fails], name, tenant, at)
            if len(batch) >= BATCH or n == count - 1:
                await client._bus.store_all(batch)
                batch = []
    return expected


async def from_new_connection(tenant: str, since: float, until: float) -> tuple[float, set[str]]:
    began = time.perf_counter()
    async with planbus.connect() as client:
        where = {"tenant": tenant}
        runs = await client.runs(principal=where, status="failed", since=since, until=until, limit=10**6)
    return time.perf_counter() - began, {run.run_id for run in runs}


def from_new_process(tenant: str, since: float, until: float) -> tuple[float, set[str]]:
    flags = f"--principal tenant={tenant} --status failed --since {since} --until {until} --limit 1000000"
    began = time.perf_counter()
    out = subprocess.check_output([sys.executable, "-m", "planbus", "runs", *flags.split(), "--json"])
    return time.perf_counter() - began, {run["run_id"] for run in json.loads(out)}


def main(count: int) -> int:
    now, bars = time.time(), {}
    night = now - 15 * 3600, now - 3 * 3600
    with server():
        expected = asyncio.run(fill(count, now, *night))
        print(f"{count:,} runs stored in {time.time() - now:.0f} s", flush=True)
        for tenant, wanted in expected.items():
            seconds, found = asyncio.run(from_new_connection(tenant, *night))
            whole, printed = from_new_process(tenant, *night)
            print(
                f"tenant {tenant}: {len(found):,} failures in {seconds * 1000:.0f} ms from a new connection, "
                f"and in {whole * 1000:.0f} ms by `planbus runs`, with Python's start"
            )
            bars[f"the list of tenant {tenant} is exact"] = found == printed == wanted
            bars[f"tenant {tenant} is listed within {MAX_SECONDS:g} s"] = seconds < MAX_SECONDS
    return verdict(bars)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    if (runs := parser.parse_args().runs) < 1000:
        parser.error("--runs starts at 1000")
    sys.exit(main(runs))
