import asyncio
import gzip
import json
import os
import secrets
import zlib
from contextlib import suppress

import pytest

import planbus
from planbus import PlanbusError, StaleWrite
from planbus.admin.backups import transfer
from planbus.admin.backups.archive import reading
from planbus.admin.backups.transfer import back_up
from planbus.hosting.roles import Roles, host
from planbus_bus.admin import backup
from planbus_bus.bus import open_bus
from support.depot import LARGE, chain, depot, question_of, subjects_in
from support.parts import stored
from support.services import events, eventually


async def restore(path, namespace=None, **options):
    namespace = namespace or f"r{secrets.token_hex(5)}"
    with reading(path) as archive:
        async with open_bus(None, namespace, name="test", retry_timeout=20, restoring=True) as bus:
            await transfer.restore(bus, archive, **options)
    return namespace


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.backup"


async def test_no_call_that_may_have_run_after_the_backup_runs_again_unasked(client, app, path):
    async with app.serve():
        done = await client.submit(plan=chain("charge done", "large"))
        plans = {
            "flying": chain("hold flying"),
            "later": chain("wait", "charge later"),
            "parent": chain("wait", {"app": "default", "goal": "charge child"}),
            "parked": chain("wire parked"),
            "reading": chain("wait", "echo read"),
        }
        runs = {name: await client.submit(plan=plan, run_id=name) for name, plan in plans.items()}
        await done.result(30)
        await question_of(runs["parked"], "approval")
        await eventually(lambda: "flying" in app.did)
        await back_up(client._bus, path)
        app.gate.set()
        await runs["parked"].approve()
        assert {(await run.result(30)).status for run in runs.values()} == {"succeeded"}

    namespace, again = await restore(path), depot()
    again.gate.set()
    async with planbus.connect(namespace=namespace) as restored, again.serve(namespace=namespace):
        assert (await restored.run(done.id).result(30)).answer == LARGE
        assert (await restored.run("reading").result(30)).answer == "read"
        assert (await anext(q async for q in restored.questions() if q.run_id == "parked")).kind == "approval"
        await restored.run("parked").approve()
        for name in "flying", "parent", "parked", "later":
            run = restored.run(name)
            question = await question_of(run, "unknown_outcome")
            assert "backup" in question.text and again.did == []
            await run.answer(
                question, "retry" if name == "later" else {"outcome": "succeeded", "value": name}
            )
            assert (await run.result(30)).answer == name
    assert again.did == ["later"]


@pytest.mark.parametrize("final", [False, True])
async def test_a_submission_that_no_router_had_seen_may_have_run_unless_final(client, app, path, final):
    await client.submit(plan=chain("charge a"), run_id="r")
    await back_up(client._bus, path)
    namespace = await restore(path, final=final)
    async with planbus.connect(namespace=namespace) as restored, app.serve(namespace=namespace):
        run = restored.run("r")
        if not final:
            await run.answer(await question_of(run, "unknown_outcome"), "retry")
        assert (await run.result(30)).answer == "a" and app.did == ["a"]


async def test_the_world_keeps_its_revisions_and_a_run_deleted_meanwhile_stays_so(
    client, app, path, monkeypatch
):
    async with app.serve():
        first, second = [await client.submit(plan=chain("scribble", "large")) for _ in range(2)]
        await first.result(30), await second.result(30)
        await client.world.put_many({"a": LARGE, "b": 2})
        await second.world.put("last", 1)
        moment = client._bus.facts.moment

        async def once_the_logs_are_copied(revision):
            await second.delete()

            async def erased():
                return f"run.{second.id}" not in await subjects_in(client._bus)

            await eventually(erased)
            return await moment(revision)

        with monkeypatch.context() as patch:
            patch.setattr(client._bus.facts, "moment", once_the_logs_are_copied)
            assert (await transfer.back_up(client._bus, path)).runs == 1
    async with planbus.connect(namespace=await restore(path)) as restored:
        for key in "a", "b", "scribbles":
            assert await restored.world.history(key) == await client.world.history(key) != []
        assert await restored.world.revision() == await client.world.revision()
        with pytest.raises(StaleWrite):
            await restored.world.put("b", 3, expect_version=0)
        assert [each.run_id for each in await restored.runs()] == [first.id]
        assert (await restored.run(first.id).world.get("scratch")).value == 1
        with pytest.raises(PlanbusError, match="was deleted"):
            await restored.run(second.id).status()


async def test_a_restore_replaces_nothing_and_one_that_broke_off_is_repeated(client, app, path, monkeypatch):
    with pytest.raises(PlanbusError, match="nothing to back up"):
        await back_up(client._bus, path)
    assert not list(path.parent.glob("*.part"))
    await client.world.put("k", 1)
    await back_up(client._bus, path)
    with pytest.raises(PlanbusError, match="already there"):
        await back_up(client._bus, path)
    with pytest.raises(PlanbusError, match="has been used"):
        await restore(path, client._bus.subjects.namespace)
    namespace = f"r{secrets.token_hex(5)}"
    async with app.serve(namespace=namespace):
        with pytest.raises(PlanbusError, match="Stop them first"):
            await restore(path, namespace)
    copy = backup.load

    async def breaking(*arguments, **options):
        await copy(*arguments, **options)
        raise PlanbusError("The server went away.")

    with monkeypatch.context() as patch, pytest.raises(PlanbusError, match="was interrupted"):
        patch.setattr(backup, "load", breaking)
        await restore(path, namespace)
    with pytest.raises(PlanbusError, match="planbus restore"):
        async with planbus.connect(namespace=namespace):
            pass
    async with planbus.connect(namespace=await restore(path, namespace)) as restored:
        assert await restored.world.history("k") == await client.world.history("k")


