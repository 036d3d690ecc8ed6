"""How many ten-step runs succeed when one call in ten comes back wrong, with recovery on and off.

python benchmarks/recovery.py [--runs 1000] [--seed 1] [--nats URL] [--json]

Each run adds up an account's ten entries in a SQLite ledger, one a step, and its answer is compared with
SQL's own sum. A running total ends in two check digits that make it a multiple of 97, as in an IBAN, so a
plan can expect a sound total without knowing which. A garbled total has one digit changed, which that check
always detects: this measures recovery from the faults that `expect` can see, and no others.
"""

import argparse
import asyncio
import json
import math
import os
import random
import secrets
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import planbus
from planbus import App, GiveUp, Intent, Plan, Retry, State, Step, ToolError

STEPS = 10
FAULT_RATE = 0.1
AT_ONCE = 100


@dataclass
class Mode:
    name: str
    policy: dict[str, Any]
    planner: bool
    expect: bool


MODES = [
    Mode("recovery off", {"retries": {"attempts": 1}}, planner=False, expect=True),
    Mode("recovery on", {}, planner=True, expect=True),
    Mode("control: no expect", {}, planner=True, expect=False),
]


@dataclass
class Tally:
    right: int
    wrong: int
    failed: int
    calls: int
    faults: dict[str, int]
    seconds: float


def fill_ledger(ledger: sqlite3.Connection, runs: int, seed: int) -> None:
    dice = random.Random(seed)
    entries = [(run, step, dice.randrange(1, 1_000_000)) for run in range(runs) for step in range(STEPS)]
    with ledger:
        ledger.execute("CREATE TABLE entries (account, entry, cents, PRIMARY KEY (account, entry))")
        ledger.executemany("INSERT INTO entries VALUES (?, ?, ?)", entries)


def make_app(ledger: sqlite3.Connection, seed: int, outcomes: Counter[str]) -> App:
    app = App()
    tries: Counter[tuple[int, int]] = Counter()

    @app.tool(effect="read")
    async def add_entry(account: int, entry: int, total: int) -> int:
        """Add one entry to a running total. Both totals end in check digits."""
        tries[account, entry] += 1
        dice = random.Random(f"{seed}/{account}/{entry}/{tries[account, entry]}")
        fault = dice.choice(["transient", "definite", "garbled"]) if dice.random() < FAULT_RATE else "none"
        outcomes[fault] += 1
        if fault == "transient":
            raise Retry("the ledger is busy")
        if fault == "definite":
            raise ToolError("the ledger refused the request")
        query = "SELECT cents FROM entries WHERE account = ? AND entry = ?"
        cents: int = total // 100 + ledger.execute(query, (account, entry)).fetchone()[0]
        check_digits = -cents * 100 % 97
        return (garble(cents, dice) if fault == "garbled" else cents) * 100 + check_digits

    return app


def garble(number: int, dice: random.Random) -> int:
    digits = list(str(number))
    place = dice.randrange(len(digits))
    digits[place] = dice.choice([digit for digit in "0123456789" if digit != digits[place]])
    return int("".join(digits))


def try_again(state: State) -> Intent:
    """Knows nothing of the job. Offering a plan again keeps its finished steps and redoes the failed."""
    if state.plan and state.reason in ("failure", "contradiction"):
        return state.plan
    return GiveUp(f"nothing to try again ({state.reason})")


def plan_for(account: int, expect: bool) -> Plan:
    steps = [
        Step(
            id=f"add{n}",
            tool="add_entry",
            args={"account": account, "entry": n, "total": f"${{add{n - 1}}}" if n else 0},
            expect={"multipleOf": 97} if expect else None,
        )
        for n in range(STEPS)
    ]
    return Plan(steps=steps, answer=f"${{add{STEPS - 1}}}")


async def measure(mode: Mode, ledger: sqlite3.Connection, seed: int, url: str | None) -> Tally:
    sums = dict(ledger.execute("SELECT account, sum(cents) FROM entries GROUP BY account"))
    outcomes: Counter[str] = Counter()
    app = make_app(ledger, seed, outcomes)
    if mode.planner:
        app.planner(try_again)
    namespace, room = f"recovery-{secrets.token_hex(4)}", asyncio.Semaphore(AT_ONCE)
    async with (
        app.serve(url, namespace=namespace, policy=mode.policy, concurrency=AT_ONCE),
        planbus.connect(url, namespace=namespace) as client,
    ):

        async def verdict(account: int) -> str:
            async with room:
                run = await client.submit(plan=plan_for(account, mode.expect))
                outcome = await run.result(timeout=600)
            if outcome.status != "succeeded":
                return "failed"
            return "right" if outcome.answer // 100 == sums[account] else "wrong"

        began = time.perf_counter()
        verdicts = Counter(await asyncio.gather(*map(verdict, sums)))
        seconds = time.perf_counter() - began
    faults = {kind: count for kind, count in sorted(outcomes.items()) if kind != "none"}
    return Tally(verdicts["right"], verdicts["wrong"], verdicts["failed"], outcomes.total(), faults, seconds)


def missed_bars(off: Tally, on: Tally, control: Tally, runs: int) -> list[str]:
    chance = (1 - FAULT_RATE) ** STEPS
    noise = 4 * math.sqrt(runs * chance * (1 - chance))
    bars = {
        f"with recovery off, about {chance:.0%} succeed": abs(off.right - runs * chance) <= noise,
        "with recovery, at least 99% succeed": on.right * 100 >= runs * 99,
        "with expect, no run succeeds with a wrong answer": off.wrong == on.wrong == 0,
        "without expect, some run does": control.wrong > 0,
    }
    return [bar for bar, met in bars.items() if not met]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--nats", metavar="URL", help="a server to leave the runs on; by default, its own")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be 1 or more")

    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        closing(sqlite3.connect(Path(folder, "ledger.db"))) as ledger,
    ):
        os.environ.pop("NATS_URL", None)
        os.environ["PLANBUS_HOME"] = str(Path(folder, "home"))
        fill_ledger(ledger, options.runs, options.seed)
        tallies = {
            mode.name: asyncio.run(measure(mode, ledger, options.seed, options.nats)) for mode in MODES
        }

    if options.json:
        print(json.dumps({name: asdict(tally) for name, tally in tallies.items()}))
    else:
        print(f"{options.runs:,} runs of {STEPS} steps, seed {options.seed}")
        print(f"{'':18} {'right':>7} {'failed':>7} {'wrong success':>14} {'calls':>7} {'seconds':>8}  faults")
        for name, t in tallies.items():
            counts = f"{t.right / options.runs:7.1%} {t.failed:7} {t.wrong:14} {t.calls:7} {t.seconds:8.1f}"
            print(f"{name:18} {counts}  {', '.join(f'{n} {kind}' for kind, n in t.faults.items())}")
    off, on, control = tallies.values()
    if missed := missed_bars(off, on, control, options.runs):
        sys.exit(f"Missed, with seed {options.seed}: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
