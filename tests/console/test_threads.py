"""Threads and streams over HTTP."""

import secrets
from types import SimpleNamespace

import pytest

from console.harness import TOKEN, Api, at, link_of, served
from console.tenants import on_bus, signed_in, unique
from support import chat_app
from support.servers import until


@pytest.fixture(scope="module")
def chat(server, tmp_path_factory):
    with served(server, tmp_path_factory.mktemp("chat"), "--app", chat_app.__file__) as api:
        yield api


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


def test_the_page_gets_a_threads_live_run_and_question_with_secrets_masked(chat):
    for text in "Mine is hunter22", "login hunter22":
        chat.until(send(chat, "shown", text)["run_id"], "succeeded")
    chat.asked(run := send(chat, "shown", "pay 5")["run_id"])
    view = chat.get("page/threads/shown")
    assert "hunter22" not in str(view) and view["messages"][0]["content"] == "Mine is ***"
    assert view["live"] == {"run_id": run, "status": "waiting"}
    assert [each["args"] for each in view["questions"]] == [{"order": 5}]
    chat.until(send(chat, "masked", "login hunter22")["run_id"], "succeeded")
    assert [each["goal"] for each in chat.get("page/threads", text="masked")["threads"]] == ["login ***"]


def test_a_message_from_the_page_keeps_the_threads_principal_and_limits(chat):
    given = {
        "principal": {"tenant": "a"},
        "limits": {"usd": 2},
        "tools": ["spell"],
        "world": {"read": ["a/*"]},
    }
    chat.until(send(chat, "kept", "Hi", **given)["run_id"], "succeeded")
    runs = {chat.post("page/threads/kept/messages", 202, text="More", id="m2")["run_id"] for _ in range(2)}
    post = on_bus(chat.place, lambda bus: bus.threads.message("kept", "m2")).post
    assert (len(runs), post.principal, post.limits, post.tools) == (1, {"tenant": "a"}, {"usd": 2}, ["spell"])
    assert (post.world.read, post.world.write) == (("a/*",), ())


def test_a_tenant_finds_only_its_threads_and_only_their_user_writes_to_them(chat):
    tenant = unique("acme")
    ada, bob = (signed_in(chat, name, "client", tenant=tenant) for name in ("ada", "bob"))
    chat.until(send(chat, unique("theirs"), "Hi")["run_id"], "succeeded")
    for text in "One", "Two":
        chat.until(send(ada, "ours", text)["run_id"], "succeeded")
    assert [(it["id"], it["goal"]) for it in bob.get("page/threads")["threads"]] == [
        (f"{tenant}::ours", "Two")
    ]
    assert ada.get("page/threads/ours")["cannot_send"] is None
    assert "Only the user who began" in bob.get("page/threads/ours")["cannot_send"]
    assert "Only the user who began" in bob.post("page/threads/ours/messages", 403, text="Hi", id="m")
    assert signed_in(chat, "eve", "client", apps=("other",)).get("page/threads")["threads"] == []


@pytest.mark.slow
def test_the_page_gets_long_threads_and_long_lists_in_pages(chat):
    user = signed_in(chat, "ada", "client", tenant=unique("acme"))
    for number in range(27):
        chat.until(send(user, "long", f"m{number}")["run_id"], "succeeded")
    latest = user.get("page/threads/long")
    earlier = user.get("page/threads/long", before=latest["earlier"])
    assert [it["position"] for it in earlier["messages"] + latest["messages"]] == list(range(1, 55))
    assert earlier["earlier"] is None
    for number in range(52):
        chat.until(send(user, f"t{number}", "Hi")["run_id"], "succeeded")
    chat.until(send(user, "long", "Again")["run_id"], "succeeded")
    until(lambda: user.get("page/threads/long")["live"] is None)
    first = user.get("page/threads")
    rest = user.get("page/threads", cursor=first["next"])
    names = [each["id"].partition("::")[2] for each in first["threads"] + rest["threads"]]
    assert (names, rest["next"]) == (["long", *(f"t{number}" for number in range(51, -1, -1))], None)


@pytest.mark.slow
def test_the_page_gets_a_message_that_no_router_has_seen(server, services):
    place = "--nats", server.url, "--namespace", f"c{secrets.token_hex(5)}"
    process = services.spawn(
        "console", *place, "--listen", "127.0.0.1:0", env={"PLANBUS_CONSOLE_TOKEN": TOKEN}
    )
    api = Api(link_of(process))
    api.place = place
    user = signed_in(api, "ada", "client", tenant="acme")
    run = send(user, "early", "Hi")["run_id"]
    view = user.get("page/threads/early")
    assert view["messages"] == [{"position": 1, "role": "user", "content": "Hi", "run_id": None}]
    assert (view["live"], view["cannot_send"]) == ({"run_id": run, "status": "planning"}, None)
