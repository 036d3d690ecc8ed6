"""`client.erase`, with the services in this process."""

import asyncio
import itertools
import time
from types import SimpleNamespace

import pytest

import planbus
from operation.test_storage import small as small
from planbus.client.retries import retry
from planbus.router.cluster_view import ClusterView
from planbus.router.erasure.eraser import Eraser, resume_due
from planbus.router.erasure.search import Search
from planbus.router.retention import Reaper
from planbus_bus.admin.erasures import Erasures
from planbus_bus.transport.api import JetStreamApi
from planbus_schemas import messages as m
from planbus_schemas.errors import BadInput, StorageFull
from planbus_schemas.triggers import Skipped, Source, TriggerState
from support.customer_app import customer_app
from support.depot import fill_up, subjects_in, wind_on
from support.erasure import holding, nowhere
from support.services import asked, eventually, plan, step

ACME, OTHER = {"tenant": "acme"}, {"tenant": "other"}


@pytest.fixture
def app():
    return customer_app()


async def finish(client, goal, principal=ACME, **options):
    run = await client.submit(goal, app="crm", principal=principal, **options)
    assert (await run.result(30)).status == "succeeded"
    return run


async def listed(client):
    return {each.run_id for each in await client.runs()}


async def router_resumes(bus, monkeypatch, later=60):
    clock = SimpleNamespace(time=lambda: time.time() + later, monotonic=time.monotonic)
    with monkeypatch.context() as patch:
        patch.setattr("planbus.router.erasure.eraser.time", clock)
        return await resume_due(bus)


@pytest.mark.parametrize(
    "given",
    [
        {"principal": {}},
        {"principal": None},
        {"principal": "acme"},
        {"principal": {"tenant": ""}},
        {"principal": {"tenant": None}},
        {"principal": ACME, "keys": [""]},
        {"principal": ACME, "keys": "customers/"},
        {"principal": ACME, "timeout": None},
    ],
)
async def test_what_would_erase_too_much_is_refused(client, given):
    await client.submit("say hello", principal=ACME, run_id="r")
    with pytest.raises(BadInput):
        await client.erase(**given)
    assert await listed(client) == {"r"}


async def test_what_no_router_has_read_is_erased_and_never_starts(client, app):
    large = {"text": "SECRET " * 60_000}
    await client.submit(
        "say SECRET", app="crm", principal={"tenant": 42, "user": "a"}, input=large, run_id="a"
    )
    await client.submit("say SECRET", app="crm", principal={"tenant": "42", **large}, run_id="b")
    await client.thread("t", app="crm", principal={"tenant": 42}).send("say SECRET")
    kept = await client.submit("say hello", app="crm", principal={"tenant": 420, "user": "a"})

    before = await subjects_in(client._bus)
    preview = await client.erase(principal={"tenant": 42}, dry_run=True)
    assert await subjects_in(client._bus) == before
    erasure = await client.erase(principal={"tenant": 42})

    assert (preview.runs, preview.threads) == (erasure.runs, erasure.threads) == (["a", "b"], ["t"])
    assert await holding(client._bus, "SECRET") == []
    async with app.serve():
        assert (await kept.result(30)).answer == "You said hello"
        assert await listed(client) == {kept.id}
        await (await client.thread("t", app="crm", principal=OTHER).send("say mine now")).result(30)


async def test_a_live_run_with_no_router_is_reported_and_the_next_router_erases_only_it(
    client, app, monkeypatch
):
    async with app.serve():
        run = await client.submit("mail SECRET", app="crm", principal=ACME)
        await asked(run)
    with pytest.raises(TimeoutError, match=f'"{run.id}" is not erased yet.* no router is running'):
        await client.erase(principal=ACME)
    async with app.serve():
        later = await finish(client, "say I am back")
        assert await router_resumes(client._bus, monkeypatch)
        assert await holding(client._bus, "SECRET") == []
        assert await listed(client) == {later.id}


