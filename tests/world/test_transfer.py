import io
import json
import os
import secrets

import pytest

import planbus
from planbus.cli.world import files
from planbus.common.files import read_lines
from planbus.world.transfer import export, import_lines
from planbus.world.world import reader_of
from planbus_schemas.errors import BadInput, StaleWrite, Unreachable


@pytest.fixture
async def source(nats):
    async with planbus.connect(author="ann") as client:
        world = client.world
        await world.declare("n/*", schema={"type": "integer"})
        await world.declare("b/*", rule="majority")
        await world.put("n/1", 1, evidence={"line": 3}, confidence=0.0)
        await world.put_many({"n/1": 2, "n/2": 0, "odd *>.\n": None})
        await world.put("brief", False, ttl=0)
        await world.delete("n/2")
        for author, value in ("x", 1), ("y", 2), ("z", 2):
            await world.propose("b/1", value, author=author, evidence=author)
        yield world


@pytest.fixture
async def empty(nats):
    async with planbus.connect(namespace=f"e{secrets.token_hex(5)}", author="bob") as client:
        yield client.world


async def dump(world, *arguments, **options):
    return [json.dumps(line) async for line in export(world, *arguments, **options)]


def unnumbered(lines):
    return [json.loads(line) | {"revision": None} for line in lines]


@pytest.mark.parametrize("latest", [False, True])
async def test_a_round_trip_changes_only_revisions(source, empty, latest):
    await empty.put("elsewhere", 1)
    await empty.delete("elsewhere")
    await source.put("large", "é" * 1_500_000)
    lines = await dump(source, latest=latest)
    await import_lines(empty, lines, "w")
    again = [line for line in await dump(empty, latest=latest) if "elsewhere" not in line]
    assert unnumbered(again[:-1]) == unnumbered(lines[:-1])
    assert (await empty.get("b/1")).beliefs == (await source.get("b/1")).beliefs
    assert (await empty.put("n/1", 3, expect_version=2)).version == 3


async def test_an_export_is_of_one_revision(source):
    before = await dump(source)
    lines = export(source)
    header = await anext(lines)
    await source.put("n/1", 9)
    assert [json.dumps(line) for line in [header, *[each async for each in lines]]] == before


async def test_a_prefix_takes_its_keys_and_their_declarations(source):
    _, declared, *versions, _ = map(json.loads, await dump(source, "n/", latest=True))
    assert declared["declaration"]["pattern"] == "n/*"
    assert [(line["key"], line["version"]) for line in versions] == [("n/1", 2)]


async def test_a_value_older_than_its_schema_is_restored(source, empty):
    await source.declare("brief", schema={"type": "string"})
    await import_lines(empty, await dump(source), "w")
    assert unnumbered(await dump(empty)) == unnumbered(await dump(source))


async def test_a_second_import_writes_only_what_is_new(source, empty):
    old = await dump(source)
    await import_lines(empty, old, "w")
    await source.put("n/1", 3)
    done = await import_lines(empty, await dump(source), "w")
    assert (done.written, done.present) == (1, 9)
    assert (await import_lines(empty, old, "w")).written == 0


async def test_an_interrupted_import_resumes_and_never_shows_half_a_write(source, empty, monkeypatch):
    lines, commit, batches = await dump(source), reader_of(empty).store.commit, []

    async def failing(facts, *rest):
        batches.append({fact.key for fact in facts})
        if len(batches) == 3:
            raise Unreachable("gone")
        return await commit(facts, *rest)

    monkeypatch.setattr(reader_of(empty).store, "commit", failing)
    with pytest.raises(Unreachable):
        await import_lines(empty, lines, "w")
    assert batches[1] >= {"n/1", "n/2", "odd *>.\n"}
    assert (await import_lines(empty, lines, "w")).present == 5
    assert unnumbered(await dump(empty)) == unnumbered(lines)


async def test_a_write_during_an_import_is_not_overwritten(source, empty, monkeypatch):
    commit = reader_of(empty).store.commit

    async def overtaken(*arguments):
        monkeypatch.setattr(reader_of(empty).store, "commit", commit)
        await empty.put("n/1", 77)
        return await commit(*arguments)

    monkeypatch.setattr(reader_of(empty).store, "commit", overtaken)
    with pytest.raises(StaleWrite):
        await import_lines(empty, await dump(source), "w")
    assert [fact.value for fact in await empty.history("n/1")] == [77]


