"""The faults that come with orders of their own. Each returns once those have had their time."""

import asyncio
import random

from chaos.orders import make_order
from chaos.stage import within
from support.hostile import HOSTILE

# Long, since a node may be down meanwhile, and the cores may be busy.
_SECONDS = 150
_LINK_BYTES_A_SECOND, _LARGE_BYTES = 500_000, 1_000_000
_BODY_BYTES, _MAX_RECIPIENTS = 2_000_000, 1000


def _order(name, fault, **changes):
    plain = {"kind": "plan", "approve": True, "busy": False, "delay": 0}
    return make_order(0, random.Random(fault.dice)) | {"name": f"{name}-{fault.dice}"} | plain | changes


async def _expect(people, name, what, condition):
    if not await within(_SECONDS, condition):
        people.ledger.note("stuck", name, what=what)


async def hostile_plans(people, fault):
    cases = random.Random(fault.dice).sample(sorted(HOSTILE), min(int(4 * fault.seconds), len(HOSTILE)))
    orders = [_order(case, fault, kind="hostile", **HOSTILE[case]._asdict()) for case in cases]
    await asyncio.gather(*(_expect(people, each["name"], "end", people.place(each).done) for each in orders))


async def wide_approvals(people, fault):
    """One large body for many recipients. Ten are approved, and then the run is cancelled."""
    width = min(int(100 * fault.seconds), _MAX_RECIPIENTS)
    order = _order("wide", fault, kind="wide", size=_BODY_BYTES, width=width)
    name, ending = order["name"], people.place(order)
    mails = [f"{name}/{number}" for number in range(0, width, width // 10)]
    people.wanted.update(mails)
    await _expect(people, name, "send its mail", lambda: all(people.ledger.find("effect", m) for m in mails))
    await people.insist(people.client.run(name).cancel)
    await _expect(people, name, "end", ending.done)


async def slow_link(people, fault):
    """All connections share the link, and a large result has to cross it while it is slow."""
    order, proxy = _order("large", fault, size=_LARGE_BYTES), people.stage.proxy
    proxy.rate = _LINK_BYTES_A_SECOND
    people.place(order)
    crossing = _expect(people, order["name"], "cross", lambda: people.ledger.find("wrote", order["name"]))
    await asyncio.gather(crossing, asyncio.sleep(fault.seconds))
    proxy.rate = None


async def rolling_deploy(people, fault):
    """One run has charged under the old release, and goes back to its planner under the new one."""
    order, stage = _order("parked", fault, kind="goal", parked=True), people.stage
    name, ending = order["name"], people.place(order)
    await _expect(people, name, "ask for approval", lambda: name in people.parked)
    stage.release += 1
    for service in stage.services:
        if service.role != "router":
            await service.replace()
    people.parked.setdefault(name, asyncio.Event()).set()
    await _expect(people, name, "end", ending.done)


WORKLOADS = {
    "hostile plans": hostile_plans,
    "wide approvals": wide_approvals,
    "slow link": slow_link,
    "rolling deploy": rolling_deploy,
}
