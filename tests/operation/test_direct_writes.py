"""Real processes end in the middle of chains of quick writes, which routers send directly."""

import signal
from collections import Counter
from functools import partial

import pytest

from planbus_schemas.codes import RunStatus
from support.services import events, eventually, plan, step

pytestmark = pytest.mark.slow

RUNS, LENGTH, CONCURRENCY = 8, 60, 2


def chain(name, length=LENGTH):
    steps = [
        step(f"s{i}", "charge", name=f"{name}-{i}", after=[f"s{i - 1}"] if i else []) for i in range(length)
    ]
    return plan(*steps)


async def start_chains(client, services):
    """Returns the runs once they are well under way, and the routers send writes directly."""

    async def is_direct():
        run = await client.submit(plan=chain(f"warm{len(services.entries())}", 20))
        await run.result(30)
        return (await events(run, "dispatched"))[-1].executor

    await eventually(is_direct)
    before = len(services.entries("start"))
    runs = [await client.submit(plan=chain(f"run{n}")) for n in range(RUNS)]
    await eventually(lambda: len(services.entries("start")) > before + 4 * RUNS)
    return runs


async def fate(run):
    """The run's last status, or `unknown` once one of its writes is in doubt. None until then."""
    status = (await run.status()).status
    return "unknown" if await events(run, "outcome_unknown") else status if status.ended else None


async def fates(runs):
    return Counter([await eventually(partial(fate, run), 60) for run in runs])


def starts(services):
    names = (entry["name"] for entry in services.entries("start"))
    return Counter(name for name in names if name.startswith("run"))


async def assert_each_write_ran_once(runs, services):
    assert await fates(runs) == {RunStatus.SUCCEEDED: RUNS}
    assert starts(services) == {f"run{n}-{i}": 1 for n in range(RUNS) for i in range(LENGTH)}


async def test_a_killed_router_repeats_no_write_and_leaves_none_in_doubt(client, services):
    router, _ = services.start()
    runs = await start_chains(client, services)
    router.kill()
    router.wait()
    services.start(executors=0)
    await assert_each_write_ran_once(runs, services)


async def test_a_drained_executor_repeats_no_write_and_leaves_none_in_doubt(client, services):
    _, executor, _ = services.start(executors=2)
    runs = await start_chains(client, services)
    executor.terminate()
    await assert_each_write_ran_once(runs, services)
    assert await eventually(lambda: executor.poll() is not None)
    assert executor.returncode == 0


async def test_a_killed_executor_repeats_no_write_and_leaves_few_in_doubt(client, services):
    _, executor, _ = services.start(executors=2, flags=("--concurrency", CONCURRENCY))
    runs = await start_chains(client, services)
    # Frozen first, so that the router sends it all that it may before the server notices its death.
    executor.send_signal(signal.SIGSTOP)

    async def any_has_a_fate():
        return any([await fate(run) for run in runs])

    await eventually(any_has_a_fate)
    executor.kill()
    found = await fates(runs)
    assert set(starts(services).values()) == {1}
    assert found[RunStatus.SUCCEEDED] + found["unknown"] == RUNS
    # Its slots may be full of queued or slow calls, while as many direct calls wait for them.
    assert found["unknown"] <= 2 * CONCURRENCY
