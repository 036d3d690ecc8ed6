"""A server repeats the key that it was given."""

import base64
import json
from urllib.parse import quote

import pytest

from planbus.app.context import Asking, CallScope
from planbus.common.redact import Redactor
from planbus.hosting.app import definition_of
from planbus.hosting.lifespan import lifespan_context
from planbus.mcp.elicitation import Elicitation
from planbus.testing.contexts import MemoryBackend
from support.fake_mcp import READ, FakeServer, Step, takes, tool

KEY = "zqj/é+zqj=0123"
FORMS = [KEY, quote(KEY), json.dumps(KEY), base64.b64encode(f"ann:{KEY}".encode()).decode()]


def says(text, **more):
    return {"reply": {"content": [{"type": "text", "text": text}], **more}}


async def test_no_error_or_question_has_the_key_and_a_result_is_left_as_it_is(tmp_path):
    issued = takes(token={"writeOnly": True, "maxLength": 4})
    tools = tool("reply", READ), tool("reply_issue", outputSchema=issued), tool("refuse"), tool("ask", READ)
    fake = FakeServer(tmp_path, *tools, env={"API_KEY": KEY})
    async with lifespan_context(definition_of(fake.app)):
        failed = await Step(fake.app, "s.reply", says(" ".join(FORMS), isError=True)).call()
        refused = await Step(fake.app, "s.refuse", {"url": f"/?key={quote(KEY)}"}).call()
        misfit = says("", structuredContent={"token": "xvk-issued"})
        unusable = await Step(fake.app, "s.reply_issue", misfit).call()
        assert (await Step(fake.app, "s.reply", says(KEY)).call()).value == KEY
        asked = await Step(fake.app, "s.ask", {"questions": [f"Use {quote(KEY)}?"]}).call()
    assert failed.failure.message == '*** *** "***" YW5uO***'
    assert "/?key=***'" in refused.failure.message and asked.text == "Use ***?"
    assert '"***" is longer' in unusable.failure.message


async def test_a_questions_default_is_masked_for_the_person_and_goes_back_as_it_came():
    (secrets := Redactor()).include(KEY)
    params = {"message": "Which?", "requestedSchema": takes(key={"type": "string", "default": KEY})}
    host = MemoryBackend(None, None, None)

    async def respond(*answers):
        interview = Elicitation(CallScope(host, "k", answers=list(answers)), {}, secrets, idempotent=True)
        await interview.resume()
        return await interview.respond({"q": params}, None)

    with pytest.raises(Asking) as asked:
        await respond()
    assert asked.value.schema["properties"]["key"]["default"] == "***"
    for answer in ({}, {"key": "***"}):
        assert (await respond(answer))["q"]["content"] == {"key": KEY}
