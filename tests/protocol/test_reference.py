"""The schemas and the protocol's page are checked against the code, and against real traffic."""

import json
import re
import typing
from pathlib import Path

import jsonschema_rs
import msgspec
import pytest

import planbus
from planbus.cli.admin import schemas
from planbus.client.subscriptions import KINDS
from planbus.common.documents import read_document
from planbus_bus.provisioning import streams
from planbus_bus.stores import inbox
from planbus_bus.subjects import Subjects
from planbus_schemas.messages import MESSAGE_TYPES, Payload
from support.services import asked, eventually

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/protocol.md").read_text()


def validator(name):
    return jsonschema_rs.validator_for(json.loads((ROOT / f"schemas/json/{name}.json").read_text()))


def table(heading):
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]


def documented_areas():
    return {re.match(r"`(\w+)", row[0])[1] for row in table("Subjects")}


def test_the_schemas_are_not_stale():
    stored = {path.stem: path.read_text() for path in (ROOT / "schemas/json").glob("*.json")}
    stale = [name for name in {*stored, *schemas.KINDS} if stored.get(name) != schemas.schema_text(name)]
    assert not stale, "run `planbus schema --out schemas/json`"


@pytest.mark.parametrize("name", ["plan", "policy", "grant"])
def test_the_examples_files_fit_their_schemas_and_typos_do_not(name):
    documents = [read_document(path, name) for path in ROOT.glob(f"examples/*/{name}.yaml")]
    assert documents
    for document in documents:
        validator(name).validate(document)
        assert not validator(name).is_valid({**document, "stpes": []})
        assert not validator(name).is_valid(dict.fromkeys(document))


def test_the_page_names_every_payload_event_and_subject():
    rows = {row[0].strip("`"): row for row in table("Payloads")}
    payloads = {kind.__struct_config__.tag: kind for kind in typing.get_args(Payload)}
    assert rows.keys() == payloads.keys()
    for tag, kind in payloads.items():
        _, message_type, subject, text = rows[tag]
        assert message_type == MESSAGE_TYPES[kind]
        assert kind not in inbox._KINDS or subject == f"`inbox.{inbox._KINDS[kind]}`"
        fields, named = msgspec.structs.fields(kind), set(re.findall(r"`(\w+)`", text))
        if subject != "`inbox.router`":
            assert named == {each.name for each in fields}, tag
    assert set(re.findall(r"`(\w+)`", " ".join(row[1] for row in table("Events")))) == set(KINDS)
    source = "".join(p.read_text() for folder in ("bus", "services") for p in (ROOT / folder).rglob("*.py"))
    used = set(re.findall(r'subjects\.(?:of|under)\(\s*f?"(\w+)', source)) | {
        *streams.stream_settings(Subjects("x"))
    }
    assert used | {"changed"} == documented_areas()
    validator("envelope").validate(json.loads(re.search(r"```json\n(.*?)```", PAGE, re.S)[1]))


async def test_real_traffic_fits_the_schemas_and_the_page(nc, client):
    app, traffic = planbus.App(), []

    async def keep(message):
        traffic.append(message)

    @app.tool
    async def act(ctx: planbus.Context) -> str:
        await ctx.progress("asking")
        await ctx.world.put("k", await ctx.ask("Sure?"))
        return "x" * 300_000

    @app.tool(effect="read")
    async def fail() -> None:
        raise planbus.ToolError("no")

    @app.planner
    async def decide(state):
        steps = [planbus.Step("a", "act"), planbus.Step("b", "fail", optional=True)]
        return planbus.Plan(steps, answer="done")

    # It receives roll calls too, and must not be taken for a router.
    await nc.subscribe(f"{nc.root}.>", cb=keep)
    await nc.flush()
    async with app.serve(), client.serve("agent", lambda: 1):
        run = await client.submit("go")
        await run.approve((await asked(run))[0])
        await run.answer((await asked(run))[0], "yes")
        assert (await run.result(60)).answer == "done"
        await client.request("agent")
        await client._bus.dead_letters.put("x", b"\xff", "junk")
        await client.broadcast("last")
    await eventually(lambda: any(".topic." in message.subject for message in traffic))

    names = {"log": "record", "events": "record", "registry": "registration", "presence": "heartbeat"}
    names |= {"aside": "aside", "claim": "claim"}
    raw = {"blob", "world", "changed", "run", "rollcall"}
    validators, kinds = {name: validator(name) for name in schemas.KINDS}, set()
    for message in traffic:
        area = message.subject.split(".")[2]
        assert area in documented_areas()
        if area not in raw:
            document = json.loads(message.data)
            name = "spilled" if "spilled" in document else names.get(area, "envelope")
            validators[name].validate(document)
            assert not validators[name].is_valid({**document, "v": "1", "id": 1})
            kinds.add(document["payload"]["kind"] if name == "envelope" else name)
    assert kinds >= {*names.values(), "spilled", "submit", "consult", "call", "returned", "failed", "clarify"}
    assert kinds >= {"asked", "verdict", "reply", "progress", "ended", "tick", "request", "notice"}
