"""Every store that an earlier planbus recorded opens whole, in place and from its backup."""

import gzip
import json
import re

import pytest

import planbus
from cli.harness import calls, report
from planbus import PlanbusError
from planbus.admin.backups.transfer import restore
from planbus_bus.admin.sweep import sweep
from planbus_bus.bus import open_bus
from planbus_bus.provisioning.store_format import has_older_format
from planbus_bus.transport.address import Address
from planbus_bus.transport.connection import Connection
from planbus_bus.transport.jetstream import JetStream
from planbus_schemas.tools import Presence
from stores.office import LARGE, POLICY, market, office, shop
from stores.recordings import FORMATS, NAMESPACE, RECORDINGS, Recorded, recorded, seen_by
from support.agents import FRAMEWORKS, results
from support.model_server import ModelServer
from support.parts import a_bus
from support.servers import Server
from support.services import asked, events, eventually

every_store = pytest.mark.parametrize("folder", recorded(), ids=lambda folder: folder.name)


@pytest.fixture
def url(tmp_path, monkeypatch):
    server = Server(tmp_path)
    monkeypatch.setenv("NATS_URL", server.url)
    monkeypatch.setenv("PLANBUS_NAMESPACE", NAMESPACE)
    yield server.url
    server.kill()


async def put_back(url, store):
    connection = Connection(Address(url), "test")
    await connection.open(0)
    await store.put_back(JetStream(connection, 20))
    await connection.close()


def differences(then, now, path=""):
    """A later version may add fields, and no more."""
    if isinstance(then, dict) and isinstance(now, dict):
        return [x for key in then for x in differences(then[key], now.get(key, "(lost)"), f"{path}/{key}")]
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return [x for n, each in enumerate(then) for x in differences(each, now[n], f"{path}/{n}")]
    same = now == (pytest.approx(then, abs=1e-4, rel=0) if isinstance(then, float) else then)
    return [] if same else [f"{path}: {then!r:.200} is now {now!r:.200}"]


@every_store
@pytest.mark.parametrize("way", ["in place", "from its backup"])
async def test_it_reads_as_it_did_and_its_waiting_runs_finish(url, folder, way):
    store, app = Recorded(folder), office()
    if way == "in place":
        await put_back(url, store)
    else:
        async with open_bus(None, None, name="test", retry_timeout=20, restoring=True) as bus:
            await restore(bus, store.backup(), final=True)

    async with planbus.connect() as client:
        seen = await seen_by(client)
        if way != "in place" and "unread" in seen["runs"]:
            # A restore dates it by the one record that stands for its history.
            del store.seen["runs"]["unread"]["started_at"]
        assert differences(store.seen, seen) == []
        assert {run["status"] for run in seen["reports"].values()} >= {"succeeded", "failed", "cancelled"}
        assert seen["reports"]["finished"]["answer"] == seen["history"]["manual"][0]["value"] == LARGE
        assert [belief["value"] for belief in seen["history"]["stock/bolt"][-1]["beliefs"]] == [3, 7]
        with pytest.raises(PlanbusError, match="was deleted"):
            await client.run("deleted").status()
        with pytest.raises(PlanbusError, match="another submission"):
            await client.submit("charge other", run_id="planned")
        assert (await client._bus.claims.get("fork", "stuck"))[1] == ["fork"]
        dispute = next(name for name in seen["runs"] if name.startswith("dispute-"))
        parked, questions = (
            {"approval", "family", "assuming", "asking", "unknown", dispute},
            client.questions(),
        )
        sharing = ["sharing"] * 2 * (folder.name != "1")
        talking = [name for name, run in seen["reports"].items() if run["thread"] and run["questions"]]
        listed = [*parked, *sharing, *talking, *(seen["runs"].keys() & FRAMEWORKS)]
        assert sorted([(await anext(questions)).run_id for _ in listed]) == sorted(listed)
        await questions.aclose()

        async with app.serve(policy=POLICY):
            for name in "approval", "family":
                await client.run(name).approve()
            words = {"asking": "12A", "unknown": {"outcome": "succeeded", "value": "sent"}, dispute: "sensor"}
            for name, word in words.items():
                await client.run(name).answer((await asked(client.run(name)))[0], word)
            answers = {"approval": len(LARGE), "family": "relayed", "asking": "T7 1 12A", "unknown": "sent"}
            for name, answer in (
                answers | {"queued": "queued", "unseen": "unseen", dispute: "sensor"}
            ).items():
                assert (await client.run(name).result(60)).answer == answer
            if sharing:
                for question in await asked(run := client.run("sharing"), 2):
                    await run.approve(question)
                assert (await run.result(60)).answer == [True, True]
                await client.world.put_many({"hook": "came", "low/nut": 1})
                assert (await client.run("waiting").result(60)).answer == "came"
                fired = client.run(f"default:restock@r{(await client.world.get('low/nut')).revision}")
                await eventually(fired._run.exists)
                assert (await fired.result(60)).answer == "low/nut"
                thread = client.thread("talk")
                assert [(await thread.send("No")).id] == talking
                await client.run(talking[0]).result(60)
                said = [each.content for each in await thread.messages()]
                assert said == ["charge talked", "talked", "wire wrong", "No", "message"]
                with pytest.raises(PlanbusError, match="is not known"):
                    await client.run("unread").fork()
            await client.world.put("open", False, expect_version=1)
            assert "contradiction" in (await client.run("assuming").result(60)).error.message
            assert (await (await client.run("fork").fork(before="ship")).result(60)).answer == "shipped"
        assert sorted(app.did) == ["queued", "relayed", "unseen", "wired"]
        assert (await client.world.get("owner")).value == "sensor"
        assert await sweep(client._bus, 60)
        # The cancel of "unread" was dead-lettered, and no backup has those.
        assert len(await client._bus.dead_letters.newest(10)) == (bool(sharing) and way == "in place")


