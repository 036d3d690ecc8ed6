"""The runs that triggers start: one for each tally that a client writes, each notice and each minute."""

import asyncio
import time
from collections import Counter
from datetime import UTC, datetime

from planbus.history.reader import History

NOTICES = "chaos.notices"
SOURCES = {
    "tally": {"fact": "tally/*"},
    "notice": {"subject": NOTICES},
    "minute": {"cron": "* * * * *", "catch_up": "all", "overlap": "allow"},
}
PLAN = {"steps": [{"id": "echo", "tool": "echo", "args": {"x": "${input.trigger}"}}], "answer": "${echo}"}


def cause_of(run_id, cause):
    if cause["name"] == "tally":
        return f"version {cause['version']} of {cause['key']}"
    if cause["name"] == "notice":
        return f"notice {run_id.rpartition('@m')[2]} of {cause['data']}"
    return f"the minute {cause['time']}"


def causes(world, notices, began, ended):
    """What must have fired. `notices` are the names of orders, by the sequence that the server gave each."""
    tallies = {key: values for key, values in world.items() if key.startswith("tally/")}
    minutes = range(int(began) // 60 * 60 + 60, int(ended), 60)
    return [
        *(f"version {n} of {key}" for key, values in tallies.items() for n in range(1, len(values) + 1)),
        *(f"notice {seq} of {name}" for seq, name in notices.items()),
        *(f"the minute {datetime.fromtimestamp(at, UTC).isoformat()}" for at in minutes),
    ]


async def fired(client, wanted, seconds):
    """How many runs have succeeded for each cause, once each has one or the time is up."""
    seen, give_up = {}, time.monotonic() + seconds
    while True:
        for run in await client.runs(limit=10**6):
            if run.run_id.startswith("chaos:") and run.status == "succeeded" and run.run_id not in seen:
                history = await History.load(client._bus.log, run.run_id)
                seen[run.run_id] = cause_of(run.run_id, history.run.end.answer)
        if set(wanted) <= set(seen.values()) or time.monotonic() > give_up:
            return Counter(seen.values())
        await asyncio.sleep(1)
