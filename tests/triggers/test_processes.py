"""Triggers in real processes: the command line, and replicas that are killed."""

import asyncio
import json
import random
import signal
from collections import Counter

import pytest

from cli.harness import planbus, report
from support.services import Services, eventually
from support.triggered import hourly_just_past, publish, state_of

APP = """
from planbus import App

app = App("shop")

@app.tool(effect="read")
def note(what: object) -> object:
    return what
"""
NOTE = "steps: [{id: note, tool: note, args: {what: '${input.trigger}'}}]\nanswer: ${note}\n"
TRIGGERS = """
triggers:
  digest: {cron: "CRON", zone: Europe/Berlin, plan: note.yaml}
  restock: {fact: stock/*, plan: note.yaml}
  intake: {subject: DOCS.new, plan: note.yaml}
"""
UP = "--app", "app.py", "--triggers", "triggers.yaml", "--no-console"


@pytest.fixture
def services(docs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "note.yaml").write_text(NOTE)
    (tmp_path / "triggers.yaml").write_text(
        TRIGGERS.replace("DOCS", docs).replace("CRON", hourly_just_past()[0])
    )
    yield (services := Services(tmp_path))
    services.kill_all()
    for process in services.processes:
        print(f"--- {process.log.name}\n{process.log.read_text()}")


def listed():
    return {each["name"]: each for each in report("triggers")}


@pytest.mark.slow
async def test_an_operator_lists_pauses_resumes_fires_and_removes(services, client, docs):
    [up] = services.ready(services.spawn("up", *UP))
    assert "3 triggers" in up.log.read_text()

    assert planbus("triggers", "pause", "intake", "--by", "ada\x1b[2J").stdout == "Paused shop:intake.\n"
    await publish(client, f"{docs}.new", 1)
    by_hand = planbus("triggers", "fire", "shop:intake", "--data", '{"id": 7}').stdout.strip()
    assert (await client.run(by_hand).result()).answer["data"] == {"id": 7}
    table = planbus("triggers").stdout
    assert "paused by ada" in table and by_hand in table and "\x1b" not in table
    assert report("triggers", "resume", "intake", "--discard")["status"] == "active"
    assert "shop:intake last skipped at" in planbus("triggers").stdout

    await client.world.put("stock/tea", 4)
    run_id = report("triggers", "fire", "restock", "--key", "stock/tea")["run_id"]
    assert (await client.run(run_id).result()).answer["value"] == 4
    assert "Give --key alone" in planbus("triggers", "fire", "restock", code=2).stderr
    assert 'Did you mean "digest"?' in planbus("triggers", "pause", "digets", code=2).stderr
    assert "would add it again" in planbus("triggers", "remove", "intake", code=2).stderr

    up.terminate()
    assert up.wait() == 0
    planbus("triggers", "remove", "intake")
    found = listed()
    assert (list(found), await client._bus.captures.captured()) == (["digest", "restock"], [])
    assert found["digest"]["next_at"] % 3600 == int(found["digest"]["source"]["cron"].split()[0]) * 60


@pytest.mark.slow
async def test_a_command_neither_declares_nor_fires(services, client, tmp_path):
    (tmp_path / "app.py").write_text(f"{APP}\napp.trigger('own', fact='b', goal='Go')\n")
    (tmp_path / "slow.yaml").write_text(
        "steps: [{id: a, tool: note, args: {what: 1}, delay: 1}]\nanswer: done"
    )
    planbus("run", "--app", "app.py", "--plan", "slow.yaml")
    assert listed() == {}
    planbus("executor", *UP[:4], "--register")
    await client.world.put("stock/tea", 4)
    planbus("run", "--app", "app.py", "--plan", "slow.yaml")
    assert [each["last"] for each in listed().values()] == [None] * 4


def test_a_bad_file_stops_the_service_at_its_start(services, tmp_path):
    (tmp_path / "triggers.yaml").write_text("triggers:\n  digest: {cron: '0 8 * *', goal: Go}\n")
    assert 'triggers.yaml, trigger "digest": the cron' in planbus("up", *UP, code=2).stderr
    assert "--triggers is for an app" in planbus("up", *UP[2:], code=2).stderr


@pytest.mark.slow
async def test_a_frozen_router_is_stood_in_for_and_repeats_nothing_when_it_wakes(services, client):
    first, second = services.ready(services.spawn("up", *UP), services.spawn("up", *UP))
    for number, frozen in enumerate((first, second), 1):
        frozen.send_signal(signal.SIGSTOP)
        await client.world.put("stock/tea", number)
        state = await state_of(client, "restock", lambda state, at=number: state.position == at)
        frozen.send_signal(signal.SIGCONT)
        assert (await client.run(state.last.run_id).result()).answer["value"] == number
    assert len(await client.runs()) == 2


@pytest.mark.slow
async def test_three_replicas_under_kill_9_start_one_run_for_each_fact_and_message(services, client, docs):
    count, chance, bus = 1000, random.Random(16), client._bus
    replicas = list(services.ready(*(services.spawn("up", *UP) for _ in range(3))))

    async def send(numbers):
        for number in numbers:
            await client.world.put(f"stock/{number % 50}", number)
            await bus.connection.publish(f"{docs}.new", str(number).encode())

    for start in range(0, count, 100):
        before = await bus.facts.revision()
        await send(range(start, start + 50))
        # Once a run of this round is in the inbox, so that the kill may come before the position has moved.
        await eventually(lambda before=before: _is_firing(bus, before))
        victims = range(3) if start == 500 else [chance.randrange(3)]
        for index in victims:
            replicas[index].kill()
            replicas[index].wait()
        await send(range(start + 50, start + 100))
        for index in victims:
            replicas[index] = services.spawn("up", *UP)
        await asyncio.to_thread(services.ready, *replicas)

    ends = {"restock": await bus.facts.revision(), "intake": (await bus.captures.extent("")).last}
    for name, end in ends.items():
        await state_of(client, name, lambda state, end=end: state.position == end)

    async def is_idle():
        return await anext(bus.inbox.pending("submit", None), None) is None

    await eventually(is_idle, 60)
    started = Counter()
    async for stored in bus.js.read(bus.subjects.stream("log"), bus.subjects.under("log")):
        if (event := json.loads(stored.data)["events"][0])["event"] == "run_started":
            cause = event["submission"]["input"]["trigger"]
            started[cause["name"], cause.get("value", cause.get("data"))] += 1
    assert started == Counter((name, number) for name in ends for number in range(count))

    async def have_succeeded():
        return len(await client.runs(limit=3 * count, status="succeeded")) == 2 * count

    await eventually(have_succeeded, 60)
    assert sum(process.returncode == -signal.SIGKILL for process in services.processes) == 12


async def _is_firing(bus, revision):
    run_id = f"shop:restock@r{revision + 1}"
    return await bus.inbox.has_submission(run_id) or (await bus.log.head(run_id))[0]
