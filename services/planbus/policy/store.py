"""Stores a service's policy when it starts, and says which policies a namespace refuses."""

import logging
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from msgspec.structs import replace

from planbus.common.json_values import same
from planbus.policy.select import PolicyData, app_refusal, refusal
from planbus_bus.bus import Bus
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Submit
from planbus_schemas.stored import Owner, PolicyVersion

log = logging.getLogger("planbus")

DEFAULT_RETENTION = 7 * 86_400
#: The start of the `source` of a policy that this command stored.
APPLY = "planbus policy apply"


def submission_refusal(bus: Bus, submission: Submit) -> str | None:
    """Why a submission may not bring its policy, by the registry as it was last read."""
    if submission.policy is not None and bus.restricted:
        # A client could otherwise allow itself what only an approver may.
        return "Under accounts, a run cannot bring a policy. Have an admin run `planbus policy apply FILE`."
    return refusal(bus.registry.policies, submission)


def is_applied(version: PolicyVersion | None) -> bool:
    return version is not None and version.source.startswith(APPLY)


async def is_superseded(bus: Bus, policy: PolicyData) -> bool:
    """Whether a router last started with this same policy, and another has been applied since."""
    current = await bus.policies.get(None)
    if not (current and is_applied(current)) or same(current.policy, policy):
        return False
    async with aclosing(bus.policies.history(None)) as versions:
        started_with = await anext((each.policy async for each in versions if not is_applied(each)), None)
    if not same(started_with, policy):
        return False
    bus.registry.remember_policy(None)
    log.warning(
        "--policy has not changed since a router last started with it, so version %d stays in force, which "
        "`%s` set. To go back, apply the router's file.",
        *(current.version, current.source),
    )
    return True


@asynccontextmanager
async def serving_app(
    bus: Bus, app: str, policy: PolicyData | None, *, owner: Owner, by: str, source: str, lasts: bool
) -> AsyncIterator[None]:
    """Stores an app's policy, since any router may get its runs, also while the app is down."""
    await bus.registry.refresh()
    stored = bus.registry.policies.get(app)
    if stored and stored.policy is None:
        stored = None
    if policy is not None:
        if why := app_refusal(bus.registry.policies, app, policy):
            raise BadInput(why)
        obstacle = await _obstacle(bus, app, stored, owner, lasts=lasts) if stored else None
        if stored and obstacle and not same(stored.policy, policy):
            raise BadInput(
                f'App "{app}" has a policy that {obstacle}, and this one differs. Give this app another '
                f"name, use another namespace, or remove that policy with `planbus policy clear --to {app}`."
            )
        subscription = await bus.answer_roll_call("policy", app)
        try:
            if obstacle:
                bus.registry.remember_policy(app)
            else:
                owner = _with_earlier_retention(bus, app, stored, owner)
                await bus.policies.set(app, policy, by=by, source=source, lasts=lasts, owner=owner)
            yield
        finally:
            await subscription.close()
        return
    if stored and not stored.lapsed:
        if stored.lasts:
            log.warning(
                'App "%s" keeps the policy that `%s` set. `planbus policy clear --to %s` removes it.',
                *(app, stored.source, app),
            )
        elif not await bus.has_live("policy", app):
            # A program's policy is in its code, so its absence is deliberate, unlike a forgotten flag.
            await bus.policies.set(
                app, stored.policy, by=by, source=source, lasts=False, lapsed=True, owner=stored.owner
            )
    yield


def _is_same_owner(a: Owner, b: Owner) -> bool:
    """Each release may be deployed to a folder of its own, and unrelated files are often both main.py."""
    return a.file == b.file and (a.folder == b.folder or bool({*a.tools} & {*b.tools}))


async def _obstacle(bus: Bus, app: str, stored: PolicyVersion, owner: Owner, *, lasts: bool) -> str | None:
    """Why the stored policy is not this owner's to replace."""
    if stored.lasts and not lasts:
        return f"`{stored.source}` set"
    if not stored.owner or _is_same_owner(stored.owner, owner):
        return None
    return f"{stored.owner.file} is running with" if await bus.has_live("policy", app) else None


def _with_earlier_retention(bus: Bus, app: str, stored: PolicyVersion | None, owner: Owner) -> Owner:
    """`owner`, with the retention that still applies to the runs of the app's earlier owners."""
    before = stored.owner if stored else None
    if before and _is_same_owner(before, owner):
        return replace(owner, since=before.since, earlier_retention=before.earlier_retention)
    registered = {spec.name for spec in bus.registry.tools().values() if spec.app == app}
    if not stored and registered <= {*owner.tools}:
        return owner
    policy = (stored and stored.policy) or {}
    due = [
        policy.get("retention", DEFAULT_RETENTION),
        *(rule.get("retention", 0) for rule in policy.get("rules", ())),
        before.earlier_retention if before else 0,
    ]
    return replace(owner, since=time.time(), earlier_retention="forever" if "forever" in due else max(due))
