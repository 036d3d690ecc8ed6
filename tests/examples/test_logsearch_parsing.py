"""The logsearch example's timestamps, queries, names and timelines."""

import importlib
import os
import sys
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "logsearch"))
names, queries, stamps, timeline = (
    importlib.import_module(f"logsearch_lib.{name}") for name in ("names", "queries", "stamps", "timeline")
)


def epoch(iso):
    return datetime.fromisoformat(f"{iso}Z").timestamp()


def time_of(line, zone="UTC", latest="2025-06-01T00:00"):
    return stamps.Stamps({"zone": zone, "latest": epoch(latest)}).time_of(line.encode())


@pytest.mark.parametrize(
    "line",
    [
        "2025-03-01T09:14:02Z up",
        "2025-03-01 09:14:02 up",
        "2025-03-01  09:14:02\r",
        "2025-03-01T10:14:02+01:00 up",
        "2025-03-01 14:44:02 +0530 up",
        "2025-03-01 01:14:02-08 up",
        "2025-03-01 09:14:02 -1234 is a balance",
        "[71] 2025/03/01 09:14:02.000000 [INF] up",
        "update-alternatives 2025-03-01 09:14:02: up",
        "\x1b[32m2025-03-01 09:14:02\x1b[0m up",
        "Mar  1 09:14:02 host up",
        "<13>Mar 01 09:14:02 host renewed until 2031-01-01 00:00:00",
        '2001:db8::10:11:12 - - [01/Mar/2025:02:14:02 -0700] "GET / HTTP/1.1" 200',
        "[Sat Mar 01 09:14:02.000000 2025] [core:error] up",
        "1:M 01 Mar 2025 09:14:02.000 * up",
        "25/03/01 09:14:02 INFO storage.BlockManager: up",
        "250301 091402 35 WARN dfs.DataNode: up",
        "03-01 09:14:02.000   811   902 E Radio: up",
        "03-01 09:14:02.000 W/Radio( 811): up",
        "E0301 09:14:02.000000       1 kubelet.go:12] up",
        "20250301-09:14:02.000 up",
        "Mar 01, 2025 9:14:02 AM org.example.Main start",
        "1740820442 renewed until 2031-01-01 00:00:00",
        "1740820442.000    120 10.0.0.1 TCP_MISS/200",
        "[1740820442] SERVICE ALERT: up",
        "1740820442000,up",
        "type=SYSCALL msg=audit(1740820442.000:91): up",
        "1234567890 2025-03-01 09:14:02 up",
        '{"ts":1740820442}',
        '{"ts":1.740820442e+09}',
        '{"timestamp": "1740820442000"}',
        '{"__REALTIME_TIMESTAMP":"1740820442000000"}',
        '{"msg":"due 2031-01-01 00:00:00","@timestamp":"2025-03-01T09:14:02Z"}',
        '{"job":{"time":"2031-01-01T00:00:00Z"},"time":12,"ts":1740820442}',
        '{"t":{"$date":"2025-03-01T09:14:02.000+00:00"}}',
        '{"when":"2025-03-01T09:14:02Z"}',
    ],
)
def test_each_format_gives_the_same_instant(line):
    assert time_of(line) == epoch("2025-03-01T09:14:02")


@pytest.mark.parametrize("mark", ",.")
def test_fractions_of_a_second_are_kept(mark):
    assert time_of(f"2025-03-01 09:14:02{mark}250 up") == epoch("2025-03-01T09:14:02.250")


@pytest.mark.parametrize(
    "line",
    [
        "Mar  1 2011 09:14:02: up",
        "2011 Mar  1 09:14:02 switch up",
        "Tue Mar  1 09:14:02 CET 2011 up",
        "[Tue Mar 01 09:14:02 UTC 2011] up",
        "Tue Mar  1 09:14:02 2011: up",
        "11/03/01 09:14:02 INFO Executor: up",
        "110301 091402 35 INFO dfs.DataNode: up",
        "- 1298970842 2011.03.01 node7 Mar 1 01:14:02 node7 up",
    ],
)
def test_a_year_that_the_line_gives_is_used(line):
    reader = stamps.Stamps({"zone": "UTC", "latest": epoch("2025-06-01T00:00")})
    assert reader.time_of(line.encode()) == epoch("2011-03-01T09:14:02")
    assert "year" not in reader.assumed


