"""The logsearch example's planner and tools, served in this process."""

import gzip
import os
import runpy
import sys
from pathlib import Path

import pytest

import planbus
from planbus import State, ToolError

EXAMPLE = Path(__file__).parents[2] / "examples" / "logsearch"
sys.path.insert(0, str(EXAMPLE))
APP = runpy.run_path(str(EXAMPLE / "app.py"))
plan, find_sources = APP["plan"], APP["find_sources"]


@pytest.fixture
def ask(nats):
    async def ask(goal, root):
        """Gives the run's report, and the ids of the steps that followed the finding of the logs."""
        async with APP["app"].serve(), planbus.connect() as client:
            run = await client.submit(goal, input={"root": str(root)})
            await run.result(60)
            report = await run.status()
        return report, [step for step in report.steps if step != "sources" and "[" not in step]

    return ask


async def test_the_sample_incident_is_traced_to_its_start(ask):
    report, ran = await ask('When did the "connection refused" errors start, and where?', EXAMPLE / "sample")
    answer = report.answer
    assert ran == ["search1", "start"]
    assert answer["complete"] and answer["undated"] == 0
    assert answer["total"] == sum(row["count"] for row in answer["timeline"]) > 0
    assert (answer["first"]["file"], answer["first"]["line"]) == ("web/error.log", 2)
    start = answer["start"]
    assert start["time"] == "2025-03-11T09:14:10Z"
    assert [(it["file"], it["confidence"]) for it in start["for"]] == [
        ("billing.log", 1),
        ("api.jsonl", 1),
        ("db1/syslog", 0.6),
        ("worker.log", 0.7),
    ]
    assert [(it["file"], it["seconds_after"]) for it in start["against"]] == [("web/error.log", -420)]
    # All formats agree on the minutes of the outage, the syslog with no year included.
    matched = [file for file in answer["files"] if file["count"]]
    assert len(matched) == 5
    assert all("2025-03-11T09:07" < file["first"] < file["last"] < "2025-03-11T09:27" for file in matched)
    for citation in answer["citations"] + start["for"] + start["against"]:
        line = (EXAMPLE / "sample" / citation["file"]).read_bytes().split(b"\n")[citation["line"] - 1]
        assert line.decode("latin-1").strip() == citation["text"]


async def test_each_log_is_the_author_of_a_belief_that_only_its_run_has(ask):
    report, _ = await ask('"connection refused"', EXAMPLE / "sample")
    async with planbus.connect() as client:
        fact = await client.run(report.run_id).world.get("logsearch/start")
        assert await client.world.list() == []
    assert (fact.value, fact.disputed, fact.settled) == (report.answer["start"]["time"], True, True)
    assert {it.author for it in fact.beliefs} == {it["file"] for it in report.answer["files"] if it["count"]}


@pytest.mark.parametrize(
    ("times", "start", "reason", "against"),
    [
        (["09:00:00Z"], "09:00:00", "only one source", []),
        (["09:00:00Z", "09:00:00Z"], "09:00:00", "the sources agree", []),
        (["09:05:00Z", "09:00:00"], "09:00:00", "the sources agree", []),
        (["03:00:00Z", "09:00:00", "09:01:00", "11:00:00Z"], "09:00:00", "the sources disagree", [0, 3]),
        (["08:00:00", "09:00:00Z", "09:05:01Z"], "09:00:00", "no two sources agree", [0, 2]),
    ],
)
async def test_the_start_is_the_earliest_time_that_is_confirmed(ask, tmp_path, times, start, reason, against):
    for n, time in enumerate(times):
        (tmp_path / f"{n}.log").write_text(f"2025-03-11T{time} hit\n")
    (tmp_path / "undated.log").write_text("hit\n")
    answer = (await ask("hit", tmp_path))[0].answer
    assert f"It began at 2025-03-11 {start} UTC: {reason}" in answer["text"]
    assert [it["file"] for it in answer["start"]["against"]] == [f"{n}.log" for n in against]
    assert len(answer["start"]["for"]) == len(times) - len(against)
    assert ("Against:" in answer["text"]) == bool(against)


