"""Whether a call is direct rests on time limits, which a starved machine would overrun."""

import pytest

from support.services import plan, step

_LIMITS = (
    "planbus.executor.fast_path._QUICK_SECONDS",
    "planbus.executor.pool._DIRECT_SECONDS",
    "planbus.executor.admission.FRESH_SECONDS",
    "planbus.executor.pool.FRESH_SECONDS",
    "planbus.executor.fast_path._SLOT_WAIT_SECONDS",
    "planbus.router.fast_path._BATCH_SECONDS",
    "planbus_bus.messaging.direct_calls._SILENCE_SECONDS",
    "planbus_bus.messaging.direct_receiver._HOLD_SECONDS",
)
#: The calls that are queued before a tool counts as quick.
STREAK = 8


@pytest.fixture
def unhurried(monkeypatch):
    for name in _LIMITS:
        monkeypatch.setattr(name, 60)


def chain(tool, length):
    steps = [step(f"s{i}", tool, n=f"${{s{i - 1}}}" if i else 0) for i in range(length)]
    return plan(*steps, answer=f"${{s{length - 1}}}")


async def ever_stored(client, area):
    return await client._bus.js.last_seq(client._bus.subjects.stream(area))
