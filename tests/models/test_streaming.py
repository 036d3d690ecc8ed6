"""A model's words reach a sink as they come, from each provider's own kind of stream."""

import asyncio
import threading

import pytest

from planbus.models.calling import Model
from planbus.models.chat import Function, Prompt
from planbus.models.drafts import Draft
from planbus_schemas.intents import Message
from support.model_server import ModelServer, Says, Status
from support.scripted import call
from support.services import eventually

PROVIDERS = ["openai", "openai-responses", "anthropic", "google"]


class Sink:
    def __init__(self):
        self.text, self.resets = "", 0

    def write(self, text):
        self.text += text

    def reset(self):
        self.text, self.resets = "", self.resets + 1


def asking(server, sink, provider="openai", model=None):
    look = Function("look", "", {"type": "object", "properties": {"at": {"type": "string"}}})
    prompt = Prompt("", [Message("user", "Hi")], functions=(look,), sink=sink)
    return (model or Model(f"{provider}:m,url={server.url},key_env=TEST_KEY")).ask(prompt)


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("TEST_KEY", "a-key-for-the-tests")


@pytest.mark.parametrize("provider", PROVIDERS)
async def test_text_comes_before_the_reply_and_calls_and_cost_are_as_without_a_stream(provider):
    held, sink = threading.Event(), Sink()
    with ModelServer(Says("Good morning", pause=held), call("look", at="x")) as server:
        asked = asyncio.create_task(asking(server, sink, provider))
        await eventually(lambda: sink.text == "Good m" or (asked.done() and asked.result()))
        held.set()
        reply, calling = await asked, await asking(server, Sink(), provider)
    assert (reply.text, sink.text, reply.cost.tokens, len(server.requests)) == ("Good morning",) * 2 + (
        120,
        2,
    )
    assert [(each.name, each.arguments) for each in calling.calls] == [("look", '{"at": "x"}')]


@pytest.mark.parametrize("provider", PROVIDERS)
async def test_a_stream_that_breaks_off_is_taken_back_and_never_the_answer(provider):
    sink = Sink()
    with ModelServer(Says("You owe 1000 USD.", pause=True), "You owe nothing.") as server:
        assert ((await asking(server, sink, provider)).text, sink.text, sink.resets) == (
            "You owe nothing.",
            "",
            1,
        )


@pytest.mark.parametrize("first", [Status(400, "You must be verified to stream this model"), Says("lost")])
async def test_a_server_that_cannot_stream_is_asked_to_only_once(first):
    with ModelServer(first, "One", "Two", streams=False) as server:
        model = Model(server.name)
        assert [(await asking(server, Sink(), model=model)).text for _ in range(2)] == ["One", "Two"]
    assert [bool(each.body.get("stream")) for each in server.requests] == [True, False, False]


@pytest.mark.parametrize(
    ("reply", "shown"),
    [
        ("\n Two  words.\n\nIf a < b, pay $5 {or not}. \n", "Two  words.\n\nIf a < b, pay $5 {or not}."),
        ("<think>She is wrong.</think>Sure!", ""),
        ('Let me see. <tool_call>{"name": "look"}', "Let me see."),
        ('{"name": "look", "arguments": {}}', ""),
        ("```json\n{}", ""),
        ("Your code is ${login_1.code}.", "Your code is"),
    ],
)
@pytest.mark.parametrize("size", [1, 3, 100])
def test_a_draft_stops_before_reasoning_calls_and_references(reply, shown, size):
    draft = Draft(sink := Sink())
    for at in range(0, len(reply), size):
        draft.write(reply[at : at + size])
    assert sink.text == shown
