"""`planbus world`: as a process where that matters, and through its entry point elsewhere."""

import asyncio
import json
import subprocess
import sys

import pytest

import planbus
from planbus import cli
from planbus.cli import output
from planbus.cli.world import reads
from planbus.insight import display

COMMAND = [sys.executable, "-m", "planbus", "world"]


@pytest.fixture
def world(nats, capfd, monkeypatch):
    """Gives stdout, parsed under --json, or stderr where a failure is expected."""
    monkeypatch.setattr(output, "prepare", lambda: None)

    def call(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["planbus", "world", *map(str, arguments)])
        monkeypatch.setattr(output, "_stdout", output._Stdout())
        monkeypatch.setattr(display, "_process", display._Process())
        with pytest.raises(SystemExit) as ended:
            cli.main()
        out, err = capfd.readouterr()
        assert ended.value.code == code, err
        return json.loads(out) if "--json" in arguments else err if code else out

    return call


def fill(values):
    async def main():
        async with planbus.connect() as client:
            await client.world.put_many(values)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("typed", "value"), [("4", 4), ("-4.5", -4.5), ("007", "007"), ('{"a": [null]}', {"a": [None]}), ("", "")]
)
def test_a_value_is_json_where_it_parses(world, typed, value):
    world("put", "k", typed)
    assert world("get", "k", "--json")["value"] == value


def test_a_put_keeps_its_provenance(world):
    world("put", "k", "hi", "--by", "ann", "--evidence", '{"line": 3}', "--confidence", 0.5, "--ttl", 600)
    fact = world("get", "k", "--json")
    assert (fact["author"], fact["evidence"], fact["confidence"]) == ("ann", {"line": 3}, 0.5)
    assert fact["expires_at"] == fact["at"] + 600
    assert world("get", "k") == "hi\n"


def test_a_value_comes_from_a_file(world, tmp_path):
    (tmp_path / "v.json").write_text('{"é": 1}', encoding="utf-8-sig")
    (tmp_path / "v.txt").write_bytes(b"one\r\ntwo\r\n")
    (tmp_path / "bad.json").write_text('{"a": 1,}')
    assert world("put", "k", "--file", tmp_path / "v.json", "--json")["value"] == {"é": 1}
    assert world("put", "k", "--file", tmp_path / "v.txt", "--json")["value"] == "one\r\ntwo\r\n"
    assert "not valid JSON" in world("put", "k", "--file", tmp_path / "bad.json", code=2)
    (tmp_path / "wide.txt").write_text("one", encoding="utf-16-le")
    assert "UTF-16" in world("put", "k", "--file", tmp_path / "wide.txt", code=2)
    assert "UTF-16" in world("import", tmp_path / "wide.txt", code=2)


def test_a_stale_write_and_an_absent_key_exit_with_1(world):
    world("put", "k", 1, "--expect-version", 0)
    assert "it is now at 1" in world("put", "k", 2, "--expect-version", 0, code=1)
    assert world("delete", "k", "--expect-version", 5, "--json", code=1)["error"]["code"] == "stale_write"
    world("delete", "k", "--by", "ann")
    assert "ann deleted it" in world("get", "k", code=1)
    for command in (["get"], ["history"], ["delete"], ["why"], ["declare"]):
        assert world(*command, "other", "--json", code=1)["error"]["code"] == "absent"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["put", "k"], "--file"),
        (["put", "k", "--jsn"], "No such option: --jsn"),
        (["put", "", "1"], "cannot be a key"),
        (["put", "k", "1", "--confidence", "2"], "from 0 to 1"),
        (["put", "k", "1", "--ttl", "nan"], "`ttl` is a number"),
        (["put", "k", "--file", "nowhere"], "Cannot read nowhere"),
        (["get", "k", "--at", "9"], "no revision 9"),
        (["watch", "--after", "9"], "no revision 9"),
        (["get", "k", "--run", "nope"], 'no run "nope"'),
        (["declare", "--ttl", "1"], "Name the keys"),
        (["declare", "*", "--rule", "loudest"], "is no rule"),
        (["declare", "*", "--rule", "latest", "--trust", "a"], "not both"),
        (["export", "nowhere/w.jsonl"], "Cannot write nowhere/w.jsonl"),
    ],
)
def test_bad_input_exits_with_2(world, arguments, cause):
    assert cause in world(*arguments, code=2)


@pytest.mark.slow
def test_the_past_can_be_read(world):
    for arguments in (["put", "a", 1], ["put", "b", 1], ["put", "a", 2], ["delete", "b"], ["put", "c", 3]):
        world(*arguments)
    assert world("get", "a", "--at", 2) == "1\n"
    assert [(f["key"], f["value"]) for f in world("list", "--at", 2, "--json")] == [("a", 1), ("b", 1)]
    assert world("diff", 2).splitlines() == ["~  a  1 -> 2", "-  b  1", "+  c  3"]
    assert [change["key"] for change in world("diff", 2, 3, "--json")] == ["a"]
    assert [fact["deleted"] for fact in world("history", "b", "--json")] == [False, True]
    assert [fact["value"] for fact in world("history", "a", "--limit", 1, "--json")] == [2]
    assert [fact["value"] for fact in world("history", "a", "--at", 2, "--json")] == [1]


