import os

import pytest

from planbus.hosting.app import definition_of
from planbus.hosting.lifespan import lifespan_context
from planbus.policy.grant import Grant
from support.fake_mcp import READ, FakeServer, Step, takes, tool

IMAGE = {"type": "image", "mimeType": "image/png", "data": "AAAA"}
COUNT = {**takes(result={"type": "integer"}), "required": ["result"]}


def says(*texts, **more):
    return {"content": [{"type": "text", "text": text} for text in texts], **more}


async def test_each_kind_of_reply_becomes_a_value(tmp_path):
    file = {"uri": "file:///a", "text": "hi"}
    cases = [
        ("reply", says("plain"), "plain"),
        ("reply", says("007"), "007"),
        ("reply", says('{"a": [1]}'), {"a": [1]}),
        ("reply", says("[INFO] no JSON"), "[INFO] no JSON"),
        ("reply", says("[NaN]"), "[NaN]"),
        ("reply", says("a", "[1]"), ["a", [1]]),
        ("reply", says("x" * 300_000), "x" * 300_000),
        ("reply", {}, None),
        ("reply", {"content": [IMAGE | {"annotations": {}}]}, IMAGE),
        ("reply", {"content": [{"type": "resource", "resource": file}]}, {"type": "resource", **file}),
        ("reply", {"content": [{"type": "hologram"}]}, {"type": "hologram"}),
        ("reply", says("ignored", structuredContent={"a": 1}), {"a": 1}),
        ("reply", says(structuredContent={"result": [1]}), [1]),
        ("reply_count", says(structuredContent={"result": 3}), 3),
        ("reply_count", says('{"result": 3}'), 3),
        ("reply", {"content": [IMAGE], "structuredContent": {"a": 1}}, {"a": 1, "_content": [IMAGE]}),
        ("reply", {"content": [IMAGE], "structuredContent": {"a": IMAGE}}, {"a": IMAGE}),
        (
            "reply",
            {"content": [IMAGE], "structuredContent": {"result": 1}},
            {"result": 1, "_content": [IMAGE]},
        ),
        (
            "reply_whole",
            says("one", structuredContent={"result": 1}),
            {"content": ["one"], "structuredContent": {"result": 1}},
        ),
        ("reply_whole", says(), {"content": [], "structuredContent": None}),
        ("reply_text", says('{"a": 1}'), '{"a": 1}'),
    ]
    tools = tool("reply"), tool("reply_count", outputSchema=COUNT), tool("reply_text")
    overrides = {"reply_text": {"text": True}, "reply_whole": {"content": True}}
    fake = FakeServer(tmp_path, *tools, tool("reply_whole", outputSchema=COUNT), overrides=overrides)
    async with lifespan_context(definition_of(fake.app)):
        assert definition_of(fake.app).tools["s.reply_count"].spec.result == {"type": "integer"}
        for name, reply, value in cases:
            assert (await Step(fake.app, f"s.{name}", {"reply": reply}).call()).value == value
    assert definition_of(fake.app).tools == {}


async def test_a_server_gets_a_time_in_the_format_that_it_asks_for(tmp_path):
    zoned = "2026-03-28T09:00:00+01:00[Europe/Oslo]"
    schema = takes(times={"items": {"type": "string", "format": "date-time"}}, note={"type": "string"})
    fake = FakeServer(tmp_path, tool("plain", READ, inputSchema=schema))
    async with lifespan_context(definition_of(fake.app)):
        result = await Step(fake.app, "s.plain", {"times": [zoned], "note": zoned}).call()
    assert result.value == {"times": ["2026-03-28T09:00:00+01:00"], "note": zoned}


async def test_a_failure_says_honestly_whether_anything_happened(tmp_path):
    error = says("no access with hunter22", isError=True)
    cases = [
        ("reply", error, "tool_error", "maybe", "no access with ***"),
        ("reply_atomic", error, "tool_error", "no", "no access"),
        ("reply", {"content": "text"}, "invalid_result", "yes", "not a list of blocks"),
        ("reply_count", says(structuredContent={"result": "3"}), "invalid_result", "yes", "outputSchema"),
        ("reply_count", says("three"), "invalid_result", "yes", "outputSchema"),
        (
            "reply_count",
            {"content": [IMAGE], "structuredContent": {"result": 3}},
            "invalid_result",
            "yes",
            '"content": true',
        ),
        ("reply_strict", {}, "invalid_arguments", "no", "integer"),
    ]
    fake = FakeServer(
        tmp_path,
        *(tool("reply"), tool("reply_atomic"), tool("reply_count", outputSchema=COUNT)),
        tool("reply_strict", inputSchema=takes(reply={"type": "integer"})),
        overrides={"*atomic": {"atomic": True}},
        env={"PASSWORD": "hunter22"},
    )
    async with lifespan_context(definition_of(fake.app)):
        for name, reply, code, took_effect, message in cases:
            result = await Step(fake.app, f"s.{name}", {"reply": reply}).call()
            assert (result.failure.code, result.took_effect) == (code, took_effect)
            assert message in result.failure.message
    assert len(fake.noted("call")) == len(cases) - 1


async def test_a_grant_confines_paths_and_the_server_gets_the_path_that_was_checked(tmp_path):
    (inside := tmp_path / "workspace").mkdir()
    os.symlink(tmp_path, inside / "link")
    path = takes(path={"type": "string"})
    fake = FakeServer(
        tmp_path,
        tool("plain", READ, inputSchema=path),
        tool("through_ref", READ, inputSchema={"$ref": "#/$defs/Args", "$defs": {"Args": path}}),
        tool("undeclared", READ),
        tool("other", READ, inputSchema=takes(source={"type": "string"})),
        cwd=str(inside),
    )
    grant = Grant({"tools": {"s.*": {"paths": {"path": [str(inside)]}}}})
    async with lifespan_context(definition_of(fake.app)):
        for name in ("s.plain", "s.through_ref", "s.undeclared"):
            result = await Step(fake.app, name, {"path": "a.txt"}).call(grant=grant)
            assert result.value == {"path": str(inside / "a.txt")}
            for outside in ("../a.txt", "link/a.txt", str(tmp_path / "a.txt"), "~/a.txt"):
                result = await Step(fake.app, name, {"path": outside}).call(grant=grant)
                assert result.failure.code == "not_granted"
        decoy = await Step(fake.app, "s.other", {"source": str(tmp_path), "path": "a.txt"}).call(grant=grant)
        assert decoy.failure.code == "not_granted"
    assert len(fake.noted("call")) == 3


@pytest.mark.parametrize("name", ["OPENAI_API_KEY", "NATS_URL"])
async def test_a_server_does_not_inherit_our_keys(tmp_path, monkeypatch, name):
    monkeypatch.setenv(name, "ours")
    server = FakeServer(tmp_path).entry
    script = f'env > "{tmp_path}/env"; exec "$@"'
    fake = FakeServer(
        tmp_path, command="sh", args=["-c", script, "sh", server["command"], *server["args"]], env={"A": "1"}
    )
    async with lifespan_context(definition_of(fake.app)):
        names = [line.partition("=")[0] for line in (tmp_path / "env").read_text().splitlines()]
    assert {"A", "PATH"} <= {*names}
    assert name not in names
