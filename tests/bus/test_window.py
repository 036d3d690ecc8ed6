import asyncio

import pytest

from planbus_bus.transport import window
from planbus_bus.transport.window import LARGEST, SMALLEST, TransferWindow


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = 100.0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(window, "time", clock := Clock())
    return clock


async def cross(link, clock, seconds):
    """Fill the window, and have all of it arrive after that long."""
    transfers = [await link.acquire(SMALLEST) for _ in range(link.limit // SMALLEST)]
    clock.now += seconds
    for transfer in transfers:
        link.release(transfer, SMALLEST)


async def test_the_window_follows_the_link_and_starts_small_after_being_idle(clock):
    link = TransferWindow()
    for _ in range(8):
        await cross(link, clock, 0.01)
    assert link.limit == LARGEST
    await cross(link, clock, 10)
    assert link.limit == SMALLEST
    await cross(link, clock, 0.01)
    assert link.limit > SMALLEST
    clock.now += 5
    assert link.limit == SMALLEST


async def test_a_smaller_value_goes_first_unless_the_larger_has_waited_long(clock):
    link, order = TransferWindow(), []

    async def send(name, part_of):
        transfer = await link.acquire(SMALLEST, part_of)
        order.append(name)
        link.release(transfer, 0)

    held = await link.acquire(SMALLEST)
    tasks = [asyncio.create_task(send("old and large", 8 << 20))]
    await asyncio.sleep(0)
    clock.now += 600
    tasks += [asyncio.create_task(send(*each)) for each in [("large", 8 << 20), ("small", 0)]]
    await asyncio.sleep(0)
    link.release(held, 0)
    await asyncio.gather(*tasks)
    assert order == ["old and large", "small", "large"]


@pytest.mark.parametrize("admitted", [False, True])
async def test_a_sender_that_is_cancelled_releases_its_bytes(clock, admitted):
    link = TransferWindow()
    held = await link.acquire(SMALLEST)
    waiting = asyncio.create_task(link.acquire(SMALLEST))
    await asyncio.sleep(0)
    for step in [lambda: link.release(held, 0), waiting.cancel][:: 1 if admitted else -1]:
        step()
    await asyncio.wait([waiting])
    assert waiting.cancelled()
    assert (await asyncio.wait_for(link.acquire(LARGEST), 30)).in_flight == LARGEST
