"""Retrying, cancelling, deleting and approving many runs."""

import asyncio
from contextlib import ExitStack

import pytest

import planbus
from planbus import BadInput, Plan, Step
from planbus.admin.backups.archive import reading
from planbus.admin.backups.transfer import back_up, restore
from planbus_bus.bus import open_bus
from planbus_bus.stores.indexes import Indexes
from support.billing import LOOKUP, ORDER, asking, billing, ended, ids, refund
from support.secured import secured
from support.services import eventually
from support.story import plan, step

ACME = {"principal": {"tenant": "acme"}}
SHIP_FIRST = plan(step("send", "ship"), step("pay", "charge", {"usd": 5}, after=["send"]), answer="${pay}")


async def gone(client, *run_ids):
    async def check():
        return not set(run_ids) & set(ids(await client.runs()))

    await eventually(check)


async def answers(client, result):
    return [(await client.run(item.retried_as).result(30)).answer for item in result.done]


async def test_a_tenants_failures_are_retried_once_and_marked(client):
    async with (app := billing()).serve():
        for run_id, tenant in ("a", "acme"), ("b", "acme"), ("other", "globex"):
            await ended(client, run_id, ORDER, tenant, world={"read": [f"{tenant}/*"]})
        await ended(client, "fine", LOOKUP)
        app.broken = False
        dry = await client.retry(**ACME, since="12h", dry_run=True)
        assert dry.dry_run and ids(dry.done) == ["a", "b"] and len(await client.runs()) == 4

        results = await asyncio.gather(*(client.retry(**ACME, since="12h") for _ in range(3)))
        done = sorted((item for result in results for item in result.done), key=lambda item: item.run_id)
        assert done == dry.done and not any(result.failed for result in results)
        assert await answers(client, dry) == ["shipped"] * 2 and app.did == ["charge 5"] * 3

        new = done[0].retried_as
        runs = {run.run_id: run for run in await client.runs()}
        assert len(runs) == 6 and (runs["a"].retried_as, runs[new].retry_of) == (new, "a")
        assert runs["other"].retried_as is None and runs[new].principal == {"tenant": "acme"}
        assert (await client.run("a").status()).retried_as == (await client.run("a").retry()).id == new
        assert (await client.run(new).status()).retry_of == "a"
        assert (await client.run(new)._run.read()).submission.world.read == ("acme/*",)
        assert (await (await client.run(new).fork()).result(30)).answer == "shipped"
        assert len([run for run in await client.runs() if run.retry_of]) == 2

        await client.run(new).delete()
        await gone(client, new)
        later = await client.retry(**ACME)
        assert (later.done, ids(later.skipped), later.skipped[0].retried_as) == ([], ["a", "b"], new)


async def test_a_failed_retry_is_retried_only_when_asked_for(client):
    async with (app := billing()).serve():
        await ended(client, "a", ORDER)
        assert await answers(client, first := await client.retry(**ACME)) == [None]
        second = await client.retry(**ACME)
        assert second.done == [] and "itself a retry" in second.skipped[1].note
        app.broken = False
        third = await client.retry(**ACME, again=True)
        assert ids(third.done) == [first.done[0].retried_as] and await answers(client, third) == ["shipped"]
    assert app.did == ["charge 5"]


async def test_an_interrupted_retry_is_completed_without_a_second_run(client, monkeypatch):
    async def cut_off(*_):
        raise planbus.Unreachable("the link is down")

    async with billing().serve():
        await ended(client, "a", ORDER)
        with monkeypatch.context() as patch, pytest.raises(planbus.Unreachable):
            patch.setattr(Indexes, "mark_retried", cut_off)
            await client.retry(**ACME)
        [item] = (await client.retry(**ACME)).done
        assert ids(await client.runs()) == [item.retried_as, "a"]


async def test_a_retry_asks_before_it_repeats_a_side_effect(client):
    undone = plan(
        step("pay", "charge", {"usd": 5}, undo={"tool": "charge", "args": {"usd": -5}}), ORDER["steps"][1]
    )
    async with (app := billing()).serve():
        await ended(client, "a", undone)
        app.broken = False
        [item] = (await client.retry(**ACME)).done
        assert "before it repeats 1 side effect" in item.note
        assert (await anext(client.questions())).run_id == item.retried_as
    assert app.did == ["charge 5", "charge -5"]


async def test_a_retry_asks_before_it_repeats_what_a_fork_has_done_since(client):
    async with (app := billing()).serve():
        run = await ended(client, "a", SHIP_FIRST)
        app.broken = False
        await (await run.fork()).result(30)
        [item] = (await client.retry(**ACME)).done
        assert (await anext(client.questions())).run_id == item.retried_as
    assert app.did == ["charge 5"]


