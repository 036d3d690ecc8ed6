"""Writes to the world over HTTP."""

import asyncio
import json
import secrets
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import planbus
from console.harness import TOKEN, Api, at, link_of, step
from support.secured import secured
from support.servers import until

FACT = "v1/world/fact"
CREATE = {"If-None-Match": "*"}


@pytest.fixture
def key():
    return f"hook/{secrets.token_hex(6)}"


def put(api, key, value, status=200, headers=None, method="put", **query):
    query = {"key": key, **query}
    return api.request(method, FACT, status, params=query, content=json.dumps(value), headers=headers)


def delete(api, key, status=204, headers=None, **query):
    return api.request("delete", FACT, status, params={"key": key, **query}, headers=headers)


def once(id):
    return {"Idempotency-Key": id}


def message(response):
    return response.json()["error"]["message"]


def values(api, key, **query):
    """Of every version, oldest first."""
    versions = api.get("v1/world/history", key=key, **query)["versions"]
    return ["deleted" if each["deleted"] else each["value"] for each in reversed(versions)]


def command(*words):
    line = [sys.executable, "-m", "planbus", *words]
    return subprocess.run(line, capture_output=True, text=True, timeout=60, check=True).stdout


def with_client(api, work):
    async def connected():
        async with planbus.connect(api.place[1], namespace=api.place[3]) as client:
            return await work(client)

    return asyncio.run(connected())


def stored_for(api, run):
    """The subjects of the world's and the blobs' messages that name a run."""

    async def read(client):
        js, subjects = client._bus.js, client._bus.subjects
        streams = [js.read(subjects.stream(area), subjects.under(area)) for area in ("world", "blob")]
        return [each.subject for stream in streams async for each in stream if f".{run}." in each.subject]

    return with_client(api, read)


def parked(api, **fields):
    """A run that waits for an approval."""
    api.asked(run := api.start(step("pay", "send", **fields)))
    return run


def console(services, *flags, env=None):
    env = {**(env or {}), "PLANBUS_CONSOLE_TOKEN": TOKEN}
    return services.spawn("console", *flags, "--listen", "127.0.0.1:0", env=env)


@pytest.mark.parametrize(
    "value", [{"paid": True, "value": 1}, [], "é\n", 2**70, None, False, "x" * 300_000], ids=range(7)
)
def test_a_posted_body_is_the_value(api, key, value):
    key += "/../a b+c&d.*>\r\né"
    written = put(api, key, value, method="post", headers={"Content-Type": "text/plain"})
    read = api.request("get", FACT, 200, params={"key": key})
    assert written.json() == {"key": key, "scope": None, "version": 1, "revision": read.json()["revision"]}
    assert (read.json()["value"], read.headers["etag"], written.headers["etag"]) == (value, '"1"', '"1"')


@pytest.mark.slow
def test_why_names_the_sender_and_the_delivery(api, key):
    put(api, key, 1, headers=once("evt_81"), by="bank\x1b[2J")
    told = command("world", "why", key, *api.place)
    assert "bank" in told and "evt_81" in told and '"http"' in told and "\x1b" not in told
    put(api, key, 2)
    fact = api.get("v1/world/why", key=key)["fact"]
    assert (fact["author"], fact["evidence"]) == ("console", {"via": "http"})


def test_a_write_can_depend_on_the_version_that_was_read(api, key):
    for tag in '"1"', "*":
        assert "etag" not in put(api, key, "a", 412, {"If-Match": tag}).headers
    put(api, key, "a", headers=CREATE)
    assert put(api, key, "a", 412, CREATE).headers["etag"] == '"1"'
    read = {"If-Match": api.request("get", FACT, 200, params={"key": key}).headers["etag"]}
    put(api, key, "b", headers=read)
    # The same value too: it may be another writer's, made from the same read.
    stale = put(api, key, "b", 412, read)
    assert (stale.headers["etag"], stale.json()["error"]["code"]) == ('"2"', "precondition_failed")
    assert "you read version 1, and it is now at 2" in message(stale)
    for tag, value in ('W/"2"', "c"), ("3", "d"), ("*", "e"):
        put(api, key, value, headers={"If-Match": tag})
    assert values(api, key) == list("abcde")


