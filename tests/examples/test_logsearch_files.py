"""The logsearch example on awkward files and folders."""

import bz2
import gzip
import importlib
import lzma
import os
import random
import sys
import tracemalloc
import zlib
from datetime import UTC, datetime
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "logsearch"))
scanning, sources = (importlib.import_module(f"logsearch_lib.{name}") for name in ("scan", "sources"))

TEXT = "2025-03-01 09:00:00 ok\n2025-03-01 09:00:01 Disk FULL, disk full\n2025-03-01 09:00:02 disk full"
COMPRESSIONS = [gzip.compress, bz2.compress, lzma.compress]


@pytest.fixture
def scan(tmp_path):
    def scan(data, *terms, match="all", **options):
        if data is not None:
            (tmp_path / "log").write_bytes(data)
        query = {"terms": list(terms), "match": match}
        return scanning.scan(str(tmp_path / "log"), query, {"zone": "UTC", "latest": 2e9}, **options)

    return scan


def numbered(count):
    return b"".join(b"2025-03-01 09:00:00 hit %d\n" % (n * 7919) for n in range(count))


@pytest.mark.parametrize(
    "data",
    [
        (TEXT + "\n").encode(),
        (TEXT + "\n").replace("\n", "\r\n").encode(),
        TEXT.encode().replace(b"ok", b"\xe9\xff\0"),
        *(TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        *(compress(TEXT.encode()) for compress in COMPRESSIONS),
        *(pack(TEXT[:50].encode()) + pack(TEXT[50:].encode()) + b"\0" * 8 for pack in COMPRESSIONS),
        gzip.compress(TEXT.encode("utf-16")),
    ],
    ids=lambda data: str(len(data)),
)
def test_the_way_a_log_is_stored_changes_nothing(scan, data):
    hits = scan(data, "disk full")
    assert (hits["count"], hits["lines"], hits["first"]["line"]) == (2, 3, 2)
    assert hits == scan(TEXT.encode(), "disk full")


@pytest.mark.parametrize("compress", COMPRESSIONS)
def test_a_damaged_later_stream_is_not_taken_for_the_end(scan, compress):
    whole = compress(numbered(100))
    data = whole + whole[:10] + b"\xff" * 50
    with pytest.raises(OSError, match="damaged"):
        scan(data, "hit")
    hits = scan(data, "hit", salvage=True)
    assert hits["count"] == 100
    assert "damaged" in hits["unread"]


def test_a_truncated_gzip_fails_and_salvage_reads_all_that_is_there(scan):
    data = gzip.compress(numbered(30_000))[:-9000]
    with pytest.raises(OSError, match="cut short"):
        scan(data, "hit")
    hits = scan(data, "hit", salvage=True)
    assert hits["count"] == zlib.decompressobj(31).decompress(data).count(b"hit") > 20_000
    assert "cut short" in hits["unread"]


@pytest.mark.parametrize("block", [13, 64, 5000, 1 << 20])
def test_results_do_not_depend_on_where_chunks_end(scan, monkeypatch, block):
    rng = random.Random(1)
    lines, times, time, age = [], [], None, 0
    for n in range(400):
        words = " ".join(rng.choices(["red", "BLUE", "Écru", "", "x" * 3000], k=rng.randrange(4)))
        age += 1
        if n and rng.random() < 0.2:
            time, age = 1_740_819_600 + rng.randrange(20), 0
            words = f"{datetime.fromtimestamp(time, UTC):%F %T} {words}"
        lines.append(words)
        times.append(time if age <= 5 else None)
    monkeypatch.setattr(scanning, "BLOCK", block)
    monkeypatch.setattr(scanning, "REACH", 5)
    data = "".join(line + "\n" for line in lines).encode()
    for match, test in (("all", all), ("any", any)):
        found = [n for n, line in enumerate(lines) if test(term in line.lower() for term in ("blue", "écru"))]
        dated = sorted((times[n], n + 1) for n in found if times[n])
        hits = scan(data, "blue", "écru", match=match)
        assert (hits["count"], hits["lines"]) == (len(found), 400)
        assert sum(hits["timeline"]["counts"]) == len(dated)
        assert [(hits[end]["time"], hits[end]["line"]) for end in ("first", "last")] == [dated[0], dated[-1]]


def peak_bytes(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_huge_line_is_searched_without_being_held(scan, tmp_path):
    filler = b"x" * (16 << 20)
    (tmp_path / "log").write_bytes(b"a\n2025-03-01 09:00:00 " + filler + b"Red" + filler + b"blue\nred\n")
    hits, peak = peak_bytes(lambda: scan(None, "red", "blue"))
    assert (hits["count"], hits["lines"], hits["first"]["line"]) == (1, 3, 2)
    assert hits["first"]["time"] == 1_740_819_600
    assert "red" in hits["first"]["text"] and len(hits["first"]["text"]) < 300
    assert peak < 4 << 20


def test_memory_does_not_grow_with_the_matches(scan, tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "BLOCK", 16 << 10)
    peaks = []
    for count in (3000, 30_000):
        (tmp_path / "log").write_bytes(numbered(count))
        hits, peak = peak_bytes(lambda: scan(None, "hit"))
        assert hits["count"] == count
        peaks.append(peak)
    assert peaks[1] < 1.5 * peaks[0]


def test_a_cancelled_salvage_stops_with_no_result(scan):
    with pytest.raises(OSError, match="cancelled"):
        scan(numbered(10), "hit", salvage=True, cancelled=lambda: True)


def test_citations_are_safe_to_print(scan):
    hits = scan(b"\x1b[31mcaf\xe9\x1b[0m hit \x1b]0;title\x07\r\n", "hit")
    assert hits["first"]["text"] == r"café hit \x1b]0;title\x07"


def test_each_log_is_listed_once_and_the_rest_is_explained(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/real.log").write_text("a\n")
    (tmp_path / "hole.log").write_bytes(b"\0" * 50_000 + b"a\n")
    (tmp_path / "broken.gz").write_bytes(b"\x1f\x8bnot gzip at all")
    (tmp_path / "alias.log").symlink_to("deep/real.log")
    (tmp_path / "deep/up").symlink_to("..")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "empty").touch()
    (tmp_path / "program").write_bytes(random.Random(1).randbytes(5000))
    (tmp_path / "zeros").write_bytes(b"\0" * 50_000)
    (tmp_path / "old.zst").write_bytes(b"\x28\xb5\x2f\xfd\0\0")
    os.mkfifo(tmp_path / "fifo")
    found = sources.find(str(tmp_path))
    assert [Path(file["path"]).name for file in found["files"]] == ["broken.gz", "real.log", "hole.log"]
    assert {Path(it["path"]).name: it["why"] for it in found["skipped"]} == {
        "alias.log": f"the same as {tmp_path}/deep/real.log",
        "up": f"the same as {tmp_path}",
        "loop": "a link that leads nowhere",
        "empty": "empty",
        "program": "binary",
        "zeros": "binary",
        "old.zst": "a zstd archive: unpack it first",
        "fifo": "a pipe, socket or device",
    }


@pytest.mark.parametrize(("other_modified", "year"), [("2021-03-11", 2024), ("2024-06-01", 2021)])
def test_syslog_takes_its_year_from_other_logs_only_if_they_are_copies(tmp_path, other_modified, year):
    for name, text, modified in (
        ("syslog", "Mar 11 09:00:00 host hit\n", "2024-06-01"),
        ("other.log", "2021-03-11 00:00:00 ok\n", other_modified),
    ):
        (tmp_path / name).write_text(text)
        os.utime(tmp_path / name, (datetime.fromisoformat(modified).timestamp(),) * 2)
    syslog = sources.find(str(tmp_path))["files"][1]
    hits = scanning.scan(syslog["path"], {"terms": ["hit"], "match": "all"}, syslog["clock"])
    assert datetime.fromtimestamp(hits["first"]["time"], UTC).year == year
