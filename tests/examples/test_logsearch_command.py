"""The logsearch example through the real command, checked against grep."""

import bz2
import gzip
import json
import lzma
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "logsearch"
QUESTION = 'When did the "connection refused" errors start, and where?'
needs_zgrep = pytest.mark.skipif(not shutil.which("zgrep"), reason="zgrep is not installed")


@pytest.fixture
def run(tmp_path):
    def run(question, root, *options):
        env = {name: value for name, value in os.environ.items() if name != "NATS_URL"}
        command = [Path(sys.executable).with_name("planbus"), "run", question, "--app", EXAMPLE / "app.py"]
        return subprocess.run(
            [*command, "--input", f"root={root}", *options],
            env=env | {"PLANBUS_HOME": str(tmp_path / "home")},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=100,
        )

    return run


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


def report_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def count(*command, cwd=None):
    return int(subprocess.run(command, cwd=cwd, capture_output=True, check=False).stdout)


@needs_zgrep
@pytest.mark.slow
def test_the_counts_on_the_sample_equal_greps(run):
    answer = report_of(run(QUESTION, EXAMPLE / "sample", "--json"))["answer"]
    counts = {file["file"]: file["count"] for file in answer["files"]}
    assert len(counts) == 6
    assert counts == {
        name: count("zgrep", "-c", "-i", "-F", "-a", "connection refused", EXAMPLE / "sample" / name)
        for name in counts
    }
    assert answer["total"] == sum(counts.values()) > 0


def test_the_command_that_the_answer_offers_gives_its_counts(run):
    answer = report_of(run("503s on /checkout", EXAMPLE / "sample", "--json"))["answer"]
    assert answer["query"] == {"terms": ["503", "/checkout"], "match": "all"}
    assert answer["total"] > 0
    for file in answer["files"]:
        check = answer["check"].replace("FILE", file["file"])
        assert count("sh", "-c", check, cwd=EXAMPLE / "sample") == file["count"]


@pytest.mark.parametrize(("command", "module"), [("xz", lzma), ("bzip2", bz2)])
def test_the_answer_says_how_to_check_a_file_that_gzip_cannot_read(run, logs, command, module):
    if not shutil.which(command):
        pytest.skip(f"{command} is not installed")
    (logs / "old.1").write_bytes(module.compress(b"the Disk is full\nthe disk is fine\n" * 30))
    text = run("disk full", logs).stdout
    assert "Found 30 lines" in text
    check, hint = text.partition("To check a file's count: ")[2].splitlines()[:2]
    assert command in hint
    assert count("sh", "-c", check.replace("gzip", command).replace("FILE", "old.1"), cwd=logs) == 30


def test_the_answer_prints_as_text(run):
    done = run(QUESTION, EXAMPLE / "sample")
    assert done.returncode == 0, done.stderr
    assert 'lines with "connection refused", in 5 of 6 files' in done.stdout
    assert "Timeline (UTC, 1 minute a row)" in done.stdout
    shown = (EXAMPLE / "README.md").read_text().partition("```text\n")[2].partition("```")[0]
    assert "Against:" in shown
    assert shown in done.stdout


def test_the_plan_is_revised_for_a_damaged_file_and_for_an_empty_search(run, logs):
    (logs / "a.log").write_text("all is well\n")
    (logs / "b.gz").write_bytes(gzip.compress(b"the disk is full\n" * 3)[:-4])
    report = report_of(run('"disk full"', logs, "--json"))
    assert report["plan_version"] == 4
    assert {"search1", "salvage1", "search2", "salvage2"} <= report["steps"].keys()
    assert (report["answer"]["total"], report["answer"]["complete"]) == (3, False)


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse these names")
def test_odd_names_and_questions_stay_text(run, logs):
    root = logs / "${input.root}"
    root.mkdir()
    for name in (b"caf\xe9.log", b"${item}.log", b"\x1b[2J\n.log"):
        (root / os.fsdecode(name)).write_text("2025-03-11 09:00:00 no ${HOME} \x1b[2J\n")
    (root / "${sources}.gz").write_bytes(gzip.compress(b"${HOME}\n")[:-4])
    done = run('"${HOME}"', root)
    assert done.returncode == 0, done.stderr
    assert 'Found at least 4 lines with "${HOME}"' in done.stdout
    for cited in (r"caf\xe9.log:1", "${item}.log:1", r"\x1b[2J\x0a.log:1", "${sources}.gz:1"):
        assert cited in done.stdout
    assert "\x1b[2J" not in done.stdout + done.stderr


@pytest.mark.parametrize(("name", "cause"), [("missing", "cannot find"), (".", "there are no logs in")])
def test_a_root_with_no_logs_fails_with_the_cause(run, logs, name, cause):
    done = run(QUESTION, logs / name, "--json")
    assert done.returncode == 1
    error = json.loads(done.stdout)["error"]
    assert error["code"] == "gave_up"
    assert cause in error["message"]
    assert "Traceback" not in done.stderr
