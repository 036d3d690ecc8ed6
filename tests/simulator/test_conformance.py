"""The same scripts, against the model and against a real nats-server, must see the same."""

import asyncio
import base64
import itertools
import json
import random
import time
from datetime import UTC, datetime

import nats.aio.client
import pytest

from planbus_bus.provisioning.streams import stream_settings
from planbus_bus.subjects import Subjects
from simulator.loop import Kernel, Process
from simulator.model import client as model
from simulator.model.server import Server as Model
from simulator.model.streams import EXPECTED, ID
from support.cluster import Cluster
from support.servers import Server

SUBJECTS = Subjects("same")
ROOT = SUBJECTS.root
_HEADERS = (
    "Status",
    "Nats-Sequence",
    "Nats-Num-Pending",
    "Nats-Pending-Messages",
    "Nats-Scheduler",
    ID,
    "Mine",
)


class Probe:
    """A bare client that writes down what it sees. Its streams have the shapes that planbus gives them."""

    def __init__(self, connect, clock, restart=None, replicas=1):
        self.connect, self.clock, self.restart, self.replicas = connect, clock, restart, replicas
        self.seen = []
        self._numbers = itertools.count()

    async def open(self, *areas):
        self.client = await self.connect()
        for area in areas:
            config = {"name": area, "subjects": [SUBJECTS.under(area)], "allow_direct": True}
            config |= stream_settings(SUBJECTS)[area] | {"num_replicas": self.replicas}
            assert "error" not in await self.api(f"STREAM.CREATE.{area}", config)

    async def listen(self, subject):
        heard = asyncio.Queue()
        return heard, await self.client.subscribe(subject, cb=heard.put)

    async def ask(self, subject, data=b"", headers=None):
        heard, _ = await self.listen(inbox := f"_INBOX.{next(self._numbers)}")
        await self.client.publish(subject, data, inbox, headers)
        return heard

    async def api(self, path, body):
        return json.loads((await (await self.ask(f"$JS.API.{path}", json.dumps(body).encode())).get()).data)

    async def put(self, subject, data="", **headers):
        names = {"id": ID, "after": EXPECTED}
        headers = {names.get(name, name): str(value) for name, value in headers.items()}
        ack = json.loads(
            (await (await self.ask(f"{ROOT}.{subject}", data.encode(), headers or None)).get()).data
        )
        told = ack["error"]["err_code"] if "error" in ack else (ack["seq"], ack.get("duplicate", False))
        self.seen.append((subject, told))

    async def read(self, stream, **query):
        reply = await self.api(f"STREAM.MSG.GET.{stream}", query)
        found = reply.get("message")
        told = found and (found["subject"], found["seq"], base64.b64decode(found.get("data", "")))
        self.seen.append((query, told or reply["error"]["err_code"]))

    async def hear(self, heard):
        message = await heard.get()
        headers = {name: value for name, value in (message.headers or {}).items() if name in _HEADERS}
        if "Nats-Subject" in (message.headers or {}):
            headers.pop("Nats-Num-Pending", None)
        subject = "" if message.subject.startswith("_INBOX") else message.subject
        self.seen.append((subject, message.data, headers, message.reply.split(".")[2:6]))
        return message

    async def direct(self, stream, **query):
        heard = await self.ask(f"$JS.API.DIRECT.GET.{stream}", json.dumps(query).encode())
        while "Status" not in (await self.hear(heard)).headers:
            pass

    async def consume(self, stream, subject, **more):
        config = {"durable_name": "c", "filter_subject": f"{ROOT}.{subject}", "ack_policy": "explicit"}
        body = {
            "stream_name": stream,
            "config": config | {"ack_wait": 600 * 10**9} | more,
            "action": "create",
        }
        self.seen.append(
            (await self.api(f"CONSUMER.CREATE.{stream}.c", body)).get("error", {}).get("err_code")
        )

    async def pull(self, stream, seconds=60, **more):
        body = json.dumps({"batch": 1, "expires": int(seconds * 1e9), **more}).encode()
        return await self.ask(f"$JS.API.CONSUMER.MSG.NEXT.{stream}.c", body)

    async def say(self, message, word):
        await (await self.ask(message.reply, word)).get()

    async def until_gone(self, stream, seq):
        while "message" in await self.api(f"STREAM.MSG.GET.{stream}", {"seq": seq}):
            await asyncio.sleep(0.02)


async def captures(p):
    await p.open()
    config = {"name": "trigger", "subjects": [f"{ROOT}.trigger.>", "docs.*"], "first_seq": 10**15}
    await p.api(
        "STREAM.CREATE.trigger", config | {"subject_transform": {"src": ">", "dest": f"{ROOT}.trigger.on.>"}}
    )
    p.seen.append((await p.api("STREAM.INFO.trigger", {}))["state"]["last_seq"])
    p.seen.append(json.loads((await (await p.ask("docs.new", b"1")).get()).data))
    await p.read("trigger", next_by_subj=f"{ROOT}.trigger.on.docs.new", seq=1)


