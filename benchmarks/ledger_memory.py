"""The memory that a router's view of the ledger takes for each run that has spent, with no server."""

import time
import tracemalloc
import uuid
from typing import cast

import msgspec

from planbus.policy.ledger import Ledger
from planbus.router.accounting import LedgerView
from planbus_bus.bus import Bus
from planbus_schemas.budgets import RunUsage, Spending, Use

RUNS = 100_000
TENANTS = 100


def stored_entry(number: int, now: int) -> bytes:
    """That of a run in which a model planned and one tool reported a cost."""
    model, tool = Use(usd=0.002, tokens=1500), Use(usd=0.01)
    entry = RunUsage(
        at=now,
        records=6,
        app="shop",
        tenant=f"tenant-{number % TENANTS}",
        spending=(Spending(now, tool), Spending(now, model, "openai:gpt-6.1-sol")),
        prices={"shop:@planner": model, "shop:search": tool},
    )
    return msgspec.json.encode(entry)


def main() -> None:
    now = int(time.time()) // 60 * 60
    view = LedgerView(cast(Bus, None))
    view.ledger = Ledger(["day"])
    tracemalloc.start()
    for number in range(RUNS):
        # Decoded as the store does it, so that entries share no more strings than they do in a router.
        entry = msgspec.convert(msgspec.json.decode(stored_entry(number, now)), RunUsage)
        view.note(uuid.uuid4().hex[:16], number + 1, entry)
    size, _ = tracemalloc.get_traced_memory()
    assert len(view.ledger.entries) == RUNS
    print(f"{RUNS:,} runs: {size / 1e6:.0f} MB, or {size / RUNS / 1000:.2f} kB for each")


if __name__ == "__main__":
    main()