async def test_a_run_that_was_followed_up_is_not_retried(client):
    async with (app := billing()).serve():
        run = await ended(client, "a", SHIP_FIRST)
        await ended(client, "b", SHIP_FIRST, follows="a")
        app.broken = False
        result = await client.retry(**ACME)
        assert (ids(result.done), ids(result.skipped)) == (["b"], ["a"])
        assert await answers(client, result) == ["paid"]
        with pytest.raises(BadInput, match='followed up by run "b"'):
            await run.retry()
        assert (await run.status()).retried_as is None
    assert app.did == ["charge 5"]


async def test_a_follow_up_also_stops_the_retry_of_an_earlier_retry(client):
    async with (app := billing()).serve():
        first = await (await ended(client, "a", SHIP_FIRST)).retry()
        await first.result(30)
        app.broken = False
        await ended(client, "b", SHIP_FIRST, follows="a")
        result = await client.retry(**ACME, again=True)
        assert result.done == [] and [item.retried_as for item in result.skipped] == [first.id, None]
    assert app.did == ["charge 5"]


async def test_runs_that_failed_before_they_had_a_plan(client, monkeypatch):
    monkeypatch.setattr("planbus.router.core.plan_acceptance.GRACE_SECONDS", 0.05)
    monkeypatch.setattr("planbus.router.core.plan_acceptance.RECHECK_SECONDS", 0.05)
    app, late = billing(), billing("late")

    @app.planner
    def planner(state):
        return planbus.GiveUp("no model") if app.broken else Plan([Step("a", "look")], answer="${a}")

    elsewhere = plan(step("pay", "late:charge", {"usd": 7}), answer="${pay}")
    async with app.serve():
        await ended(client, "goal", None, goal="look")
        await ended(client, "missing-tool", elsewhere, goal="look")
        await ended(client, "only-plan", elsewhere, plan_only=True)
        await ended(client, "malformed", {"steps": 3}, goal="look")
        app.broken = False
        async with late.serve():
            result = await client.retry(**ACME)
            goal, given, planned = await answers(client, result)
    assert (goal, given, planned["steps"][0]["id"], late.did) == ("seen", "paid", "pay", ["charge 7"])
    assert ids(result.skipped) == ["malformed"] and "Submit a corrected one" in result.skipped[0].note


async def test_a_child_is_retried_through_its_top_run_and_a_threads_run_is_not(client):
    app, shipping = billing(), billing("shipping")

    @shipping.planner
    def planner(state):
        failed = state.reason != "start"
        return planbus.GiveUp("down") if failed else Plan([Step("a", "ship")], answer="${a}")

    async with app.serve(), shipping.serve():
        await ended(client, "top", plan({"id": "sub", "app": "shipping", "goal": "ship"}, answer="${sub}"))
        talk = await client.thread("talk", app="shipping").send("ship")
        await talk.result(30)
        shipping.broken = False
        result = await client.retry(app="shipping")
        assert ids(result.done) == ["top"] and await answers(client, result) == ["shipped"]
        assert ids(result.skipped) == [talk.id] and "Send that thread a message" in result.skipped[0].note
        [child] = await client.runs(**ACME, app="shipping", status="failed")
        assert (await client.run(child.run_id).retry()).id == result.done[0].retried_as
        assert (await client.delete(**ACME, app="shipping")).done == []


async def test_a_run_that_cannot_be_handled_does_not_stop_the_rest(client):
    async with (app := billing()).serve():
        for run_id in "abc":
            await ended(client, run_id, ORDER)
        bus, app.broken = client._bus, False
        newer = b'{"v": 99, "run_id": "b", "commit": "x", "status": "failed", "at": 1, "events": []}'
        await bus.js.store(bus.subjects.of("log", "b"), newer)
        result = await client.retry(**ACME)
    assert (ids(result.done), ids(result.failed)) == (["a", "c"], ["b"])
    assert "Upgrade planbus" in result.failed[0].note