@pytest.mark.parametrize("rest", ["POST 2000 rows", "2001:db8::1 up"])
def test_a_number_in_the_message_is_no_year(rest):
    assert time_of(f"Mar  1 09:14:02 {rest}") == epoch("2025-03-01T09:14:02")


@pytest.mark.parametrize(
    ("time", "hour"), [("12:14:02 AM", "00"), ("12:14:02 PM", "12"), ("9:14:02 PM", "21")]
)
def test_a_twelve_hour_clock(time, hour):
    assert time_of(f"Mar 01, 2025 {time} up") == epoch(f"2025-03-01T{hour}:14:02")


@pytest.mark.parametrize(
    "line",
    [
        "",
        "  at Main.run(Main.java:12)",
        "2025-13-45 09:14:02",
        "Feb 30 09:14:02",
        '{"time":1500}',
        "01/03/25 09:14:02 may be in any order",
        "250301 091402 are two counts",
        "order 1740820442 is late",
        "2125550123 is a telephone number",
    ],
)
def test_what_is_not_a_timestamp_gives_no_time(line):
    assert time_of(line) is None


def test_syslog_years_are_inferred_across_new_year_and_leap_days():
    assert time_of("Dec 31 23:59:59 a", latest="2026-01-03T00:00") == epoch("2025-12-31T23:59:59")
    assert time_of("Jan  1 00:00:01 a", latest="2026-01-03T00:00") == epoch("2026-01-01T00:00:01")
    assert time_of("Feb 29 12:00:00 a", latest="2026-01-03T00:00") == epoch("2024-02-29T12:00:00")


def test_the_zone_applies_only_to_times_that_name_none():
    assert time_of("2025-01-10 12:00:00", zone="Europe/Berlin") == epoch("2025-01-10T11:00")
    assert time_of("2025-07-10 12:00:00", zone="Europe/Berlin") == epoch("2025-07-10T10:00")
    assert time_of("2025-07-10 12:00:00Z", zone="Europe/Berlin") == epoch("2025-07-10T12:00")


@pytest.mark.parametrize(
    ("question", "first"),
    [
        ('When did the "connection refused" errors start?', '"connection refused"'),
        ("Where is \u201cdisk full\u201d?", '"disk full"'),
        ("What's behind 'can't open' in Ann's job?", '"can\'t open"'),
        (r'Find "\"level\":\"error\""', '""level":"error""'),
        ('Any "oom" or "segfault"?', '"oom" or "segfault"'),
        ('"alice" with `sudo`', '"alice" and "sudo"'),
        ("When did the connection refused errors start?", '"connection" and "refused"'),
        ("Show me database errors", '"database" and "error"'),
        ("How many 503s on /api/v1 from 10.0.0.5?", '"503" and "/api/v1" and "10.0.0.5"'),
        ("crashes or timeouts over https", '"crash" or "timeout" or "https"'),
    ],
)
def test_the_first_search_is_what_the_question_asks_for(question, first):
    assert queries.describe(queries.queries_for(question)[0]) == first


def test_searches_broaden_and_never_repeat():
    assert [queries.describe(query) for query in queries.queries_for('"connection refused"')] == [
        '"connection refused"',
        '"connection" and "refused"',
        '"connect" and "refus"',
        '"connect" or "refus"',
    ]
    assert len(queries.queries_for('"oom"')) == 1


@pytest.mark.parametrize("question", ["", '""', "What happened?", "?!"])
def test_a_question_may_name_nothing(question):
    assert queries.queries_for(question) == []


@given(st.binary().map(lambda raw: os.fsdecode(raw.replace(b"\0", b""))))
def test_any_file_name_survives_as_printable_text(path):
    assert names.escape(path).isprintable()
    assert names.unescape(names.escape(path)) == path


def test_an_escape_cannot_hide_a_parent_folder():
    with pytest.raises(OSError, match="not a path"):
        names.unescape(r"logs/\x2e\x2e/secret")


@given(st.lists(st.lists(st.integers(0, 4000) | st.integers(-(2**31), 2**32))))
def test_merged_timelines_are_bounded_and_exact(groups):
    times = [time for group in groups for time in group]
    merged = timeline.merge(timeline.timeline_of(group) for group in groups)
    assert len(merged["counts"]) <= timeline.MAX_BUCKETS
    assert sum(merged["counts"]) == len(times)
    for index, count in enumerate(merged["counts"]):
        assert count == sum((time - merged["start"]) // merged["width"] == index for time in times)
