"""Malformed messages on every subject, against running services."""

import asyncio
import json
import re
from urllib.parse import urlsplit

import pytest

import planbus
from planbus.cli.admin import listings
from planbus.cli.connection import ConnectionOptions
from planbus_bus.admin.sweep import sweep
from planbus_schemas.messages import Cancel
from support import parts
from support.parts import stored
from support.services import asked, events, eventually, plan, step

DEEP = b"[" * 100_000 + b"]" * 100_000
BODIES = [
    b"",
    b"\xff\x1b[2J",
    b"[]",
    b'{"v":"1"}',
    b'{"v":99}',
    b'{"x":%s}' % DEEP,
    b'"%s"' % (b"x" * 250_000),
]
HEADERS = [b"NATS/1.0", b"NATS/1.0 \xff\xfe\xfd \xff\r\n\r\n", b"NATS/1.0 503\r\nNats-Sequence: x\r\n\r\n"]


def envelope(payload, **fields):
    header = {"v": 1, "id": "j", "from": "me", "to": "router", "type": "result", "trace_id": "t"}
    return json.dumps({**header, "run_id": "parked", "payload": payload, **fields}).encode()


async def send_raw(url, messages):
    """No client library would send these headers or subjects."""
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
    writer.write(b'CONNECT {"headers":true,"verbose":false}\r\n')
    for subject, head, body in messages:
        if head:
            writer.write(b"HPUB %s %d %d\r\n%s%s\r\n" % (subject, len(head), len(head + body), head, body))
        else:
            writer.write(b"PUB %s %d\r\n%s\r\n" % (subject, len(body), body))
    writer.write(b"PING\r\n")
    await reader.readuntil(b"PONG")
    writer.close()


@pytest.fixture
async def app(client):
    app = planbus.App()

    @app.tool
    async def act(ctx: planbus.Context) -> int:
        return await ctx.world.update("k", lambda n: n + 1, default=0) and 1

    @app.planner
    async def decide(state):
        return planbus.Plan([planbus.Step("a", "act")], answer="${a}")

    async with app.serve(policy={"rate": 1000}), client.serve("agent", lambda: 1):
        yield app