@pytest.mark.slow
async def test_an_undo_that_needs_a_person_is_reported_and_not_skipped(client, app):
    undo = {"tool": "mail", "args": {"text": "sorry"}}
    steps = step("a", "reserve", text="SECRET") | {"undo": undo}, step("b", "mail", text="x", after=["a"])
    async with app.serve():
        run = await client.submit(plan=plan(*steps), app="crm", principal=ACME)
        await asked(run)
        with pytest.raises(TimeoutError, match="undo waits for a person to answer q2"):
            await client.erase(principal=ACME, timeout=2)
        await run.approve("q2")
        await eventually(lambda: nowhere(client._bus, "SECRET"))


async def test_shared_keys_that_stay_are_reported_until_they_are_purged(client, app):
    async with app.serve():
        await finish(client, "record SECRET")
        await finish(client, "record public", OTHER)

        async def welcomed():
            return len(await client.runs(status="succeeded")) == 4

        await eventually(welcomed)
        first, again = await client.erase(principal=ACME), await client.erase(principal=ACME)
        assert (
            first.shared_keys
            == again.shared_keys
            == ["customers/acme/SECRET", "customers/acme/profile", "visits"]
        )
        assert (len(first.runs), again.runs) == (1, [])
        [welcome] = first.derived_runs
        assert (await client.run(welcome).result()).answer == {"said": "SECRET"}

        last = await client.erase(principal=ACME, keys=["customers/acme/"])
        assert (last.runs, last.purged_keys, last.shared_keys) == ([welcome], 2, ["visits"])
        assert await holding(client._bus, "SECRET") == await holding(client._bus, "acme") == []
        assert [fact.value for fact in await client.world.history("visits")] == [1, 2]
        assert len(await listed(client)) == 2


async def test_dead_letters_go_by_their_run_or_principal_even_past_the_bytes_that_are_kept(client):
    bus = client._bus
    run = await client.submit("say hello", principal=ACME)

    async def set_aside(payload, run_id):
        envelope = m.wrap(payload, id="m", sender="client", to="router", trace_id="", run_id=run_id)
        await bus.dead_letters.put("somewhere", await bus.codec.encode(envelope), "unusable")

    await set_aside(m.Returned(call="c", value="SECRET " * 1000), run.id)
    await set_aside(m.Submit(goal="SECRET", input={"a": "SECRET " * 60_000}, principal=ACME), "refused")
    await bus.dead_letters.put(bus.inbox.subject("result", "crm:mail", run.id), b"{SECRET", "not JSON")
    await set_aside(m.Submit(goal="public", principal=OTHER), "theirs")
    await client.erase(principal=ACME)
    assert await holding(bus, "SECRET") == []
    assert ["public" in each.data for each in await bus.dead_letters.newest(10)] == [True]


async def test_a_triggers_skips_forget_the_purged_keys(client):
    skips = [Skipped(0, "It cannot be checked.", key) for key in ("c/acme/SECRET", "c/other/k")]
    state = TriggerState(nonce="n", source=Source(fact="c/*"), skips=skips)
    await client._bus.triggers.swap("crm:t", state, 0)
    await client.erase(principal=ACME, keys=["c/acme/"])
    assert (await client._bus.triggers.get("crm:t")).state.skips == skips[1:]


async def test_a_clashing_submission_does_not_take_another_tenants_run_with_it(client, app):
    async with app.serve():
        theirs = await finish(client, "say hello", OTHER)
    await theirs._run.send(m.Submit(goal="say SECRET", app="crm", principal=ACME))
    assert (await client.erase(principal=ACME)).runs == []
    assert await holding(client._bus, "SECRET") == []
    assert (await theirs.result()).answer == "You said hello"


async def test_a_thread_whose_runs_retention_removed_loses_its_waiting_message(client, app, monkeypatch):
    thread = client.thread("t", app="crm", principal=ACME)
    async with app.serve():
        await (await thread.send("say hello")).result(30)
    await thread.send("say SECRET")
    wind_on(monkeypatch, 8 * 86_400)
    assert await Reaper(client._bus, ClusterView(client._bus), lambda _: True).reap()
    assert (await client.erase(principal=ACME)).threads == ["t"]
    assert await thread.messages() == await holding(client._bus, "SECRET") == []


