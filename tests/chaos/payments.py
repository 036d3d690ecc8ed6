"""The facts that orders wait for: a customer pays before its order is placed, or once its run waits."""

import asyncio
import contextlib
import secrets

from planbus_schemas.errors import BadInput

PREFIX = "payment/"
PAID = "paid "


def wait_of(order):
    return {"fact": PREFIX + order["name"], "until": {"type": "string", "pattern": f"^{PAID}"}}


async def pay(people, order):
    """A late payment is overwritten at once, so a router that is behind must find it in the past."""
    values = ["pending", PAID + secrets.token_hex(6)]
    if order["pays"] == "late":
        await _until_it_waits(people, order["name"])
        values.append("booked")
    for value in values:
        await people.insist(lambda value=value: people.client.world.put(PREFIX + order["name"], value))
    people.counts[f"payments that came {order['pays']}"] += 1


async def _until_it_waits(people, run_id):
    while True:
        # A child run is named before it has a log.
        with contextlib.suppress(BadInput):
            report = await people.insist(people.client.run(run_id).status)
            steps = report.steps.values()
            if report.status.ended or (report.status == "waiting" and any(step.waits_for for step in steps)):
                return
            run_id = next((step.child for step in steps if step.child), run_id)
        await asyncio.sleep(0.3)