def test_one_of_many_writers_from_one_version_wins(api, key):
    put(api, key, 0)

    def add(_):
        return api.http.put(FACT, params={"key": key}, content="1", headers={"If-Match": '"1"'}).status_code

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(add, range(8))) == [200] + [412] * 7
    assert values(api, key) == [0, 1]


def test_a_repeat_gets_the_first_answer_and_another_body_is_refused(api, key):
    put(api, key, "x", 412, once("a") | {"If-Match": "*"})
    first = put(api, key, {"n": 1, "m": 2}, headers=once("a") | CREATE)
    second = put(api, key, "next", headers=once("b") | {"If-Match": '"1"'})
    put(api, key, "next", headers=once("c"))
    delete(api, key)
    assert put(api, key, {"m": 2, "n": 1}, headers=once("a") | CREATE).json() == first.json()
    assert put(api, key, "next", headers=once("b") | {"If-Match": '"1"'}).json() == second.json()
    assert "was used for another write" in message(put(api, key, {"n": True, "m": 2}, 409, once("a")))
    delete(api, key, 409, once("a"))
    assert values(api, key) == [{"n": 1, "m": 2}, "next", "next", "deleted"]


def test_one_delivery_may_go_to_several_keys(api, key):
    places = [(key, {}), (f"{key}/2", {}), (key, {"run": parked(api)})]
    for value, (each, query) in enumerate(places):
        put(api, each, value, headers=once("a"), **query)
    assert [values(api, each, **query) for each, query in places] == [[0], [1], [2]]


def test_a_senders_own_header_can_be_the_idempotency_key(api, key):
    for id, value in ("1", "open"), ("2", "closed"), ("1", "open"):
        put(api, key, value, headers={"webhook-id": id}, idempotency_header="Webhook-Id")
    assert "was not sent" in message(put(api, key, "open", 400, idempotency_header="Webhook-Id"))
    assert "credential" in message(put(api, key, "open", 400, idempotency_header="Authorization"))
    assert values(api, key) == ["open", "closed"]


def test_without_an_idempotency_key_only_a_change_adds_a_version(api, key):
    def version(value, **query):
        return put(api, key, value, **query).json()["version"]

    assert [version(1), version(1), version(True), version(1), version(1, by="ann")] == [1, 1, 2, 3, 4]
    assert [version(1, ttl=600), version(1, ttl=600)] == [5, 6]
    fact = api.get(FACT, key=key)
    assert fact["expires_at"] == fact["at"] + 600
    assert [version(1), version(1)] == [7, 7]
    with_client(api, lambda client: client.world.propose(key, 2, author="bob"))
    assert [version(1), version(1)] == [9, 9]


@pytest.mark.slow
def test_repeats_are_known_to_other_replicas_and_after_a_restart(api, key, services):
    process = console(services, *api.place)
    replica = Api(link_of(process))

    def deliver(number):
        each, value = (api, replica)[number % 2], number // 2 % 2
        return value, each.http.post(FACT, params={"key": key}, json=value, headers=once("raced")).status_code

    with ThreadPoolExecutor(8) as pool:
        answers = set(pool.map(deliver, range(16)))
    [winner] = values(api, key)
    assert answers == {(winner, 200), (1 - winner, 409)}

    headers = once("a") | {"If-Match": '"1"'}
    first = put(replica, key, "paid", headers=headers).json()
    process.kill()
    put(api, key, "later")
    for each in api, Api(link_of(console(services, *api.place))):
        assert put(each, key, "paid", headers=headers).json() == first
    assert values(api, key) == [winner, "paid", "later"]


@pytest.mark.slow
def test_repeats_are_known_after_a_restore(nats, key, services, tmp_path):
    old, new = (f"n{secrets.token_hex(5)}" for _ in range(2))
    services.ready(services.spawn("router", "--namespace", old))
    api = Api(link_of(console(services, "--namespace", old)))
    first = put(api, key, "paid", headers=once("a")).json()
    put(api, key, "later")
    command("backup", tmp_path / "backup", "--namespace", old)
    command("restore", tmp_path / "backup", "--namespace", new)
    api = Api(link_of(console(services, "--namespace", new)))
    assert put(api, key, "paid", headers=once("a")).json() == first
    assert values(api, key) == ["paid", "later"]