async def test_an_erasure_forgets_itself_and_spares_a_run_that_uses_an_id_again(client, app, monkeypatch):
    bus = client._bus
    async with app.serve():
        await finish(client, "say SECRET", run_id="r")
        await finish(client, "say SECRET", run_id="s")
    await client.erase(principal=ACME, keys=["customers/acme/"])
    wind_on(monkeypatch, 2 * 86_400)
    await Reaper(bus, ClusterView(bus), lambda _: True).reap()
    wind_on(monkeypatch, 0)
    fact = await client.world.put("customers/acme/new", 1)
    async with app.serve():
        theirs = await finish(client, "say hello", OTHER, run_id="r")
    assert await router_resumes(bus, monkeypatch)
    assert [each for each in await subjects_in(bus) if each.startswith("claim.eras")] == []
    assert (await theirs.result()).answer == "You said hello"
    assert await client.world.get(fact.key) == fact


async def test_a_retry_of_an_earlier_run_with_the_same_id_stays(client, app, monkeypatch):
    bus = client._bus
    async with app.serve():
        await asked(source := await client.submit("mail x", app="crm", principal=OTHER, run_id="r"))
        await source.cancel()
        await source.result(30)
        await asked(theirs := client.run((await retry(bus, "r")).retried_as))
        await source.delete()
        wind_on(monkeypatch, 2 * 86_400)
        await eventually(Reaper(bus, ClusterView(bus), lambda _: True).reap)
        wind_on(monkeypatch, 0)
        await finish(client, "say SECRET", run_id="r")
        monkeypatch.setattr("planbus.router.erasure.search.SKEW_SECONDS", 0)
        assert [(await client.erase(principal=ACME)).runs for _ in range(2)] == [["r"], []]
        assert await listed(client) == {theirs.id}


async def test_the_forks_of_a_triggers_run_go_with_its_key_however_many(client, app, monkeypatch):
    for module in "history.related_forks", "router.erasure.search":
        monkeypatch.setattr(f"planbus.{module}.MAX_LISTED", 1)
    async with app.serve():
        await client.world.put("customers/acme/profile", "SECRET")
        await (source := client.run((await eventually(client.runs))[0].run_id)).result(30)
        await (theirs := await (await finish(client, "say hello", {})).fork()).result(30)
        for _ in range(2):
            await (await source.fork()).result(30)
        assert len((await client.erase(principal=ACME, keys=["customers/acme/"])).runs) == 3
    assert await holding(client._bus, "SECRET") == []
    assert theirs.id in await listed(client)


async def test_an_undo_still_has_the_customers_keys(client, app, monkeypatch):
    refunded = []

    @app.tool(effect="write")
    async def refund(ctx: planbus.Context) -> None:
        refunded.extend(fact.value for fact in await ctx.world.list("customers/acme/"))

    await client.world.put("customers/acme/card", "SECRET")
    steps = (
        step("a", "reserve", text="x") | {"undo": {"tool": "refund"}},
        step("b", "mail", text="x", after=["a"]),
    )
    async with app.serve():
        await asked(await client.submit(plan=plan(*steps), app="crm", principal=ACME))
    with pytest.raises(TimeoutError):
        await client.erase(principal=ACME, keys=["customers/acme/"])
    async with app.serve():
        assert await router_resumes(client._bus, monkeypatch)
    assert refunded == ["SECRET"]
    assert await holding(client._bus, "SECRET") == []


async def test_of_two_erasures_at_once_one_that_finds_nothing_left_keeps_the_order(client, app, monkeypatch):
    bus, runs = client._bus, Search.runs
    async with app.serve():
        run = await finish(client, "say SECRET")

    async def overtaken(*args, **kwargs):
        monkeypatch.setattr(Search, "runs", runs)
        [(version, order)] = [each async for each in Erasures(bus).all()]
        # It was ordered first, so its version is not the newest.
        await Eraser(bus, order, version - 1).run(30)
        return await runs(*args, **kwargs)

    monkeypatch.setattr(Search, "runs", overtaken)
    await client.erase(principal=ACME)
    await bus.blobs.put(run.id, b"A tool stores SECRET late.")
    await router_resumes(bus, monkeypatch)
    assert await holding(bus, "SECRET") == []


