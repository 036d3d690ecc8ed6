"""Records a store with this version of planbus, in the next numbered folder: `make record-store`."""

import asyncio
import gzip
import json
import os
import tempfile
import time
from pathlib import Path

import planbus
from planbus.admin.backups.transfer import back_up
from planbus.hosting.roles import Roles, host
from planbus.policy.policy import Policy
from planbus.router.cluster_view import ClusterView
from planbus.router.poison_runs import fail_run
from planbus_bus.access.identity import named_identity
from planbus_schemas.messages import WorldKeys
from stores.office import FOLDERS, LARGE, POLICY, market, office, shop
from stores.recordings import FORMATS, NAMESPACE, RECORDINGS, recorded, seen_by, streams_of
from support.agents import FRAMEWORKS
from support.model_server import ModelServer
from support.parts import pulling, stored
from support.scripted import call
from support.servers import Server
from support.services import asked, eventually


def step(id, tool, after=None, **args):
    return {"id": id, "tool": tool, "args": args, "after": [after] if after else []}


def plan(*steps):
    return {"steps": list(steps), "answer": f"${{{steps[-1]['id']}}}"}


ENDING = {
    "finished": plan(
        step("each", "echo", text="${item}") | {"for_each": ["a", "b"]},
        step("spare", "refuse") | {"fallbacks": [{"tool": "echo", "args": {"text": "spare"}}]},
        step("big", "large"),
    ),
    "failed": plan(
        step("pay", "charge", name="paid") | {"undo": {"tool": "charge", "args": {"name": "refunded"}}},
        step("ship", "refuse", "pay"),
    ),
    "stuck": plan(step("pay", "charge", name="kept"), step("ship", "refuse", "pay")),
    "parent": plan({"id": "child", "app": "default", "goal": "charge child"}),
    "rejected": plan(step("say", "echo", text=17)),
    "deleted": plan(step("say", "echo", text="bye")),
}
PARKED = {
    "approval": plan(
        step("big", "large"),
        step("pay", "wire", "big", name="wired"),
        step("n", "size", "pay", text="${big}"),
    ),
    "asking": plan(step("book", "book")),
    "unknown": plan(step("call", "crash")),
    "family": plan({"id": "child", "app": "default", "goal": "wire relayed"}),
    "assuming": plan(step("pay", "wire", name="assumed") | {"assumes": {"open": {"const": True}}}),
    "cancelled": plan(step("pay", "wire", name="never")),
    "unread": plan(step("pay", "wire", name="never")),
}
WAITING = plan(
    step("no", "echo", text="never") | {"when": {"${input.mode}": {"const": "on"}}},
    {"id": "hook", "wait": {"fact": "hook", "until": {"const": "came"}}, "after": ["no"]},
)
# Once the tool has proved quick, its calls are direct. The last is then slow enough to be probed.
DIRECT = plan(*(step(f"s{n}", "pause", n and f"s{n - 1}", seconds=4 * (n == 20)) for n in range(21)))
SHARING = plan(
    step("big", "large"),
    step("each", "file", text="${big}", folders="${input.folders}") | {"for_each": [1, 2]},
)


async def write_the_world(world):
    await world.put("stock/widget", 5, expect_version=0)
    await world.update("stock/widget", lambda n: n - 1)
    await world.put_many({"manual": LARGE, "gone": 1, "open": True})
    await world.delete("gone")
    await world.put("colour", "red", ttl=86_400, evidence={"seen": "today"})
    for author, count, confidence in ("sensor", 3, 0.4), ("stocktake", 7, 0.9):
        await world.propose("stock/bolt", count, author=author, confidence=confidence)
        await world.propose("owner", author, author=author)


async def drained(bus):
    return not await stored(bus, "inbox")


async def park_an_agent(client, framework):
    with ModelServer() as model:
        model.script = [call("lookup", order=17), call("refund", order=17)]
        async with shop(framework, model.url).serve():
            await asked(await client.submit("Refund 17", app=framework, run_id=framework))