async def deleted_consumers(p):
    await p.open("call")
    await p.consume("call", "call.a")
    waiting = await p.pull("call")
    while not (await p.api("CONSUMER.INFO.call.c", {}))["num_waiting"]:
        await asyncio.sleep(0.02)
    for _ in range(2):
        reply = await p.ask("$JS.API.CONSUMER.DELETE.call.c")
        p.seen.append(json.loads((await reply.get()).data).get("error", {}).get("err_code"))
    p.seen.append((await waiting.get()).headers["Status"])
    await p.put("call.a", "kept for the next consumer")
    await p.consume("call", "call.a")
    await p.hear(await p.pull("call"))


async def appends(p):
    await p.open("log", "claim")
    events, _ = await p.listen(f"{ROOT}.events.>")
    await p.put("log.a", "1", after=0, id="first")
    await p.put("log.b", "2", after=0)
    await p.put("log.a", "the retry of an append that got through", after=0, id="first")
    await p.put("log.a", "stale", after=0, id="second")
    await p.put("log.a", "3", after=1, id="second")
    await p.put("log.b", "an id is matched across subjects", id="first")
    for _ in range(3):
        await p.hear(events)
    await p.read("log", last_by_subj=f"{ROOT}.log.a")
    await p.read("log", next_by_subj=f"{ROOT}.log.*", seq=2)
    await p.read("log", next_by_subj=f"{ROOT}.log.a", seq=4)
    for keep, subject in (1, "log.a"), (0, "log.b"):
        await p.api("STREAM.PURGE.log", {"filter": f"{ROOT}.{subject}", "keep": keep})
        await p.put(subject, "after a purge", after=0)
    await p.put("log.a", "past the bound of a purge")
    await p.api("STREAM.PURGE.log", {"filter": f"{ROOT}.log.>", "seq": p.seen[-1][1][0]})
    await p.read("log", next_by_subj=f"{ROOT}.log.*", seq=1)
    twin = await p.api("STREAM.CREATE.twin", {"name": "twin", "subjects": [SUBJECTS.under("log")]})
    p.seen.append((twin["error"]["err_code"], (await p.api("INFO", {}))["limits"]["max_storage"]))
    for value in "12":
        await p.put("claim.x", value)
    await p.read("claim", next_by_subj=f"{ROOT}.claim.x", seq=1)
    await p.hear(await p.ask("nobody.listens"))


async def batches(p):
    await p.open("world")

    async def batch(name, expected, lose_first=False):
        first = {"Nats-Batch-Id": name, "Nats-Batch-Sequence": "1", EXPECTED: str(expected[0])}
        if not lose_first:
            await p.client.publish(f"{ROOT}.world.fact.a", name.encode(), "", first)
        last = first | {"Nats-Batch-Sequence": "2", "Nats-Batch-Commit": "1", EXPECTED: expected[1]}
        await p.put("world.fact.b", name, **last)

    await batch("one", (0, 0))
    await batch("stale", (1, 0))
    await batch("torn", (1, 2), lose_first=True)
    await batch("two", (1, 2))
    await p.direct("world", seq=2, next_by_subj=f"{ROOT}.world.fact.*", batch=2)
    await p.direct("world", seq=5, next_by_subj=f"{ROOT}.world.fact.*", batch=2)
    await p.direct("world", multi_last=[f"{ROOT}.world.fact.*"], up_to_seq=3)
    await p.direct("world", multi_last=[f"{ROOT}.world.fact.c"])


async def leases(p):
    await p.open("call")
    await p.hear(await p.pull("call"))
    await p.consume("call", "call.a", ack_wait=10**8)
    await p.consume("call", "call.a", ack_wait=10**9)
    await p.hear(await p.pull("call", 0.05, batch=3))
    await p.put("call.a", "work", id="work")
    first = await p.hear(await p.pull("call"))
    second = await p.hear(await p.pull("call"))
    await p.say(second, b"-NAK")
    third = await p.hear(await p.pull("call"))
    # Acks are not fenced: the first holder ends it for the third, who hears nothing of that.
    await p.say(first, b"")
    await p.until_gone("call", 1)
    await p.say(third, b"+WPI")
    await p.hear(await p.pull("call", 0.15))
    await p.put("call.a", "work", id="work")


async def pauses(p):
    await p.open("call")
    await p.consume("call", "call.a")
    for name in "c", "missing":
        reply = await p.api(f"CONSUMER.PAUSE.call.{name}", {"pause_until": "2200-01-01T00:00:00Z"})
        p.seen.append((bool(reply.get("paused")), reply.get("error", {}).get("err_code")))
    config = (await p.api("CONSUMER.INFO.call.c", {}))["config"]
    unpaused = {key: value for key, value in config.items() if key != "pause_until"}
    updated = await p.api("CONSUMER.CREATE.call.c", {"stream_name": "call", "config": unpaused})
    p.seen.append((config["pause_until"], updated["config"].get("pause_until")))
    await p.put("call.a", "work")
    await p.hear(await p.pull("call", 0.05))
    p.seen.append((await p.api("CONSUMER.PAUSE.call.c", {}))["paused"])
    await p.hear(await p.pull("call"))


