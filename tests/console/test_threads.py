"""Threads and streams over HTTP."""

import secrets
from types import SimpleNamespace

import pytest

from console.harness import TOKEN, Api, at, link_of
from support import chat_app
from support.services import Services


@pytest.fixture(scope="module")
def chat(server, tmp_path_factory):
    services = Services(tmp_path_factory.mktemp("chat"))
    place = "--nats", server.url, "--namespace", f"c{secrets.token_hex(5)}"
    flags = "--app", chat_app.__file__, "--listen", "127.0.0.1:0"
    try:
        yield (
            api := Api(link_of(services.spawn("up", *place, *flags, env={"PLANBUS_CONSOLE_TOKEN": TOKEN})))
        )
        api.http.close()
    finally:
        services.kill_all()


def send(api, thread, text, expect=202, **more):
    return api.post(f"v1/threads/{thread}/messages", expect, text=text, app="chat", **more)


def shown(chunks):
    return chat_app.text_of(SimpleNamespace(**{"text": ""} | chunk) for _, chunk in chunks)


def test_a_reader_that_reconnects_gets_each_event_once_and_ends_with_the_answer(chat):
    word = "abcdefghij" * 10
    path = f"{at(send(chat, 'a%2Fb', f'spell {word}')['run_id'])}/stream"
    with chat.events(path) as chunks:
        seen = [next(chunks)]
        while not shown(seen):
            seen.append(next(chunks))
    with chat.events(path, seen[-1][0]) as chunks:
        seen += chunks
    ids = [chunk["event"]["id"] for _, chunk in seen if chunk["kind"] == "event"]
    assert (shown(seen), len(set(ids))) == (word, len(ids))


def test_messages_are_listed_in_pages_with_secrets_masked(chat):
    runs = []
    for text in "Mine is hunter22", "login hunter22":
        runs.append(send(chat, "t", text, id=text[:4])["run_id"])
        assert chat.until(runs[-1], "succeeded")["thread"] == "t"
    first = chat.get("v1/threads/t/messages", limit=1)
    rest = chat.get("v1/threads/t/messages", cursor=first["next"])
    assert first["messages"] == [{"role": "user", "content": "Mine is ***", "run_id": runs[0], "id": "Mine"}]
    assert ([each["content"] for each in rest["messages"]][1:], rest["next"]) == (
        ["login ***", "Welcome, ***."],
        None,
    )
    assert send(chat, "t", "login hunter22", id="logi")["run_id"] == runs[1]


def test_refusals(chat):
    send(chat, "own", "Hi", principal={"tenant": "a"})
    assert "another principal" in send(chat, "own", "Hi", 409)
    assert "is empty" in send(chat, "own", "", 400)
    assert "no thread" in chat.get("v1/threads/nothing/messages", 404)