async def serve_a_tenant(client):
    def buying(run_id, usd):
        bought = plan(step("a", "buy", usd=usd))
        return client.submit(plan=bought, app="market", run_id=run_id, principal={"tenant": "acme"})

    await client._bus.tokens.create(
        named_identity("ada", ("approver",), time.time() + 86_400, tenant="acme"), "ada"
    )
    keys = WorldKeys(write=["acme/*"])
    await client._bus.tokens.create(
        named_identity("bank", ("webhook",), time.time() + 86_400, tenant="acme", world=keys), "ada"
    )
    large = {"tool": "buy", "args": {"properties": {"usd": {"minimum": 5}}}, "review": "ask"}
    budgets = [{"per": "tenant", "window": "month", "usd": 100}]
    async with market().serve(policy={"rules": [large], "budgets": budgets}):
        await asked(corrected := await buying("corrected", 9))
        await corrected.approve(args={"usd": 6})
        await (unsold := await buying("unsold", -1)).result(60)
        await asyncio.gather(corrected.result(60), (await unsold.retry()).result(60))
        await client.pause("market:buy", reason="stocktaking")
        await buying("held", 1)
        await eventually(client._bus.calls.held.exists)
        await eventually(lambda: drained(client._bus))


async def fill(client):
    await serve_a_tenant(client)
    for framework in FRAMEWORKS:
        await park_an_agent(client, framework)
    async with office().serve(policy=POLICY):
        await (await client.submit(plan=DIRECT, run_id="direct")).result(60)
        await write_the_world(client.world)
        dispute = f"dispute-{(await client.world.get('owner')).revision}"
        await eventually(client.run(dispute)._run.exists)
        runs = {name: await client.submit(plan=p, run_id=name) for name, p in (ENDING | PARKED).items()}
        planned = await client.submit("charge planned", run_id="planned", principal={"user": "ada"})
        for run in planned, *(runs[name] for name in ENDING):
            await run.result(60)
        for run in client.run(dispute), *(runs[name] for name in PARKED):
            await asked(run)
        await asked(await client.submit(plan=SHARING, input={"folders": FOLDERS}, run_id="sharing"), 2)
        waiting = await client.submit(plan=WAITING, input={"mode": "off"}, run_id="waiting")
        await eventually(waiting._run.waits_for_person)
        fixed = plan(ENDING["stuck"]["steps"][0], step("ship", "echo", "pay", text="shipped"))
        await (await runs["stuck"].fork(plan=fixed, run_id="fork")).result(60)
        await (await client.submit("charge follow-up", run_id="follow-up", follows="stuck")).result(60)
        await (await client.thread("talk").send("charge talked", id="m1")).result(60)
        await asked(await client.thread("talk").send("wire wrong", id="m2"))
        await runs["cancelled"].cancel(by="ada")
        await runs["cancelled"].result(60)
        await runs["deleted"].delete(by="ada")
        await eventually(lambda: drained(client._bus))
    await runs["unread"].cancel(by="ada")
    async with pulling(client._bus.inbox.partitions) as take:
        await fail_run(client._bus, ClusterView(client._bus), "router", [await take()], replay=False)
    # With a router alone a call stays in its queue, and with none a submission does.
    async with host(Roles(router="service", policy=Policy.parse(POLICY)), None, None):
        await client.submit(plan=plan(step("pay", "charge", name="queued")), run_id="queued")
        await eventually(
            lambda: client._bus.js.last(
                client._bus.subjects.stream("call"), client._bus.subjects.queue("default:charge")
            )
        )
        await eventually(lambda: drained(client._bus))
    await client.submit("charge unseen", run_id="unseen")


async def record(folder):
    async with planbus.connect(author="ada") as client:
        await fill(client)
        data = {"at": time.time(), "formats": FORMATS, "seen": await seen_by(client)}
        text = json.dumps(data | {"streams": await streams_of(client._bus)}, indent=1)
        folder.mkdir()
        await back_up(client._bus, folder / "store.backup")
        (folder / "store.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def main():
    folder = RECORDINGS / str(max((int(each.name) for each in recorded()), default=0) + 1)
    for name in [name for name in os.environ if name.startswith(("NATS_", "OTEL_", "PLANBUS_REPLICAS"))]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as scratch:
        server = Server(Path(scratch))
        os.environ.update(NATS_URL=server.url, PLANBUS_NAMESPACE=NAMESPACE)
        try:
            asyncio.run(record(folder))
        finally:
            server.kill()
    print(f"Recorded tests/stores/{folder.name}. Commit it, and keep the earlier ones.")


if __name__ == "__main__":
    main()