async def partitions(p):
    await p.open("inbox")
    await p.consume(
        "inbox", "part.>", max_ack_pending=2, priority_groups=["g"], priority_policy="prioritized"
    )
    gone, subscription = await p.listen("_INBOX.gone")
    await p.client.publish("$JS.API.CONSUMER.MSG.NEXT.inbox.c", b'{"batch":9,"group":"g"}', "_INBOX.gone")
    second = await p.pull("inbox", batch=9, group="g", priority=2)
    first = await p.pull("inbox", group="g", priority=1)
    while (await p.api("CONSUMER.INFO.inbox.c", {}))["num_waiting"] < 3:
        await asyncio.sleep(0.02)
    await subscription.unsubscribe()
    for run in "abc":
        await p.put(f"inbox.submit.client.run-{run}")
    held = await p.hear(first)
    await p.hear(second)
    info = await p.api("CONSUMER.INFO.inbox.c", {})
    p.seen.append((info["num_ack_pending"], gone.qsize(), second.qsize()))
    await p.say(held, b"")
    await p.hear(second)


async def schedules(p):
    await p.open("timer")

    async def schedule(name, seconds):
        at = datetime.fromtimestamp(p.clock() + seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        headers = {
            "Nats-Schedule": f"@at {at}",
            "Nats-Schedule-Target": f"{ROOT}.timer.due.r",
            "Mine": "kept",
        }
        await p.put("timer.set.r.x", name, id=name, **headers)

    await p.consume("timer", "timer.due.>")
    await schedule("replaced", 3600)
    await schedule("overdue", -1)
    await p.hear(await p.pull("timer"))
    await p.until_gone("timer", 2)
    await p.read("timer", last_by_subj=f"{ROOT}.timer.set.>")


async def restarts(p):
    await p.open("call")
    await p.consume("call", "call.a")
    for name in "acked", "waiting":
        await p.put("call.a", name, id=name)
    await p.say(await p.hear(await p.pull("call")), b"")
    await p.until_gone("call", 1)
    await p.client.close()
    await p.restart()
    await p.open()
    for name in "acked", "waiting":
        await p.put("call.a", name, id=name)


def on_the_model(script, *, clustered=False):
    kernel = Kernel()
    server = Model(kernel, random.Random(0), clustered=clustered)

    async def connect():
        client = type("Client", (model.Client,), {"server": server})()
        await client.connect()
        return client

    async def restart():
        server.restart(0)

    probe = Probe(connect, kernel.wall_clock, restart)
    task = Process(kernel, "probe").create_task(script(probe))
    kernel.run(until=lambda: task.done() or kernel.now > 30)
    kernel.close()
    task.result()
    return probe.seen


async def for_real(script, url, restart=None, replicas=1):
    async def connect():
        client = nats.aio.client.Client()
        await client.connect(url, allow_reconnect=False)
        return client

    probe = Probe(connect, time.time, restart, replicas)
    try:
        await asyncio.wait_for(script(probe), 90)
    finally:
        await probe.client.close()
    return probe.seen


@pytest.mark.parametrize(
    "script", [appends, captures, deleted_consumers, batches, leases, pauses, partitions, schedules, restarts]
)
async def test_the_model_behaves_as_one_server_does(script, tmp_path):
    server = Server(tmp_path)

    async def restart():
        server.process.terminate()
        server.process.wait()
        server.start()

    try:
        assert on_the_model(script) == await for_real(script, server.url, restart)
    finally:
        server.kill()


async def races(p):
    """Which refusal a loser gets is a matter of timing, so this notes only what may be seen."""
    await p.open("log")
    # Nobody responds until this node has heard of the stream's leader.
    while not (await (await p.ask(f"{ROOT}.log.ready", b"", {EXPECTED: "9"})).get()).data:
        await asyncio.sleep(0.05)
    await p.put("log.a", "1", after=0, id="first")
    await p.put("log.a", "the retry is a duplicate here, and a conflict on one server", after=0, id="first")
    for headers, codes in ({EXPECTED: "0"}, {10164, 10071}), ({ID: "twice"}, {10158, "duplicate"}):
        asked = [await p.ask(f"{ROOT}.log.b", b"", headers) for _ in range(8)]
        acks = [json.loads((await each.get()).data) for each in asked]
        refusals = [
            ack["error"]["err_code"] if "error" in ack else "duplicate" in ack and "duplicate" for ack in acks
        ]
        assert set(refusals) - {False} <= codes
        p.seen.append(("winners", refusals.count(False)))


async def test_the_clustered_model_behaves_as_three_replicas_do(tmp_path):
    with Cluster(tmp_path) as cluster:
        real = await for_real(races, cluster.nodes[0].url, replicas=3)
    assert on_the_model(races, clustered=True) == real != on_the_model(races)
