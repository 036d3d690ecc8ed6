"""Real processes on a three-node cluster on loopback, under faults. docs/verification.md has the method.

The seed fixes the orders and the faults. Where each fault lands also depends on timing.
"""

import argparse
import asyncio
import logging
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import planbus
from chaos.faults import KINDS, SECONDS
from chaos.stage import staged
from chaos.trial import Trial
from chaos.verdict import judge
from planbus.common.threads import run_loop

ROUTER_MB = 300


def table(title, counts):
    print(f"\n{title}")
    for name, count in counts.items():
        print(f"{count:>8}  {name}")


async def main(options, folder):
    for number in signal.SIGTERM, signal.SIGHUP:
        asyncio.get_running_loop().add_signal_handler(number, asyncio.current_task().cancel)
    began = time.monotonic()
    async with (
        asyncio.timeout(options.seconds),
        staged(folder) as stage,
        planbus.connect(stage.cluster.url) as client,
    ):
        kinds = options.only or KINDS
        trial = Trial(stage, client, options.seed, options.runs, options.faults, kinds, options.longest)
        await trial.run()
        evidence = await trial.evidence()
    wrong = judge(evidence) | {
        "services that died by themselves": stage.deaths,
        f"routers that took over {ROUTER_MB} MB": [
            f"{name} took {peak} MB" for name, peak in stage.router_peaks.items() if peak > ROUTER_MB
        ],
        "orders never accepted": ["an order"] * (len(trial.people.orders) - len(evidence.orders)),
        "faults that found no run open": ["a fault"] * (options.faults - trial.landed.total()),
    }
    table(
        f"Faults: {trial.landed.total()}, of which {trial.amid_calls.total()} came just after a call began",
        dict(sorted(trial.landed.items())),
    )
    outcomes = Counter(
        str(evidence.runs[name]["status"]) for name in evidence.orders if name in evidence.runs
    )
    table(f"Runs: {len(evidence.orders)}", outcomes | Counter(o["kind"] for o in evidence.orders.values()))
    work = {
        "calls dispatched": trial.events["dispatched"],
        "direct writes among them": trial.events["direct write"],
        "effects in the ledger": len(evidence.noted("effect")),
        "versions in the world": sum(map(len, evidence.world.values())),
        "triggered runs": evidence.fired.total(),
        "waits for a fact": trial.events["wait_began"],
        "retries": trial.events["retrying"],
        "unknown outcomes": trial.events["outcome_unknown"],
        "late results": trial.events["late_result"],
        "nodes that a full disk made unhealthy": stage.failed_disks,
        "MB in the largest router": max(stage.router_peaks.values(), default=0),
        "services that gave up at their start": stage.false_starts,
    }
    table("Work", work | dict(sorted(trial.people.counts.items())))
    table("Must be 0", {title: len(found) for title, found in wrong.items()})
    for title, found in wrong.items():
        for line in found[:10]:
            print(f"{title}: {line}")
    print(f"\nSeed {options.seed}, {time.monotonic() - began:.0f} s.")
    return not any(wrong.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=103)
    parser.add_argument("--only", action="append", choices=KINDS, help="a kind of fault; may be repeated")
    parser.add_argument("--longest", type=float, default=max(SECONDS), help="cut faults to so many seconds")
    parser.add_argument("--seconds", type=float, default=3600, help="fail if it takes longer")
    parser.add_argument("--keep", action="store_true", help="keep the logs and stores of a pass too")
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith(("NATS_", "PLANBUS_", "OTEL_"))]:
        if name != "PLANBUS_NATS_SERVER":
            del os.environ[name]
    folder, passed = Path(tempfile.mkdtemp(prefix="planbus-chaos-")), False
    logging.basicConfig(filename=folder / "client.log", format="%(asctime)s %(message)s")
    try:
        passed = run_loop(main(options, folder))
    except TimeoutError:
        print(f"It did not end in {options.seconds:g} s.")
    except (KeyboardInterrupt, asyncio.CancelledError):
        print("Interrupted.")
    finally:
        if passed and not options.keep:
            shutil.rmtree(folder)
        print("Passed." if passed else "FAILED.", f"See {folder}" * folder.exists())
    sys.exit(not passed)