def edited(index, **fields):
    return lambda lines: [*lines[:index], json.dumps(json.loads(lines[index]) | fields), *lines[index + 1 :]]


async def test_a_faulty_file_is_refused_whole_with_its_line(source, empty):
    lines = await dump(source)
    faults = {
        "w: it is empty": lambda _: ["", " "],
        "line 12: the file is cut short": lambda lines: lines[:-1],
        "line 12: this is not JSON": lambda lines: [*lines[:-2], lines[-2][:30]],
        "line 12: the trailer counts": lambda lines: lines[:7] + lines[8:],
        "line 14: an export must be all": lambda lines: lines * 2,
        "line 1: .* has no header": lambda lines: lines[1:],
        "line 1: .* format 2.* Upgrade": edited(0, planbus_world=2),
        "line 2: The schema .* cannot be used": edited(
            1, declaration={"pattern": "*", "schema": {"type": 1}}
        ),
        "line 5: .* breaks the schema": edited(4, value="two"),
        "line 5: .* version 4 after version 1": edited(4, version=4),
        'line 5: .* Did you mean "author"': edited(4, autor="x"),
        "line 5: Expected `float`": edited(4, at="noon"),
        "line 5: .* from 0 to 1": edited(4, confidence=3),
        "line 5: .* cannot be a key": edited(4, key=""),
        "line 5: value is nan": edited(4, value=float("nan")),
        'line 2: there is no "value"': lambda _: ['{"key": "a", "value": 1}', '{"key": "b"}'],
        'line 1: the field "key" is repeated': lambda _: ['{"key": "a", "value": 1, "key": "b"}'],
        "line 1: .* is not an object": lambda _: ['[{"key": "a", "value": 1}]'],
        "line 1: .* nested too deeply": lambda _: ["[" * 100_000],
    }
    for message, spoil in faults.items():
        with pytest.raises(BadInput, match=message):
            await import_lines(empty, spoil(lines), "w")
    assert (await empty.revision(), await reader_of(empty).store.declarations()) == (0, [])


@pytest.mark.parametrize(("versions", "latest"), [(1, False), (5, False), (1, True)])
async def test_a_key_with_another_history_is_refused(source, empty, versions, latest):
    for _ in range(versions):
        await empty.put("b/1", 1)
    with pytest.raises(BadInput, match=r'line \d+: "b/1" exists here with another history'):
        await import_lines(empty, await dump(source, latest=latest), "w")
    assert await empty.revision() == versions


async def test_the_declarations_of_the_target_hold(source, empty):
    await empty.declare("bri*", schema={"type": "string"})
    with pytest.raises(BadInput, match=r"line 8: .* breaks the schema"):
        await import_lines(empty, await dump(source), "w")
    await empty.declare("b/*", rule="latest")
    with pytest.raises(BadInput, match=r"line 2: .* is declared otherwise"):
        await import_lines(empty, await dump(source), "w")


async def test_plain_lines_are_puts_that_apply_once(empty):
    await empty.put("k0", "old")
    lines = [json.dumps({"key": f"k{number % 1200}", "value": number}) for number in range(1201)]
    assert (await import_lines(empty, lines, "w")).written == 1201
    assert (await import_lines(empty, lines, "w")).written == 0
    assert [(f.value, f.author) for f in await empty.history("k0")] == [
        ("old", "bob"),
        (0, "bob"),
        (1200, "bob"),
    ]


async def test_a_file_from_windows_reads_as_the_clean_one(empty):
    text = '\r\n{"key": "é", "value": "a\u2028b"}\r\n \r\n{"key": "b", "value": 2}'
    await import_lines(empty, read_lines(io.BytesIO(text.encode("utf-8-sig")), "w"), "w")
    assert {fact.key: fact.value for fact in await empty.list()} == {"é": "a\u2028b", "b": 2}


def test_a_failed_export_leaves_the_old_file(tmp_path):
    (tmp_path / "w").write_text("old")
    with pytest.raises(Unreachable), files.replacing(str(tmp_path / "w")) as out:
        out.write(b"new")
        raise Unreachable("gone")
    assert (os.listdir(tmp_path), (tmp_path / "w").read_text()) == (["w"], "old")