async def test_cancel_and_delete_touch_only_what_matches_and_may_be_repeated(client):
    async with (app := billing()).serve():
        await ended(client, "bad", ORDER)
        await (await client.run("bad").retry()).result(30)
        mine, theirs = await asking(client, "mine", refund(1)), await asking(client, "x", refund(2), "globex")
        assert ids((await client.cancel(**ACME, dry_run=True)).done) == ["mine"]
        dry = await client.delete(**ACME, dry_run=True)
        assert (len(dry.done), ids(dry.skipped)) == (2, ["mine"])
        assert not await mine._run.has_queued_cancel() and (await mine.status()).status == "waiting"
        assert len(await client.runs()) == 4

        await asyncio.gather(*(client.cancel(**ACME, by="ops", reason="flood") for _ in range(2)))
        assert (await mine.result(30)).error.message == "Cancelled by ops: flood"
        assert (await client.cancel(**ACME)).done == []

        results = await asyncio.gather(client.delete(**ACME), client.delete(**ACME))
        assert not any(result.failed for result in results)
        await gone(client, *ids(dry.done), "mine")
        assert ids(await client.runs()) == ["x"] and (await theirs.status()).status == "waiting"
        assert (await client.delete(**ACME)).done == []

        async def unmarked():
            return not await client._bus.indexes.retries_of(["bad"])

        await eventually(unmarked)
    assert app.did == ["charge 5"]


@pytest.mark.parametrize("action", ["retry", "cancel", "delete"])
async def test_with_no_filter_they_refuse(client, action):
    for filters in {}, {"app": None}, {"principal": {}}:
        with pytest.raises(BadInput, match=r"every run|empty"):
            await getattr(client, action)(**filters)


async def test_only_the_approvals_that_were_listed_are_given(client):
    async with (app := billing()).serve():
        first, denied = await asking(client, "a", refund(1)), await asking(client, "b", refund(2))
        await asking(client, "other", refund(3), "globex")
        assert await client.approvals(**ACME, tool="charge") == []
        shown = await client.approvals(**ACME, tool="refund")
        assert [question.args["usd"] for question in shown] == [1, 2]
        await asking(client, "later", refund(4))
        await denied.deny(by="bob")

        result = await client.approve(shown, by="ann")
        assert (ids(result.done), ids(result.failed)) == (["a"], ["b"])
        assert "already denied by bob" in result.failed[0].note
        await first.result(30)
        assert ids((await client.approve(shown)).skipped) == ["a"]
        assert ids((await client.deny(await client.approvals(**ACME))).done) == ["later"]
        assert ids(await client.approvals()) == ["other"]
    assert app.did == ["refund 1 to 01234"]


async def test_a_tool_does_not_match_the_approval_of_a_plan_that_has_other_calls(client):
    async with billing().serve(policy={"review_plan": True}):
        await asking(client, "one", refund(1))
        await asking(client, "mixed", plan(*refund(1)["steps"], ORDER["steps"][0]))
        assert ids(await client.approvals(tool="refund")) == ["one"]
        assert ids(await client.approvals(**ACME)) == ["one", "mixed"]


async def test_a_restored_run_is_still_marked_as_retried(client, tmp_path):
    async with (app := billing()).serve():
        await ended(client, "a", ORDER)
        app.broken = False
        await (new := await client.run("a").retry()).result(30)
    await back_up(client._bus, tmp_path / "backup")
    namespace = f"{client._bus.namespace}-2"
    async with open_bus(None, namespace, name="test", retry_timeout=20, restoring=True) as bus:
        with reading(tmp_path / "backup") as archive:
            await restore(bus, archive, final=True)
    async with planbus.connect(namespace=namespace) as restored:
        [failure] = await restored.runs(**ACME, error="tool_error", since="1h")
        assert (failure.run_id, failure.retried_as) == ("a", new.id)
        assert (await restored.retry(**ACME)).done == []


@pytest.mark.slow
async def test_the_least_logins_can_filter_retry_and_approve(tmp_path):
    users = {name: {"role": name} for name in ("admin", "client", "approver", "observer")}
    with ExitStack() as stack:
        place = await asyncio.to_thread(stack.enter_context, secured(tmp_path, users))
        async with (
            place.login("admin", (app := billing()).serve()),
            place.login("client", planbus.connect()) as client,
            place.login("approver", planbus.connect()) as approver,
            place.login("observer", planbus.connect()) as observer,
        ):
            await ended(client, "a", ORDER)
            app.broken = False
            assert await answers(client, await client.retry(**ACME, since="1h")) == ["shipped"]
            [failure] = await observer.runs(**ACME, status="failed", since="1h", tool="ship")
            assert failure.retried_as
            await ended(client, "after", LOOKUP, follows="a")
            run = await asking(client, "b", refund(1))
            with pytest.raises(planbus.NotGranted):
                await client.approve(await client.approvals(**ACME))
            assert ids((await approver.approve(await approver.approvals(**ACME))).done) == ["b"]
            assert (await run.result(30)).answer == "refunded"
