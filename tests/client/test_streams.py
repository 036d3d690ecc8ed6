"""`run.stream()` on a real server."""

import asyncio
import threading
from urllib.parse import quote, urlsplit

import pytest
from pydantic import SecretStr

import planbus
from planbus import App, Context, Continue, ModelPlanner, Plan, Retry, Step, SyncContext, ToolError
from planbus.app.streaming import TextWriter
from planbus_schemas.messages import Cancel, wrap
from support.chat_app import text_of
from support.model_server import ModelServer, Says
from support.proxy import Proxy
from support.scripted import call
from support.services import eventually, plan, step

SECRET = "correct horse/battery"


class Reader:
    def __init__(self, run):
        self.chunks = []
        self.task = asyncio.create_task(self._read(run))

    async def _read(self, run):
        async for chunk in run.stream():
            self.chunks.append(chunk)

    async def shows(self, text):
        await eventually(lambda: text_of(self.chunks) == text or (self.task.done() and self.task.result()))

    async def end(self):
        await asyncio.wait_for(self.task, 30)
        return text_of(self.chunks)

    def of(self, kind):
        return [chunk for chunk in self.chunks if chunk.kind == kind]

    @property
    def all_text(self):
        return "".join(chunk.text for chunk in self.chunks)


@pytest.fixture
def app():
    """`recite` streams what the test puts into `app.lines`, and then does as the last entry says."""
    app = App()
    app.lines = asyncio.Queue()

    @app.tool(effect="read")
    async def recite(ctx: Context, password: SecretStr | None = None) -> str:
        said = ""
        while isinstance(line := await app.lines.get(), str):
            said += line
            ctx.stream(line)
        if isinstance(line, Exception):
            raise line
        return said

    @app.tool(effect="irreversible")
    def sign(text: str, ctx: SyncContext) -> dict:
        ctx.stream(text)
        return {"signed": True}

    def say(*lines):
        for line in lines:
            app.lines.put_nowait(line)

    app.say = say
    return app


def recital(client, **args):
    return client.submit(plan=plan(step("r", "recite", **args), answer="${r}"))


async def test_readers_that_join_at_the_start_midway_and_after_the_end_get_the_answer(client, app):
    async with app.serve():
        early = Reader(run := await recital(client))
        app.say("One, ", long := "é😀" * 9_000)
        await early.shows(f"One, {long}")
        await (late := Reader(client.run(run.id))).shows(f"One, {long}")
        app.say(" three.", None)
        answer = (await run.result(30)).answer
        assert [await each.end() for each in (early, late, Reader(run))] == [answer] * 3
    assert not early.of("reset") + late.of("reset")
    kinds = [chunk.event.kind for chunk in early.of("event")]
    assert (kinds[0], early.chunks[-1].event.kind, kinds.count("dispatched")) == (
        "run_started",
        "run_ended",
        1,
    )
    records = [record async for _, record in client._bus.log.read(run.id)]
    assert str(records).count("One, ") == 2  # The step's result and the answer, and no chunk.


async def test_a_retry_resets_the_text(client, app):
    async with app.serve():
        reader = Reader(await recital(client))
        app.say("A false start")
        await reader.shows("A false start")
        app.say(Retry(after=0), "The real")
        await reader.shows("The real")
        app.say(" thing", None)
        assert (await reader.end(), len(reader.of("reset"))) == ("The real thing", 1)


async def test_progress_comes_as_chunks_of_its_own_with_secrets_masked(client, app):
    @app.tool(effect="read")
    async def copy(password: SecretStr, ctx: Context) -> None:
        while app.lines.empty():
            await ctx.progress(f"Using {password.get_secret_value()}", done=1, total=4)
            await asyncio.sleep(0.05)

    async with app.serve():
        reader = Reader(await client.submit(plan=plan(step("c", "copy", password=SECRET), answer="${c}")))
        chunk, *_ = await eventually(lambda: reader.of("progress"))
        app.say(None)
        assert await reader.end() == ""
    assert (chunk.step, chunk.text, chunk.done, chunk.total) == ("c", "Using ***", 1, 4)


async def test_a_failed_run_takes_back_its_text(client, app):
    async with app.serve():
        reader = Reader(await recital(client))
        app.say("All is well")
        await reader.shows("All is well")
        app.say(ToolError("it is not"))
        assert await reader.end() == ""


