"""An app whose triggers a test chooses, and ways to fire them and to read what followed."""

import time
from pathlib import Path

from msgspec.structs import replace

from planbus import Answer, App, SyncContext
from planbus.hosting.app import definition_of
from planbus.hosting.roles import Roles, host
from support.services import eventually

PAY = {"steps": [{"id": "pay", "tool": "pay"}], "answer": "${pay}"}


def shop(**triggers):
    """A run of a goal answers with that goal and with what fired."""
    app = App("shop")
    app.planner(lambda state: Answer({"goal": state.goal, **state.input["trigger"]}))

    @app.tool(effect="write")
    def pay() -> str:
        return "paid"

    @app.tool(effect="write")
    def bump(key: str, value: int, ctx: SyncContext) -> None:
        ctx.world.put(key, value + 1)

    for name, options in triggers.items():
        app.trigger(name, **({} if "plan" in options else {"goal": "Go"}) | options)
    return app


def service(app, *, router=False, file="shop.py"):
    roles = Roles(app=definition_of(app), file=str(Path(file).resolve()), executor=True, planner=True)
    roles.router = "service" if router else None
    return host(roles, None, None)


def router():
    return host(Roles(router="service"), None, None)


async def publish(client, subject, *bodies):
    """As any NATS client would, and stored by the time that this returns."""
    for body in bodies:
        await client._bus.js.store(subject, body if isinstance(body, bytes) else str(body).encode())


async def answers(client, count, field):
    """That field of what fired each run, once that many have ended. There may be no more."""

    async def enough():
        runs = await client.runs(limit=count + 10)
        return len(runs) >= count and all(run.status.ended for run in runs) and runs

    runs = await eventually(enough)
    assert len(runs) == count
    return sorted([(await client.run(run.run_id).result()).answer[field] for run in runs], key=str)


async def state_of(client, name, condition=lambda state: state):
    async def read():
        state = (await client._bus.triggers.get(f"shop:{name}")).state
        return state if state and condition(state) else None

    return await eventually(read)


async def rewind(client, name, seconds):
    """Leave a cron trigger as if no router had looked at it for that long."""
    triggers, key = client._bus.triggers, f"shop:{name}"
    version, state = await triggers.get(key)
    assert await triggers.swap(key, replace(state, position=int(time.time() - seconds)), version)


def hourly_just_past():
    """A cron, and its last time, which was a few minutes ago. The next is far beyond the end of any test."""
    at = int(time.time()) // 60 * 60 - 300
    return f"{time.gmtime(at).tm_min} * * * *", at