@pytest.mark.parametrize("folder", recorded()[1:], ids=lambda folder: folder.name)
@pytest.mark.slow
async def test_each_frameworks_agent_goes_on_from_its_checkpoints(url, folder):
    await put_back(url, Recorded(folder))
    async with planbus.connect() as client:
        for framework in FRAMEWORKS:
            with ModelServer() as model:
                model.script = ["Paid."]
                async with shop(framework, model.url).serve():
                    await client.run(framework).approve()
                    assert (await client.run(framework).result(60)).answer == "Paid."
                assert list(map(results, model.requests)) == [["order 17 is shipped", "refunded 17"]]


@pytest.mark.parametrize("folder", recorded()[1:], ids=lambda folder: folder.name)
async def test_a_tenants_spending_token_retry_and_paused_call_are_there(url, folder):
    await put_back(url, Recorded(folder))
    async with planbus.connect() as client:
        assert [
            (each.tenant, each.usd) for each in (await client.usage(tenant="acme", since="1d")).spending
        ] == [("acme", 6)]
        tokens = [each.identity for each in (await client._bus.tokens.all()).values()]
        assert {each.name: each.roles for each in tokens} == {"ada": ("approver",), "bank": ("webhook",)}
        retry, source = await client.runs(principal={"tenant": "acme"}, error="tool_error")
        assert (source.run_id, source.retried_as, retry.retry_of) == ("unsold", retry.run_id, "unsold")
        async with market().serve():
            await client.resume("market:buy")
            assert (await client.run("held").result(60)).answer == 1


@pytest.mark.parametrize("folder", recorded()[1:], ids=lambda folder: folder.name)
async def test_a_direct_call_that_was_probed_is_there(url, folder):
    await put_back(url, Recorded(folder))
    async with planbus.connect() as client:
        last = (await events(run := client.run("direct"), "dispatched"))[-1]
        assert last.executor
        assert [each.calls for each in await events(run, "probing")][:1] == [[last.call]]