def test_a_list_too_long_to_sort_is_whole_and_a_limit_still_sorts(world, monkeypatch):
    monkeypatch.setattr(reads, "SORTED_ROWS", 5)
    monkeypatch.setattr(reads, "_PAGE_ROWS", 7)
    keys = [f"k{number:02}" for number in range(50)]
    fill(dict.fromkeys(reversed(keys), 1))
    assert sorted(fact["key"] for fact in world("list", "--json")) == keys
    assert len(world("list").splitlines()) == 51
    assert [fact["key"] for fact in world("list", "--limit", 8, "--json")] == keys[:8]
    assert world("list", "none", "--json") == []


@pytest.mark.slow
def test_users_text_cannot_forge_a_line_or_drive_the_terminal(world):
    nasty = "a\nb\x1b[2J\u202e"
    world("propose", nasty, nasty, "--by", "ann", "--evidence", nasty)
    world("propose", nasty, 2, "--by", nasty)
    for command in (["list"], ["history", nasty], ["diff", 0], ["disputes"], ["why", nasty]):
        shown = world(*command)
        assert "a\\nb\\u001b" in shown
        assert not any(part in shown for part in ("a\nb", "\x1b", "\u202e"))


def test_a_dispute_is_listed_until_it_is_settled(world):
    world("propose", "start", "09:00", "--by", "ann", "--evidence", "app.log")
    assert "disputed" in world("propose", "start", "09:05", "--by", "bob")
    assert 'ann says "09:00"; evidence "app.log"' in world("disputes")
    world("settle", "start", "09:05", "--reason", "the clock was slow")
    assert world("disputes", "--json") == []
    shown = world("disputes", "--all")
    assert all(part in shown for part in ("lost: ann", "won: bob", "settled: the clock was slow"))


def test_declarations_are_listed_enforced_and_taken_back(world, tmp_path):
    (tmp_path / "s.yaml").write_text("type: integer")
    world("declare", "n/*", "--schema", tmp_path / "s.yaml", "--trust", "bob", "--trust", "ann")
    assert "trusted: bob, ann" in world("declare")
    assert world("declare", "n/*", "--json")[0]["schema"] == {"type": "integer"}
    assert "breaks the schema" in world("put", "n/1", "x", code=2)
    world("propose", "n/1", 1, "--by", "bob")
    assert world("propose", "n/1", 2, "--by", "ann", "--json")["value"] == 1
    world("declare", "n/*", "--remove")
    assert world("declare", "--json") == []


def test_a_runs_keys_are_its_own(world):
    async def submit():
        async with planbus.connect() as client:
            await client.submit("anything", run_id="r1")

    asyncio.run(submit())
    world("put", "k", 1, "--run", "r1")
    assert world("get", "k", "--run", "r1") == "1\n"
    world("get", "k", code=1)


@pytest.mark.slow
def test_watch_prints_each_version_as_it_comes_and_ends_with_its_reader(world):
    world("put", "a/1", "old")
    world("put", "a/1", "missed")
    with subprocess.Popen(
        [*COMMAND, "watch", "a/", "--after", "1", "--json"], stdout=subprocess.PIPE
    ) as watch:
        try:
            first = json.loads(watch.stdout.readline())
            world("put", "b", "elsewhere")
            world("delete", "a/1")
            second = json.loads(watch.stdout.readline())
            watch.stdout.close()
            assert watch.wait(30) == 0
        finally:
            watch.kill()
    assert (first["value"], first["revision"], second["deleted"], second["revision"]) == (
        "missed",
        2,
        True,
        4,
    )


@pytest.mark.slow
def test_an_export_pipes_into_another_namespace(world, tmp_path):
    fill({"a": 1, "b": "é\u2028"})
    assert world("export", tmp_path / "w.jsonl", "--json")["versions"] == 2
    exported = subprocess.run([*COMMAND, "export"], capture_output=True, check=True).stdout
    assert exported == (tmp_path / "w.jsonl").read_bytes()
    copy = ["--namespace", f"copy{abs(hash(tmp_path))}"]
    subprocess.run(
        [*COMMAND[:3], *copy, "world", "import", "-"], input=exported, capture_output=True, check=True
    )
    assert world("list", *copy, "--json") == world("list", "--json")


def test_help_loads_nothing_heavy():
    program = "import sys, planbus.cli.commands; print({'nats', 'pydantic', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_declaring_one_thing_keeps_the_others(world, tmp_path):
    (schema := tmp_path / "s.yaml").write_text("type: integer")
    world("declare", "n/*", "--schema", schema, "--trust", "ann")
    world("declare", "n/*", "--ttl", "60")
    kept = {"pattern": "n/*", "schema": {"type": "integer"}, "ttl": 60}
    assert world("declare", "--json") == [kept | {"rule": "trusted", "trusted": ["ann"]}]
    world("declare", "n/*", "--rule", "latest")
    assert world("declare", "--json") == [kept | {"rule": "latest"}]


def test_a_new_export_is_for_its_owner_alone(world, tmp_path):
    world("put", "salary/ann", "90000")
    world("export", file := tmp_path / "world.jsonl")
    assert file.stat().st_mode & 0o777 == 0o600
