"""Floods of calls, and where they wait."""

from planbus_bus.admin.stats import stats_of
from support.parts import stored
from support.services import eventually, plan, step


async def submit_calls(client, tenant, count, *, name=None, tool="work", **args):
    """One run that makes `count` calls at once."""
    each = step("a", tool, for_each=[name or tenant] * count, name="${item}", **args)
    return await client.submit(plan=plan(each, answer="${a}"), principal={"tenant": tenant})


async def until_waiting(client, count, pool="default:work"):
    """Until the pool has that many calls, live or held, that have not finished."""

    async def reached():
        loads = (await stats_of(client._bus, [])).pools
        return sum(load.waiting for load in loads if load.name == pool) == count

    await eventually(reached)


async def held(client):
    return [each for each in await stored(client._bus, "call") if ".@held." in each.subject]