async def test_bad_messages_on_any_subject_are_listed_and_harmless(nats, nc, client, app, capfd, caplog):
    bus = client._bus
    parked = await client.submit("go", run_id="parked")
    await asked(parked)
    nonce = (await events(parked, "run_started"))[0].nonce
    fact = bus.facts.codec.subject(None, "k").removeprefix(f"{nc.root}.")
    places = [
        *("inbox.submit.me.parked", "inbox.result.default:act.parked", "inbox.submit.me", "reply.agent.me.1"),
        *(
            "call.default:act",
            "call.default:@planner",
            "call.nobody:serves",
            "request.agent.me",
            "request.x.me",
        ),
        *("log.parked", "log.none", "events.parked", "run.parked", "question.parked.q1", "blob.parked.x.0"),
        *("registry.default:act", "registry.@policy", "claim.call.default:act.parked.1", "claim.run.next"),
        *("timer.due.parked", "timer.set.parked.1", fact, "world.write.parked.1", "claim.watch.a.b"),
        *("presence.x", "interrupt.parked", "outcome.parked", "topic.t.me", "aside.x"),
    ]
    without_reader = ["rollcall", "holder.x", "changed.x", "progress.parked"]
    verdict = {"kind": "verdict", "question": "q1", "approved": True, "by": "me"}
    cancel, result = {"kind": "cancel", "by": "me"}, {"kind": "returned", "call": f"{nonce}-1"}
    blobs = [{"path": ["payload"], "blob": {"sha256": "0" * 64, "size": 9}}]
    ended = {"kind": "ended", "outcome": {"run_id": "other", "trace_id": "t", "status": "failed"}}
    nested = json.loads("[" * 300 + "]" * 300)
    wrong = {
        "must be to": ("inbox.cancel.me.parked", envelope(cancel, to="someone")),
        "not the one that its subject": ("inbox.answer.me.parked", envelope(verdict)),
        "no run": ("inbox.cancel.me.ghost", envelope(cancel, run_id="ghost")),
        "only a router": ("inbox.router.me.parked", envelope({"kind": "tick", "at": 1})),
        "never asked": ("inbox.approval.me.parked", envelope({**verdict, "question": "q7"})),
        "is an approval": ("inbox.answer.me.parked", envelope({**verdict, "kind": "reply", "value": 1})),
        "no request of its run": ("inbox.result.me.parked", envelope({**result, "call": "other-1"})),
        "negative": ("inbox.result.me.parked", envelope({**result, "cost": {"usd": -1}})),
        "nested over": ("inbox.result.me.parked", envelope({**result, "value": nested})),
        "over 256 char": (
            "inbox.submit.me.big",
            envelope({"kind": "submit"}, run_id="big", trace_id="t" * 900_000),
        ),
        "another submission": ("inbox.submit.me.parked", envelope({"kind": "submit", "goal": "other"})),
        "missing or damaged": (
            "inbox.result.me.parked",
            json.dumps({"v": 1, "spilled": json.loads(envelope(None)), "blobs": blobs}).encode(),
        ),
        "an hour away": ("claim.rate.default:act.1000%2E0", b'{"v":1,"token":"t","value":1e308}'),
        "not a timer": ("timer.due.parked", envelope(verdict)),
        "payload or run id": ("outcome.parked", envelope(ended, run_id="other")),
        "about '@policy'": ("registry.default:act", b'{"v":1,"key":"@policy","policy":{"rules":[]}}'),
        "its policy": ("registry.@policy", b'{"v":1,"key":"@policy","policy":{"rulez":1}}'),
        "reply_to": (
            "request.agent.me",
            envelope({"kind": "request", "id": "1"}, to="agent", reply_to="elsewhere"),
        ),
    }
    messages = [(place, b"", body) for place in places + without_reader for body in BODIES]
    messages += [(place, head, b"?") for place in places + without_reader for head in HEADERS]
    messages += [(subject, b"", body) for subject, body in wrong.values()]
    messages = [(f"{nc.root}.{place}".encode(), head, body) for place, head, body in messages]
    for place in b"inbox.submit.me", b"presence", b"log", b"call", b"run", b"question.a", b"topic.t":
        messages += [
            (b"%s.%s.%s" % (nc.root.encode(), place, odd), b"", b"?") for odd in (b"\xff", b"*", b"a\fb")
        ]

    async with client.subscribe("t", durable="d") as notices, client.subscribe(kinds="run_ended") as endings:
        received = asyncio.gather(anext(notices), anext(endings), parked.result(60))
        await eventually(lambda: any(".outcome." in each.subject for each in bus.connection._subscriptions))
        await send_raw(nats, messages)
        assert (await anext(client.questions())).run_id == "parked"
        assert [(run.run_id, run.status) for run in await client.runs(status="waiting")] == [
            ("parked", "waiting")
        ]
        await sweep(bus)
        await parked.approve()
        await client.broadcast("t", "real")
        notice, ending, outcome = await asyncio.wait_for(received, 60)
    assert (notice.body, ending.run_id, outcome.answer) == ("real", "parked", 1)
    assert (await client.request("agent")).value == 1
    following = await client.submit(plan=plan(step("a", "act")), run_id="next")
    await following.approve((await asked(following))[0])
    assert (await following.result(60)).answer == "done"
    async with planbus.connect() as newcomer:
        assert [tool.name for tool in await eventually(newcomer.tools)] == ["act"]

    async def all_listed():
        await sweep(bus)
        entries = await bus.dead_letters.newest(10_000)
        subjects = {entry.subject.removeprefix(f"{nc.root}.") for entry in entries}
        reasons = " ".join(entry.reason for entry in entries)
        all_listed.missing = [
            *({*places} - subjects - {"reply.agent.me.1"}),
            *(w for w in wrong if w not in reasons),
        ]
        return not all_listed.missing and not [
            m for area in ("inbox", "call", "request") for m in await stored(bus, area)
        ]

    try:
        await eventually(all_listed)
    finally:
        assert all_listed.missing == []
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []
    assert "Lost the connection" not in caplog.text and "\x1b" not in caplog.text
    capfd.readouterr()
    await asyncio.to_thread(listings.aside, ConnectionOptions(None, None), 10_000, json=False)
    printed = capfd.readouterr().out
    assert "\\u001b[2J" in printed and not re.search("[\x00-\x09\x0b-\x1f]", printed)
    assert max(map(len, printed.splitlines())) < 400


async def test_a_flood_for_a_newer_version_is_kept_and_holds_up_no_run(nats, nc, client, app):
    newer = envelope({"kind": "from the future"}, v=2, run_id="r")
    await asked(run := await client.submit("go", run_id="r"))
    await send_raw(nats, [(f"{nc.root}.inbox.result.me.r".encode(), b"", newer)] * 600)
    await run.approve()
    assert (await run.result(60)).answer == 1

    async def all_kept():
        return [each.data for area in ("inbox", "timer") for each in await stored(client._bus, area)].count(
            newer
        ) == 600

    await eventually(all_kept)


async def test_a_message_that_was_deferred_outside_the_inbox_comes_back_to_it(client, monkeypatch):
    monkeypatch.setattr("planbus_bus.stores.timers._MAX_DEFERRED_IN_INBOX", 0)
    monkeypatch.setattr("planbus_bus.stores.timers._UNSUPPORTED_DELAY", 0.01)
    bus, traceparent = client._bus, f"00-{'a' * 32}-{'b' * 16}-01"
    async with parts.pulling(bus.inbox.partitions) as inbox, parts.pulling(bus.timers.due) as timers:
        await bus.inbox.send(parts.envelope(Cancel(by="me"), run_id="r.1"), traceparent)
        await bus.timers.defer(first := await inbox(), 1)
        for _ in range(2):
            await bus.timers.forward(await timers())
        again = await inbox()
    assert (again.subject, again.data, again.headers["traceparent"]) == (
        first.subject,
        first.data,
        traceparent,
    )