def test_a_deletion_is_conditional_and_safe_to_repeat(api, key):
    delete(api, key)
    delete(api, key, headers=once("early"))
    put(api, key, 1)
    delete(api, key, headers=once("early"))
    put(api, key, None, 409, once("early"))
    assert delete(api, key, 412, {"If-Match": '"2"'}).headers["etag"] == '"1"'
    delete(api, key, headers=once("a") | {"If-Match": '"1"'})
    assert "no key" in api.get(FACT, 404, key=key)
    put(api, key, 2, headers=CREATE)
    delete(api, key, headers=once("a") | {"If-Match": '"1"'})
    assert values(api, key) == [1, "deleted", 2]


@pytest.mark.parametrize("own", [True, False], ids=["own", "shared"])
def test_a_write_reaches_a_run_that_watches_the_key(api, key, own):
    put(api, key, "open")
    run = parked(api, assumes={key: {"const": "open"}})
    put(api, key, "closed", method="post", **({"run": run} if own else {}))
    assert 'changed from "open" to "closed"' in api.until(run, "failed")["error"]["message"]
    assert api.get(FACT, key=key)["value"] == ("open" if own else "closed")


def test_nothing_is_stored_for_a_run_that_is_missing_ended_or_deleted(api, key):
    large, nobody = "x" * 300_000, secrets.token_hex(8)
    for missing in nobody, "", "a b":
        put(api, key, large, 404, once("a"), run=missing)
    assert stored_for(api, nobody) == []
    api.get(FACT, 404, key=key)

    run = parked(api)
    first = put(api, key, "paid", headers=once("a"), run=run).json()
    api.post(f"{at(run)}/cancel")
    api.until(run, "cancelled")
    before = stored_for(api, run)
    assert len(before) == 2
    # The write that ended a run is the one most likely to be delivered again.
    for headers in once("a"), None:
        assert put(api, key, "paid", headers=headers, run=run).json() == first
    assert "has ended" in message(put(api, key, large, 409, once("b"), run=run))
    delete(api, key, 409, run=run)
    delete(api, "absent", 409, once("c"), run=run)
    assert stored_for(api, run) == before

    async def purge(client):
        purger = client._bus.purger
        pending = [each async for each in purger.pending_purges() if each.run_id == run]
        for each in pending:
            assert "was deleted" in message(put(api, key, "paid", 404, once("a"), run=run))
            put(api, key, large, 404, once("d"), run=run)
            await purger.finish_purge(each)
        return pending

    with_client(api, lambda client: client.run(run).delete())
    until(lambda: with_client(api, purge))
    put(api, key, "paid", 404, once("a"), run=run)
    assert stored_for(api, run) == []


def test_declarations_apply(api, key):
    put(api, key, -1)
    with_client(api, lambda client: client.world.declare(f"{key}*", schema={"minimum": 0}, ttl=600))
    for headers in None, once("a"):
        assert "breaks the schema" in message(put(api, key, -1, 400, headers))
    put(api, key, 1, headers=once("a"))
    fact = api.get(FACT, key=key)
    assert (values(api, key), fact["expires_at"]) == ([-1, 1], fact["at"] + 600)


def test_a_secret_is_neither_shown_nor_overwritten_by_its_mask(api, key):
    secret = "zqj/é-zqj-issued"
    steps = step("t", "issue"), step("n", "note", {"key": key, "value": {"code": "${t.token}"}})
    api.asked(run := api.start(*steps, step("pay", "send", after=["n"])))
    assert "zqj" not in put(api, "echo", {"code": secret}, run=run).text
    for query in {"key": key}, {"key": "echo", "run": run}:
        assert api.get(FACT, **query)["value"] == {"code": "***"}
        edited = {"code": "***", "seen": True}
        assert "has a secret" in message(
            put(api, value=edited, status=400, headers={"If-Match": "1"}, **query)
        )
    put(api, "plain", "***", run=run)
    put(api, "plain", "*** and more", headers={"If-Match": "1"}, run=run)


