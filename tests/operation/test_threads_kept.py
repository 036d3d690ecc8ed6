"""Threads under retention, in backups and under accounts."""

from contextlib import AsyncExitStack

import pytest

import planbus
from operation.test_backups import restore
from operation.test_retention import YEAR, reap
from planbus.admin.backups.transfer import back_up
from planbus.hosting.app import definition_of
from planbus.hosting.roles import Roles, host
from planbus_bus.admin.sweep import sweep
from support import chat_app
from support.depot import question_of, subjects_in
from support.secured import secured
from support.services import asked, eventually


async def said(thread):
    return [each.content for each in await thread.messages()]


async def test_retention_leaves_nothing_of_a_thread_but_its_live_run(client, monkeypatch):
    app, done, live = (
        chat_app.chat_app(),
        client.thread("done", app="chat"),
        client.thread("live", app="chat"),
    )
    async with app.serve():
        for thread in done, live:
            await (await thread.send("spell ab")).result(30)
        await asked(waiting := await live.send("pay 1"))
    assert await sweep(client._bus) and not await client._bus.dead_letters.newest(5)
    async with app.serve():
        await eventually(lambda: _idle(client._bus))
    for later in YEAR, 2 * YEAR:
        await reap(client._bus, monkeypatch, later)
    assert (await said(done), await said(live)) == ([], ["pay 1"])
    assert not [each for each in await subjects_in(client._bus) if "done" in each or "claim.text" in each]
    async with app.serve():
        await waiting.approve()
        anew = await client.thread("done", app="chat", principal={"another": "one"}).send("Hi")
        assert [(await run.result(30)).reply for run in (waiting, anew)] == ["Paid 1.", "You said: Hi"]


async def _idle(bus):
    return not await anext(bus.inbox.pending(None, None), None)


@pytest.mark.parametrize("final", [True, False])
async def test_a_restored_thread_goes_on_and_a_message_that_may_have_run_pays_nothing_unasked(
    client, tmp_path, final
):
    app = chat_app.chat_app()
    async with app.serve():
        await (await client.thread("a", app="chat").send("credit 1", id="m1")).result(30)
        await asked(waiting := await client.thread("a", app="chat").send("ask"))
    unread = await client.thread("b", app="chat").send("credit 2")
    await back_up(client._bus, path := tmp_path / "backup")
    namespace = await restore(path, final=final)
    async with app.serve(namespace=namespace), planbus.connect(namespace=namespace) as restored:
        thread = restored.thread("a", app="chat")
        await thread.send("credit 1", id="m1")
        assert (await thread.send("17")).id == waiting.id
        await restored.run(waiting.id).result(30)
        assert await said(thread) == [
            "credit 1",
            "Credited 1.",
            "ask",
            "Which order?",
            "17",
            "You said: ask | 17",
        ]
        run = restored.run(unread.id)
        await (run.result(30) if final else question_of(run, "unknown_outcome"))
    assert app.paid == ([1, 2] if final else [1])


@pytest.fixture
def place(tmp_path):
    served = {role: {"role": role, "app": chat_app.__file__} for role in ("planner", "executor")}
    with secured(
        tmp_path, served | {role: {"role": role} for role in ("router", "client", "observer")}
    ) as place:
        yield place


async def test_each_role_has_the_rights_for_its_part_of_a_chat(place, caplog):
    app = chat_app.chat_app()
    async with AsyncExitStack() as stack:

        async def enter(user, manager):
            return await stack.enter_async_context(place.login(user, manager))

        await enter("router", host(Roles(router="service"), None, None))
        await enter("planner", host(Roles(app=definition_of(app), planner=True), None, None))
        await enter("executor", host(Roles(app=definition_of(app), executor=True), None, None))
        client, observer = [await enter(user, planbus.connect()) for user in ("client", "observer")]
        thread, word = client.thread("t", app="chat"), "abc" * 20
        await (await thread.send("Hi")).result(30)
        chunks = [chunk async for chunk in (await thread.send(f"spell {word}")).stream()]
        assert chat_app.text_of(chunks) == word and sum(chunk.kind == "text" for chunk in chunks) > 1
        assert app.states[-1].messages[1].content == "You said: Hi"
        watched = observer.thread("t", app="chat")
        assert len(await said(watched)) == 4
        with pytest.raises(planbus.NotGranted, match="the client role"):
            await watched.send("Hi")
    assert not [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")]