@pytest.mark.slow
@pytest.mark.parametrize("small", ["server"], indirect=True)
async def test_an_erasure_frees_the_storage_that_it_needs(small, app):
    async with app.serve():
        theirs = await finish(small, "say hello", OTHER)
        await finish(small, "reserve SECRET", input={"file": "SECRET " * 40_000}, run_id="r")
    await fill_up(small)
    with pytest.raises(StorageFull, match="planbus delete"):
        await small.erase(principal={"tenant": "nobody"})
    assert (await small.erase(principal=ACME)).runs == ["r"]
    assert await holding(small._bus, "SECRET") == []
    assert (await theirs.result()).answer == "You said hello"


async def test_a_run_that_was_deleted_while_storage_was_full_is_erased(client, app):
    async with app.serve():
        run = await finish(client, "reserve SECRET")
    assert await client._bus.purger.truncate(run.id)
    assert (await client.erase(principal=ACME, timeout=2)).runs == [run.id]
    assert await holding(client._bus, "SECRET") == []


@pytest.mark.slow
async def test_held_calls_corrections_and_retries_go_while_the_app_is_paused(client, app):
    bus, whose = client._bus, {"app": "crm", "principal": ACME}
    async with app.serve():
        await asked(corrected := await client.submit("mail x", **whose))
        await corrected.approve(args={"text": "SECRET"})
        await asked(cancelled := await client.submit("mail SECRET", **whose))
        await cancelled.cancel()
        await asyncio.gather(corrected.result(30), cancelled.result(30))
        await asked(client.run((await retry(bus, cancelled.id)).retried_as))
        await client.pause("crm:reserve")
        theirs = await client.submit("reserve public", app="crm", principal=OTHER)
        await client.submit("reserve SECRET", **whose)
        await eventually(lambda: bus.calls.held.exists("acme"))
        await client.pause("crm:*")
        assert len((await client.erase(principal=ACME)).runs) == 4
        assert await holding(bus, "SECRET") == await holding(bus, "claim.retry") == []
        await asyncio.gather(client.resume("crm:*"), client.resume("crm:reserve"))
        assert (await theirs.result(30)).answer == "public"


class Killed(BaseException):
    pass


@pytest.mark.slow
async def test_a_router_finishes_an_erasure_that_stopped_at_any_write(client, monkeypatch):
    """Each round stops the client two writes later, until one gets through."""
    bus, exchange = client._bus, JetStreamApi._exchange
    for writes in itertools.count(1, 2):
        marker, whose = f"SECRET{writes}.", {"tenant": f"t{writes}"}
        async with customer_app().serve():
            await (
                await client.thread(f"t{writes}", app="crm", principal=whose).send(f"record {marker}")
            ).result(30)
            await eventually(lambda: ended(client, 2))
        left = writes

        async def dying(self, subject, *args, **kwargs):
            nonlocal left
            is_write = not subject.startswith("$JS") or ".PURGE." in subject or ".DELETE." in subject
            if self.connection is not bus.connection and is_write and (left := left - 1) < 0:
                raise Killed
            return await exchange(self, subject, *args, **kwargs)

        with monkeypatch.context() as patch:
            async with planbus.connect() as doomed:
                patch.setattr(JetStreamApi, "_exchange", dying)
                try:
                    await doomed.erase(principal=whose, keys=[f"customers/t{writes}/"])
                    break
                except Killed:
                    pass
        await router_resumes(bus, monkeypatch)
        assert await holding(bus, marker) == [], f"after {writes} writes"
        assert (await client.erase(principal=whose, dry_run=True)).shared_keys == ["visits"]
    assert writes > 20


async def ended(client, count):
    return len(await client.runs(status="succeeded")) == count