@every_store
async def test_its_policy_governs_under_a_router_with_none_and_its_app_may_edit_it(url, folder):
    await put_back(url, Recorded(folder))
    wire = {"steps": [{"id": "a", "tool": "wire", "args": {"name": "new"}}], "answer": "done"}
    edited = {"rules": [{"tool": "wire", "review": "deny"}]}
    async with planbus.connect() as client:
        assert (await client._bus.policies.get(None)).policy == POLICY
        async with office().serve():
            await asked(run := await client.submit(plan=wire))
            assert [event.rule for event in await events(run, "question_asked")] == ["rules[0].review"]
        if folder.name == "1":
            # It recorded no owner, so the policy may have been this very app's.
            async with office().serve(policy=edited):
                await (run := await client.submit(plan=wire)).result(60)
                assert (await run.status()).steps["a"].error.code == "denied"
        await client._bus.policies.set(None, edited, by="ada", source="test")
        assert [each.policy async for each in client._bus.policies.history(None)][:2] == [edited, POLICY]


@pytest.mark.parametrize("run_id", ["parked", "queued", "killed"])
@pytest.mark.slow
async def test_a_run_that_the_first_release_left_under_run_app_goes_on_with_wait(
    url, run_id, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    await put_back(url, Recorded(RECORDINGS / "commands" / "1"))
    wait = ["wait", run_id, "--app", str(RECORDINGS / "commands" / "till.py")]
    if run_id == "parked":
        report("approve", run_id)
    if run_id == "killed":
        [question] = report(*wait, code=3)["questions"]
        assert question["kind"] == "unknown_outcome"
        report("answer", run_id, question["id"], '{"outcome": "succeeded", "value": "seen"}')
    # Its policy allows the second step, which would ask, and its grant refuses the third.
    ended = report(*wait, code=1)
    assert (ended["error"]["code"], ended["error"]["step"]) == ("not_granted", "third")
    assert calls() == [f"pay {run_id}"] * (run_id != "killed") + ["mail ada"]


def test_the_formats_of_this_version_have_been_recorded():
    assert FORMATS in [Recorded(folder).formats for folder in recorded()], "run `make record-store`"


@every_store
def test_all_but_the_chunks_of_blobs_carry_a_version_and_nothing_names_a_machine(folder):
    for stream in Recorded(folder).streams:
        assert int(stream["config"]["metadata"]["planbus.format"]) >= 1
        for subject, _, _, text in stream["messages"]:
            assert ".blob." in subject or json.loads(text)["v"] >= 1
    for file in folder.iterdir():
        # pydantic-ai notes its model's address, which was a mock's.
        mock = r'provider_url\\":\\"http://127\.0\.0\.1:\d+/v1/\\"'
        text = re.sub(mock, "", gzip.decompress(file.read_bytes()).decode())
        assert re.findall(r"(?<![\w*])/[\w.-]+/[\w./-]+|127\.0\.0\.1|localhost", text) == []


async def test_a_store_of_a_later_format_is_refused(nats):
    async with a_bus() as bus:
        config = (await bus.js.api(f"STREAM.INFO.{bus.subjects.stream('registry')}"))["config"]
        config["metadata"]["planbus.format"] = later = str(FORMATS["store"] + 1)
        await bus.js.api(f"STREAM.UPDATE.{config['name']}", config)
    for opening in planbus.connect(), office().serve():
        with pytest.raises(PlanbusError, match=rf"has format '{later}'.*Upgrade planbus"):
            async with opening:
                pass


async def test_a_router_upgrades_a_store_and_an_apps_policy_is_refused_beside_an_earlier_one(url):
    await put_back(url, Recorded(RECORDINGS / "1"))
    async with a_bus() as bus:
        # What an earlier router looks like from outside: it answers, in a store that it has not upgraded.
        heartbeat = bus.heartbeat(Presence(id="earlier", role="router"))
        await heartbeat.start()
        with pytest.raises(PlanbusError, match="earlier release"):
            async with office().serve(policy=POLICY):
                pass
        await heartbeat.stop()
        assert await has_older_format(bus.js, bus.subjects)
        async with office().serve(policy=POLICY):
            assert not await has_older_format(bus.js, bus.subjects)
