"""A grant's `world` section: the keys that an executor's tools may read and write."""

import pytest

import planbus
from planbus import PlanbusError, SyncContext
from support.world_tools import app, call, calling, finished, new_app, results

GRANT = {"tools": {"*": {}}, "world": {"read": ["prices/*"], "write": ["stock/*"]}}
kinds = pytest.mark.parametrize("kind", ["async", "plain", "isolated"])


@pytest.fixture
async def client(nats):
    async with planbus.connect() as client:
        for key, value in {"prices/a": 10, "secret/a": "hunter2", "stock/a": 1}.items():
            await client.world.put(key, value)
        yield client


@kinds
async def test_granted_keys_are_open_and_listings_leave_out_the_rest(client, kind):
    async with app.serve(grant=GRANT):
        price, history, stock, _, listed, scanned, current, replayed, changes, hidden = await results(
            client,
            kind,
            call("get", "prices/a"),
            call("history", "prices/a"),
            call("get", "stock/a"),
            call("put", "stock/b", 2),
            call("list"),
            call("scan"),
            call("watch", take=3),
            call("watch", after=0, take=3),
            call("diff", 0),
            call("list", "secret/"),
        )
    assert (price["value"], history, stock["value"], hidden) == (10, [price], 1, [])
    for listing in (listed, scanned, current, replayed, changes):
        assert sorted(each["key"] for each in listing) == ["prices/a", "stock/a", "stock/b"]


@kinds
async def test_every_other_use_of_a_key_is_refused_and_writes_nothing(client, kind):
    before = await client.world.revision()
    reads = [
        call("get", "secret/a", catch=True),
        call("get", "secret/a", at=before, catch=True),
        call("get", "secret/absent", catch=True),
        call("get", "secret/a", own=True, catch=True),
        call("get_many", ["prices/a", "secret/a"], catch=True),
        call("history", "secret/a", catch=True),
    ]
    writes = [
        call("put", "prices/a", 0, catch=True),
        call("put", "prices/a", 0, own=True, catch=True),
        call("put", "secret/a", 0, expect_version=7, catch=True),
        call("put_many", {"stock/a": 0, "prices/a": 0, "stock/b": 0}, catch=True),
        call("update", "prices/a", catch=True),
        call("delete", "prices/a", catch=True),
        call("propose", "prices/a", 0, catch=True),
        call("settle", "prices/a", 0, catch=True),
    ]
    async with app.serve(grant=GRANT):
        replies = await results(client, kind, *reads, *writes)
    assert {reply["error"] for reply in replies} == {"NotGranted"}
    assert all('read "secret/' in reply["message"] for reply in replies[: len(reads)])
    assert all("world.write" in reply["message"] for reply in replies[len(reads) :])
    assert await client.world.diff(before) == []


@kinds
async def test_an_uncaught_refusal_fails_the_step_as_not_granted_with_no_retry(client, kind):
    async with app.serve(grant=GRANT, policy={"on_unknown": "assume_failed"}):
        report = await finished(client, calling("a", kind, call("put", "prices/a", 0)))
    step = report.steps["a"]
    assert (report.status, step.error.code, step.attempts) == ("failed", "not_granted", 1)
    assert '"prices/a"' in step.error.message


async def test_a_refusal_in_a_tool_that_is_not_idempotent_leaves_its_outcome_unknown(client):
    app = new_app()

    @app.tool(effect="write")
    def sell(ctx: SyncContext) -> None:
        ctx.world.update("stock/a", lambda n: n - 1)
        ctx.world.put("prices/a", 0)

    async with app.serve(grant=GRANT):
        await client.submit(plan={"steps": [{"id": "a", "tool": "sell"}]})
        question = await anext(aiter(client.questions()))
    assert question.kind == "unknown_outcome"
    assert '"prices/a"' in question.text


@pytest.mark.parametrize(
    ("section", "keys"), [({}, ["prices/a", "secret/a", "stock/a"]), ({"world": {}}, [])]
)
async def test_no_section_opens_every_key_and_an_empty_one_none(client, section, keys):
    async with app.serve(grant={"tools": {"*": {}}, **section}):
        [listed] = await results(client, "async", call("list"))
    assert [fact["key"] for fact in listed] == keys


async def test_a_tool_cannot_declare(client):
    async with app.serve():
        [reply] = await results(client, "async", call("declare", "stock/*", ttl=1, catch=True))
    assert reply["error"] == "NotGranted"
    assert "app.declare" in reply["message"]


@pytest.mark.parametrize(
    ("section", "named"),
    [
        ({"wrold": {"read": ["a"]}}, "wrold"),
        ({"world": {"raed": ["a"]}}, "raed"),
        ({"world": {"write": "stock/*"}}, "world.write"),
    ],
)
async def test_a_misspelt_section_is_an_error(nats, section, named):
    with pytest.raises(PlanbusError, match=named):
        async with app.serve(grant={"tools": {"*": {}}, **section}):
            pass