async def test_a_reader_whose_connection_was_cut_gets_what_it_missed(nats, client, app):
    proxy = Proxy()
    port = proxy.via(urlsplit(nats).port)
    await proxy.start()
    async with app.serve(), planbus.connect(f"nats://127.0.0.1:{port}") as distant:
        near = Reader(run := await recital(client))
        far = Reader(distant.run(run.id))
        app.say("Before, ")
        await far.shows("Before, ")
        proxy.isolate(urlsplit(nats).port)
        for link in list(proxy.links):
            link.cut()
        app.say("during, ")
        await near.shows("Before, during, ")
        proxy.heal()
        await far.shows("Before, during, ")
        app.say("after.", None)
        assert (await far.end(), far.of("reset")) == ("Before, during, after.", [])
    proxy.close()


async def test_a_reader_that_reads_nothing_holds_up_no_run(client, app):
    async with app.serve():
        chunks = (run := await recital(client)).stream()
        await anext(chunks)
        app.say(*(f"{number} " for number in range(20_000)), None)
        answer = (await run.result(30)).answer
    rest = [chunk async for chunk in chunks]
    assert (text_of(rest), len(rest) < 20) == (answer, True)


@pytest.mark.parametrize("form", [SECRET, quote(SECRET, safe="")])
async def test_a_secret_that_is_split_across_chunks_is_masked_on_the_wire_too(client, app, form):
    wire = []
    await client._bus.notifications.on_progress(None, lambda envelope: wire.append(envelope.payload.text))
    async with app.serve():
        reader = Reader(await recital(client, password=SECRET))
        app.say(f"It is {form[:9]}")
        await reader.shows("It is ")
        app.say(form[9:], "!")
        await reader.shows("It is ***!")
        app.say(None)
        assert await reader.end() == reader.all_text == "".join(wire) == "It is ***!"
    assert "horse" not in str(reader.chunks)


async def test_text_stays_for_a_late_reader_of_a_run_whose_answer_has_no_words(client, app):
    steps = step("a", "recite"), step("b", "sign", after=["a"], text=" Signed.")
    app.say("Dear Ann.", None)
    async with app.serve():
        first = Reader(run := await client.submit(plan=plan(*steps, answer="${b}")))
        [chunk] = await eventually(lambda: first.of("question"))
        await (second := Reader(run)).shows("Dear Ann.")
        await run.approve(chunk.question)
        await run.result(30)
        assert [await each.end() for each in (first, second, Reader(run))] == ["Dear Ann. Signed."] * 3


async def test_a_models_answer_is_streamed_and_its_words_after_an_error_are_not(client):
    held = threading.Event()
    script = [
        Says("Hello there, Ann!", pause=held),
        call("fail"),
        "Oh: the database is on fire.",
        "Try later.",
    ]
    with ModelServer(*script) as server:
        app = App("talk")
        app.tool(effect="read", name="fail")(_fail)
        app.planner(ModelPlanner(server.name))
        async with app.serve():
            thread = client.thread("t", app="talk")
            early = Reader(run := await thread.send("Hi"))
            await early.shows("Hello th")
            await (late := Reader(run)).shows("Hello th")
            held.set()
            assert (
                [await each.end() for each in (early, late)]
                == [early.all_text] * 2
                == ["Hello there, Ann!"] * 2
            )
            failing = Reader(run := await thread.send("Look it up"))
            assert (await failing.end(), failing.all_text) == ("Try later.", "Try later.")
            assert (await run.result()).status == "failed"
    assert "on fire" not in server.requests[-1].text


async def _fail() -> str:
    raise ToolError("the database is on fire")


async def test_a_reply_along_the_way_is_not_the_end_of_the_text(client, app):
    app.planner(
        lambda state: (
            Continue("Soon.") if state.plan else Plan([Step("s", "sign", {"text": ""})], answer="${s}")
        )
    )
    async with app.serve():
        reader = Reader(run := await client.thread("t").send("Sign it"))
        await eventually(lambda: reader.of("question"))
        await client.thread("t").send("When?")
        await reader.shows("Soon.")
        await run.approve()
        assert await reader.end() == ""


async def test_text_that_is_not_stored_in_time_is_logged_with_that_cause(client, monkeypatch, caplog):
    monkeypatch.setattr("planbus.app.streaming._CLOSE_SECONDS", 0)
    request = wrap(Cancel(by="ann"), id="call", sender="router", to="shop:say", trace_id="", run_id="run")
    writer = TextWriter(client._bus, asyncio.get_running_loop(), request, None)
    writer.write("Hello")
    await writer.finish()
    assert "the end of a call's streamed text: timeout" in caplog.text