def unzipped(data):
    with suppress(OSError, EOFError, zlib.error):
        return gzip.decompress(data)


async def test_a_damaged_file_is_refused_before_any_server_is_touched(client, path):
    await client.world.put("k", "precious")
    await back_up(client._bus, path)
    whole = path.read_bytes()
    lines = gzip.decompress(whole).splitlines(keepends=True)
    edited = [
        lines[:-1],
        [lines[0], lines[-1]],
        lines * 2,
        lines[1:],
        [x.replace(b"precious", b"x") for x in lines],
    ]
    flipped = [
        whole[:at] + bytes([whole[at] ^ 0x40]) + whole[at + 1 :] for at in range(12, len(whole) - 9, 7)
    ]
    # Now and then a flipped bit only picks another copy of the same bytes.
    flipped = [data for data in flipped if unzipped(data) != b"".join(lines)]
    cut = [whole[:size] for size in range(len(whole))]
    for data in [*cut, *flipped, *(gzip.compress(b"".join(each)) for each in edited), b"text"]:
        path.write_bytes(data)
        with pytest.raises(PlanbusError, match="Nothing was restored"), reading(path):
            pass
    path.write_bytes(gzip.compress(b"".join(lines).replace(b'"v":1', b'"v":2', 1)))
    with pytest.raises(PlanbusError, match="Upgrade planbus"), reading(path):
        pass
    path.write_bytes(gzip.compress(b"".join(lines), 0).replace(b'"v":1', b'"v":2', 1))
    with pytest.raises(PlanbusError, match="is damaged"), reading(path):
        pass


async def test_a_second_restore_does_not_clear_away_the_first(client, path, monkeypatch):
    await client.world.put("k", 1)
    await back_up(client._bus, path)
    namespace, fill = f"r{secrets.token_hex(5)}", backup.load

    async def with_a_competitor(*arguments, **options):
        monkeypatch.setattr(backup, "load", fill)
        with pytest.raises(PlanbusError, match="Another restore"):
            await restore(path, namespace)
        return await fill(*arguments, **options)

    monkeypatch.setattr(backup, "load", with_a_competitor)
    async with planbus.connect(namespace=await restore(path, namespace)) as restored:
        assert (await restored.world.get("k")).value == 1


async def test_a_final_backup_sends_a_queued_call_and_never_one_that_had_started(client, app, path):
    async with app.serve():
        pass
    async with host(Roles(router="service"), None, None):
        for name in "queued", "started":
            await client.submit(plan=chain(f"charge {name}"), run_id=name)
            await eventually(lambda name=name: events(client.run(name), "dispatched"))
    [call] = await events(client.run("started"), "dispatched")
    await client._bus.claims.start(call.pool, "started", call.call, 1, 1, "an executor that was killed")
    await back_up(client._bus, path)
    namespace = await restore(path, final=True)
    async with planbus.connect(namespace=namespace) as restored:
        async with app.serve(namespace=namespace):
            assert (await restored.run("queued").result(30)).answer == "queued"
            await question_of(restored.run("started"), "unknown_outcome")
            await eventually(lambda: nothing_in(restored._bus, "call"))
        assert app.did == ["queued"]


async def nothing_in(bus, area):
    return not await stored(bus, area)


async def test_the_restore_mark_passes_to_a_fork_and_to_a_dispute_that_no_router_had_seen(client, app, path):
    async with app.serve():
        await question_of(await client.submit(plan=chain("wire a"), run_id="r"), "approval")
    await client.world.declare("owner", rule="person")
    for author in "ab":
        fact = await client.world.propose("owner", author, author=author)
    taken = await back_up(client._bus, path)
    namespace = await restore(path)
    async with planbus.connect(namespace=namespace) as restored, app.serve(namespace=namespace):
        fork = await restored.run("r").fork(plan=chain("charge a"))
        await fork.approve(await question_of(fork, "approval"))
        await question_of(fork, "unknown_outcome")
        await starts(restored, fact)
        later = await restored.world.propose("owner", "c", author="c")
        marks = [(await starts(restored, each)).submission.restored_from for each in (fact, later)]
        assert marks == [taken.taken_at, None] and app.did == []


async def starts(client, fact):
    return (await eventually(lambda: events(client.run(f"dispute-{fact.revision}"), "run_started")))[0]


async def test_a_log_of_a_newer_planbus_stops_the_restore(client, path):
    record = {"v": 99, "commit": "c", "run_id": "r"}
    await client._bus.js.store(client._bus.subjects.of("log", "r"), json.dumps(record).encode())
    await back_up(client._bus, path)
    with pytest.raises(PlanbusError, match=r"stays closed.*Upgrade planbus"):
        await restore(path)


async def test_each_effect_happens_once_around_a_backup_of_a_busy_namespace(client, app, path):
    """The store is lost a little after the backup. Whoever is asked looks in the ledger of the tools."""
    names = [f"r{number}" for number in range(int(os.environ.get("PLANBUS_BACKUP_RUNS", 6)))]
    async with app.serve():
        for name in names:
            child = {"app": "default", "goal": f"charge {name}b"}
            await client.submit(plan=chain(f"charge {name}a", child, f"charge {name}c"), run_id=name)
        await back_up(client._bus, path)
    namespace = await restore(path)

    async def answering(restored):
        async for question in restored.questions():
            done = {"outcome": "succeeded", "value": (name := question.args["name"])}
            await restored.run(question.run_id).answer(question, done if name in app.did else "retry")

    async with planbus.connect(namespace=namespace) as restored, app.serve(namespace=namespace):
        person = asyncio.create_task(answering(restored))
        answers = [(await restored.run(name).result(100)).answer for name in names]
        person.cancel()
    assert answers == [f"{name}c" for name in names]
    assert sorted(app.did) == sorted(name + part for name in names for part in "abc")
