"""A tool's writes apply once, although its executor dies between the write and the result."""

import signal
from collections import Counter
from pathlib import Path

import pytest

import planbus
from support.services import eventually, plan, step

APP = Path(__file__).parents[1] / "support" / "counter_app.py"
CALLS, EACH = 200, 10
# The calls that wait to be killed, and after how many of their writes.
STALLS = {10: EACH, 50: 1, 90: EACH, 130: EACH // 2, 170: EACH}


@pytest.mark.timeout(300)
@pytest.mark.slow
async def test_increments_from_executors_that_are_killed_all_apply_once(services):
    flags = ["--concurrency", 1]
    services.start(executors=2, app=APP, flags=flags, policy={"retries": {"attempts": 10, "backoff": 0}})
    items = [{"name": str(n), "stall": STALLS.get(n, 0)} for n in range(CALLS)]
    counting = step(
        "a", "count", for_each=items, name="${item.name}", times=EACH, stall_after="${item.stall}"
    )
    async with planbus.connect() as client:
        run = await client.submit(plan=plan(counting, answer="${a}"))
        marks = {services.folder / f"stalled-{n}" for n in STALLS}
        while marks:
            mark = await eventually(lambda: next(filter(Path.is_symlink, marks), None), 90)
            marks.remove(mark)
            doomed = services.by_pid(int(mark.readlink().name))
            doomed.kill()
            assert doomed.wait() == -signal.SIGKILL
            services.spawn("executor", "--app", APP, *flags)
        outcome = await run.result(90)
        steps = (await run.status()).steps
        versions = await client.world.history("count")

    assert outcome.status == "succeeded", outcome.error
    assert all(steps[f"a[{n}]"].attempts > 1 for n in STALLS)
    assert [(fact.version, fact.value) for fact in versions] == [(n, n) for n in range(1, 2001)]
    assert Counter(fact.step for fact in versions) == {f"a[{n}]": EACH for n in range(CALLS)}
    # A repeated write gave back what it wrote the first time.
    assert outcome.answer == [[it.value for it in versions if it.step == f"a[{n}]"] for n in range(CALLS)]
