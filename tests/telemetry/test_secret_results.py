"""A tool returns a secret, others take it as plain text and let it out, and every surface is searched."""

import base64
import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated
from urllib.parse import quote

import pytest
from pydantic import BaseModel, Field, SecretStr

from planbus import App, ModelPlanner, SyncContext, ToolError
from planbus.telemetry import names
from planbus.testing import simulate
from planbus_schemas.messages import Progress
from support.scripted import Scripted, give_up, plan, ref, step, text_of

Secret = Annotated[str, Field(json_schema_extra={"format": "password", "writeOnly": True})]
TOKEN = "zqj/é+zqj-0123456789"
log = logging.getLogger("shop")


class Login(BaseModel):
    user: str
    tokens: list[SecretStr]


def leaks(*shown):
    return re.findall(r".{0,40}(?:zqj|enFq|cWov).{0,40}", repr(shown))


def shop(model=None, name="default"):
    app = App(name)
    app.got = []

    @app.tool(effect="read")
    def issue() -> Login:
        return Login(user="annika", tokens=[SecretStr(TOKEN)])

    @app.tool(effect="read")
    def header(token: str) -> str:
        return f"Bearer {token}"

    @app.tool(effect="read")
    def use(text: str, ctx: SyncContext) -> str:
        app.got.append(text)
        token = text.removeprefix("Bearer ")
        log.warning("using %r", token, exc_info=ValueError(token))
        with ThreadPoolExecutor() as threads:
            threads.submit(ctx.progress, f"using {quote(token)}").result()
        raise ToolError(f"401 for {base64.b64encode(token.encode()).decode()}")

    @app.tool(effect="read")
    def log_in(password: Secret) -> bool:
        app.got.append(password)
        return True

    if model:
        app.planner(ModelPlanner(model))
    return app


def prompts_of(model):
    return [text_of(prompt) + json.dumps(prompt.schema) for prompt in model.prompts]


def written(id, tool, args=None, **more):
    return {"id": id, "tool": tool, "args": args or {}, **more}


ISSUE = written("t", "issue")


@pytest.mark.parametrize(
    "steps",
    [
        [ISSUE, written("u", "use", {"text": "${t.tokens[0]}"})],
        [ISSUE, written("u", "use", {"text": "Bearer ${t.tokens[-1]}"})],
        [ISSUE, written("u", "use", {"text": "${item}"}, for_each="${t.tokens}")],
        [ISSUE, written("u", "use", {"text": "${item}"}, for_each=["${t.tokens[0]}"])],
        [ISSUE | {"for_each": [1]}, written("u", "use", {"text": "${item.tokens[0]}"}, for_each="${t}")],
        [ISSUE, written("h", "header", {"token": "${t.tokens[0]}"}), written("u", "use", {"text": "${h}"})],
    ],
)
def test_a_tool_gets_the_secret_whole_and_its_failure_does_not_hold_it(steps):
    app = shop()
    with simulate(app, plan={"steps": steps}) as run:
        assert [text.removeprefix("Bearer ") for text in app.got] == [TOKEN]
        assert "401 for ***" in run.error.message and not leaks(run.transcript)


def test_an_undo_knows_of_the_secret_in_its_item():
    app, undo = shop(), {"tool": "use", "args": {"text": "${item}"}}

    @app.tool(effect="write")
    def grant(token: str) -> None: ...

    steps = [ISSUE, written("g", "grant", {"token": "${item}"}, for_each="${t.tokens}", undo=undo)]
    with simulate(app, plan={"steps": [*steps, written("u", "use", {"text": "no"}, after=["g"])]}) as run:
        assert app.got == ["no", TOKEN]
        assert run._harness.run.tasks["undo:g[0]"].failure.message == "401 for ***"