async def test_a_search_that_finds_nothing_is_widened_and_the_answer_says_so(ask, tmp_path):
    (tmp_path / "a.log").write_text("connection was refused\nconnection made\n")
    report, ran = await ask('"connection refused"', tmp_path)
    assert ran == ["search1", "search2"]
    assert report.answer["total"] == report.answer["undated"] == 1
    assert report.answer["text"].startswith(
        'No line holds "connection refused", so the search was widened.\n'
        'Found 1 line with "connection" and "refused"'
    )


async def test_nothing_found_is_an_answer_that_lists_every_search(ask):
    report, ran = await ask('"purple elephants dancing"', EXAMPLE / "sample")
    assert report.answer["start"] is None
    assert report.answer["total"] == 0
    assert len(report.answer["found_nothing"]) == len(ran) == 4
    assert report.answer["text"].startswith("Nothing found in 6 files")


async def test_a_partial_count_is_never_given_as_whole(ask, tmp_path):
    (tmp_path / "a.log").write_text("hit\n")
    (tmp_path / "b.gz").write_bytes(gzip.compress(b"hit\n" * 3)[:-4])
    report, ran = await ask("hit", tmp_path)
    assert ran == ["search1", "salvage1"]
    assert not report.answer["complete"]
    assert report.answer["unread"] == [{"file": "b.gz", "why": "the gzip data is cut short", "lines_read": 3}]
    assert report.answer["text"].startswith("Found at least 4 lines")
    assert "3+  b.gz" in report.answer["text"]


async def test_a_folder_that_cannot_be_listed_makes_the_count_incomplete(ask, tmp_path, monkeypatch):
    (tmp_path / "a.log").write_text("hit\n")
    (tmp_path / "private").mkdir()

    def listdir(path, real=os.listdir):
        if path.endswith("private"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "listdir", listdir)
    answer = (await ask("hit", tmp_path))[0].answer
    assert answer["unread"] == [{"file": "private", "why": "Permission denied", "lines_read": 0}]


async def test_it_gives_up_when_no_log_can_be_read(ask, tmp_path):
    (tmp_path / "a.gz").write_bytes(b"\x1f\x8b")
    report, _ = await ask("hit", tmp_path)
    assert report.error.code == "gave_up"
    assert "No log could be read. a.gz: the gzip data is cut short." in report.error.message


@pytest.mark.slow
async def test_the_text_stays_short_however_many_files_match(ask, tmp_path):
    for n in range(300):
        (tmp_path / f"{n}.log").write_text(f"{1900 + n % 200}-01-01 00:00:00 hit\n")
        (tmp_path / f"{n}.empty").touch()
    answer = (await ask("hit", tmp_path))[0].answer
    assert answer["total"] == len(answer["files"]) == answer["skipped_count"] == 300
    assert len(answer["text"].splitlines()) < 110


async def test_the_longest_way_to_an_answer_fits_the_default_limits(ask, tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"2025-03-11 09:00:00 connecting\n")[:-4])
    report, ran = await ask('"connection refused"', tmp_path)
    assert ran[-3:] == ["search4", "salvage4", "start"]
    assert report.answer["start"]["time"] == "2025-03-11T09:00:00Z"


@pytest.mark.parametrize(
    ("state", "advice"),
    [(State(goal="What happened?", input={"root": "."}), "in quotes"), (State(goal="oom"), "--input root=")],
)
def test_an_incomplete_request_is_told_what_to_add(state, advice):
    assert advice in plan(state).reason


def test_bad_sources_are_tool_errors_that_name_the_cause(tmp_path):
    with pytest.raises(ToolError, match="cannot find"):
        find_sources(str(tmp_path / "missing"))
    with pytest.raises(ToolError, match="no logs in"):
        find_sources(str(tmp_path))
    with pytest.raises(ToolError, match="no time zone 'Mars/Base'"):
        find_sources(str(EXAMPLE / "sample"), zone="Mars/Base")
