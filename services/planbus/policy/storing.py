"""What a service does about stored policies when it starts, and which policies a deployment refuses."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from planbus.policy.select import PolicyData, app_refusal, refusal
from planbus_bus.bus import Bus
from planbus_bus.presence import someone_answers
from planbus_bus.restores import answering
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Submit

log = logging.getLogger("planbus")


def refusal_on(bus: Bus, submission: Submit) -> str | None:
    """Why a submission may not bring its policy, by the registry as it was last read."""
    if submission.policy is not None and bus.connection.rights.listed:
        # A client could otherwise allow itself what only an approver may.
        return "Under accounts, a run cannot bring a policy. Have an admin run `planbus policy apply FILE`."
    return refusal(bus.registry.policies, submission)


@asynccontextmanager
async def serving_app(
    bus: Bus, app: str, policy: PolicyData | None, *, by: str, source: str, lasts: bool
) -> AsyncIterator[None]:
    """Stores an app's policy, since any router may get its runs, also while the app is down."""
    holders = bus.subjects.of("rollcall", "policy", app)
    await bus.registry.refresh()
    if policy is not None:
        if why := app_refusal(bus.registry.policies, app, policy):
            raise BadInput(why)
        subscription = await answering(bus.connection, holders)
        try:
            await bus.policies.set(app, policy, by=by, source=source, lasts=lasts)
            yield
        finally:
            await subscription.close()
        return
    stored = bus.registry.policies.get(app)
    if stored and stored.policy is not None and not stored.lapsed:
        if stored.lasts:
            log.warning(
                'App "%s" keeps the policy that `%s` set. `planbus policy clear --to %s` removes it.',
                *(app, stored.source, app),
            )
        elif not await someone_answers(bus.connection, holders):
            # A program's policy is in its code, so one that has none has not forgotten a flag.
            await bus.policies.set(app, stored.policy, by=by, source=source, lasts=False, lapsed=True)
    yield