def test_a_model_passes_on_and_answers_with_a_secret_that_it_never_sees():
    token = ref("t", "tokens[0]")
    model = Scripted(
        plan(step("t", "issue")),
        plan(step("h", "header", {"token": token})),
        plan(step("u", "log_in", {"password": "Bearer ***"})),
        plan(step("u", "log_in", {"password": ref("h")})),
        "It is ${t.tokens[0]}",
    )
    with simulate(app := shop(model), "log in") as run:
        assert (run.answer, app.got) == (f"It is {TOKEN}", [f"Bearer {TOKEN}"])
        assert not leaks(prompts_of(model), run.transcript)
    assert '{"user":"annika","tokens":["${t.tokens[0]}"]}' in model.told(1)
    assert "stands for a secret" in model.told(3)


def test_a_result_that_breaks_what_was_expected_is_masked_too():
    model = Scripted(plan(step("t", "issue", expect={"properties": {"tokens": {"const": 1}}})), give_up())
    with simulate(shop(model), "log in") as run:
        assert "contradiction" in model.told() and not leaks(prompts_of(model), run.transcript)


def test_a_model_fills_a_secret_argument_with_a_secret_that_it_never_sees():
    model = Scripted({"password": "Bearer ${t.tokens[0]}"})
    steps = [ISSUE, written("u", "log_in", fill=["password"], after=["t"])]
    with simulate(app := shop(model), plan={"steps": steps, "answer": "${u}"}) as run:
        assert (run.answer, app.got, leaks(prompts_of(model))) == (True, [f"Bearer {TOKEN}"], [])


@pytest.mark.parametrize("copied", ["${t.tokens[0]}", "Bearer ***"])
def test_a_plain_argument_is_filled_with_neither_a_secret_nor_its_placeholder(copied):
    model = Scripted({"text": copied}, {"text": "plain"}, give_up())
    steps = [ISSUE, written("u", "use", fill=["text"], after=["t"])]
    with simulate(app := shop(model), plan={"steps": steps}):
        assert app.got == ["plain"] and "secret" in model.told(1)


async def test_no_log_line_progress_or_span_shows_it(host, client, monkeypatch, caplog):
    monkeypatch.setenv(names.CONTENT_VARIABLE, "true")
    heard, bus = [], client._bus
    listening = await bus.notifications.listen(
        bus.subjects.under("progress"), lambda it: heard.append(it.payload)
    )
    steps = [ISSUE, written("u", "use", {"text": "${t.tokens[0]}"}, optional=True)]
    async with shop().serve():
        run = await client.submit(plan={"steps": steps, "answer": "It is ${t.tokens[0]}"})
        assert (await run.result(30)).answer == f"It is {TOKEN}"
    await listening.close()
    assert heard == [Progress(step="u", message="using ***")]
    assert "using '***'" in caplog.text and "It is ***" in repr(host.spans())
    assert not leaks(caplog.text, host.spans())


async def test_no_model_of_a_child_a_parent_or_a_follow_up_is_sent_it(client):
    down = {"id": "c", "app": "inner", "goal": "use ${t.tokens[0]}", "args": {"it": "${t.tokens[0]}"}}
    inner = Scripted(plan(step("i", "header", {"token": ref("input", "it")}), answer=ref("i")))
    outer = Scripted(plan(step("u", "use", {"text": "Bearer ***"})), give_up())
    async with shop(outer).serve(), shop(inner, "inner").serve():
        run = await client.submit("go", plan={"steps": [ISSUE, down], "answer": "${c}"})
        assert (await run.result(30)).answer == f"Bearer {TOKEN}"
        await (await client.submit("and now?", follows=run.id)).result(30)
        assert "Bearer ***" in outer.told() and "use ***" in inner.told()
        assert "stands for a secret" in outer.told()

        inner.replies = [plan(step("t", "issue"), answer=ref("t"))]
        await (await client.submit("go", plan={"steps": [down | {"goal": "issue", "args": {}}]})).result(30)
        assert "${c.tokens[0]}" in outer.told()
    assert not leaks(prompts_of(outer), prompts_of(inner))


def test_a_key_in_the_environment_is_kept_out_of_a_failure(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", TOKEN)
    with simulate(shop(), plan={"steps": [written("u", "use", {"text": TOKEN})]}) as run:
        assert "401 for <SHOP_API_KEY>" in run.error.message