@pytest.mark.parametrize(
    ("sent", "saying"),
    [
        ({"content": b" "}, "The body is empty"),
        ({"content": b"paid=true"}, "Send the value as JSON"),
        ({"content": b'"\xff"'}, "Cannot read the body"),
        ({"content": b"1e999"}, "Cannot read the body"),
        ({"content": b"[" * 100_000}, "Cannot read the body"),
        ({"content": b"[" * 100 + b"]" * 100}, "nested"),
        ({"params": {"key": ""}}, "cannot be a key"),
        ({"params": {"key": "k" * 4097}}, "cannot be a key"),
        ({"params": {"runn": "r"}}, 'Did you mean "run"'),
        ({"params": {"by": ""}}, "`by`"),
        *(({"params": {"ttl": ttl}}, "`ttl`") for ttl in ("0", "nan", "inf", "soon")),
        *(
            ({"headers": {"If-Match": tag}}, "`If-Match`")
            for tag in ("", '"0"', '"1', '"1", "2"', "9" * 5000)
        ),
        ({"headers": [("If-Match", "*"), ("If-Match", '"1"')]}, "`If-Match`"),
        ({"headers": {"If-None-Match": '"1"'}}, "`If-None-Match`"),
        ({"headers": CREATE | {"If-Match": "*"}}, "`If-None-Match`"),
        *(({"headers": once(id)}, "cannot be an idempotency key") for id in ("", "k" * 256)),
    ],
    ids=range(24),
)
def test_a_bad_write_is_refused_with_its_cause(api, key, sent, saying):
    options = {"content": b"1", **sent, "params": {"key": key} | sent.get("params", {})}
    assert saying in message(api.request("post", FACT, 400, **options))
    api.get("v1/world/history", 404, key=key)


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(api, key):
    head = f"PUT /api/{FACT}?key={key} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
    with socket.create_connection((api.http.base_url.host, api.http.base_url.port), 60) as connection:
        connection.sendall(f"{head}Content-Length: {(64 << 20) + 1}\r\n\r\n".encode())
        assert connection.makefile().readline().startswith("HTTP/1.1 413")
    chunks = (b" " * (1 << 20) for _ in range(65))
    assert "over 64 MiB" in message(api.request("put", FACT, 413, params={"key": key}, content=chunks))


def test_a_page_of_another_origin_cannot_write(api, key):
    for headers in {"Origin": "http://other.example"}, {"Host": "other.example"}:
        put(api, key, 1, 403, headers, method="post")
    api.get(FACT, 404, key=key)


@pytest.mark.slow
def test_only_a_role_that_writes_the_world_may_write(tmp_path, services, key):
    readers = {
        "eye": {"role": "observer"},
        "ada": {"role": "approver"},
        "web": {"role": "client", "world": "read"},
    }
    with secured(tmp_path, {"router": {"role": "router"}, "hook": {"role": "client"}, **readers}) as place:
        services.ready(router := services.spawn("router", env=place.env("router")))
        router.kill()
        processes = [console(services, env=place.env(user)) for user in ("hook", *readers)]
        writer, *others = [Api(link_of(process)) for process in processes]
        # No router takes this run, and a write need not wait for one.
        run, large = writer.start(step("a", "echo")), "x" * 300_000
        for query in {}, {"run": run}:
            for _ in range(2):
                put(writer, key, large, headers=once("a"), **query)
            for api in others:
                for headers in None, once("a"), once("b"):
                    refused = message(put(api, key, large, 403, headers, **query))
                    assert "may not write to the world" in refused and "client role" in refused
                delete(api, key, 403, **query)
                assert values(api, key, **query) == [large]


def test_the_description_has_the_headers(api):
    operations = api.description["paths"][f"/api/{FACT}"]
    assert len({each["operationId"] for each in operations.values()}) == 4
    for method in "put", "post", "delete":
        headers = {each["name"] for each in operations[method]["parameters"] if each["in"] == "header"}
        assert headers == {"If-Match", "If-None-Match", "Idempotency-Key"}
        assert "ETag" in operations[method]["responses"]["412"]["headers"]
    assert "ETag" in operations["get"]["responses"]["200"]["headers"]
    assert operations["post"]["requestBody"]["required"]
