"""When a cron trigger fires, in virtual time."""

from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from planbus import App
from planbus.testing import simulate_triggers
from planbus.triggers.schedule import Schedule

HOUR, DAY = 3600, 86_400
NOTE = {
    "steps": [{"id": "note", "tool": "note", "args": {"time": "${input.trigger.time}"}}],
    "answer": "${note}",
}


def app_with(plan=NOTE, **options):
    app = App("shop")

    @app.tool(effect="read")
    def note(time: str) -> str:
        return time

    @app.tool
    def pay() -> str:
        return "paid"

    app.trigger("tick", plan=plan, **options)
    return app


def answers(clock):
    return [run.answer for run in clock.runs]


# In 2027 Berlin skips 02:00 to 03:00 on 28 March, and repeats that hour on 31 October. New York skips 02:00
# to 03:00 on 14 March, and repeats 01:00 to 02:00 on 7 November. Lord Howe moves by half an hour.
@pytest.mark.parametrize(
    ("zone", "cron", "start", "times"),
    [
        ("Europe/Berlin", "30 2 * * *", "03-27", "03-27T02:30+01 03-28T03:00+02 03-29T02:30+02"),
        ("Europe/Berlin", "30 2 * * *", "10-30", "10-30T02:30+02 10-31T02:30+02 11-01T02:30+01"),
        ("Europe/Berlin", "0 8 * * *", "03-27", "03-27T08:00+01 03-28T08:00+02 03-29T08:00+02"),
        ("Europe/Berlin", "0 8 * * 1-5", "10-29", "10-29T08:00+02"),
        ("Europe/Berlin", "*/20 2 28 3 *", "03-27", "03-28T03:00+02"),
        ("Europe/Berlin", "0,30 2,3 28 3 *", "03-27", "03-28T03:00+02 03-28T03:30+02"),
        ("Europe/Berlin", "*/30 2 31 10 *", "10-30", "10-31T02:00+02 10-31T02:30+02"),
        ("America/New_York", "30 2 * * *", "03-13", "03-13T02:30-05 03-14T03:00-04 03-15T02:30-04"),
        ("America/New_York", "30 1 * * *", "11-06", "11-06T01:30-04 11-07T01:30-04 11-08T01:30-05"),
        (
            "America/New_York",
            "0 0-3 7 11 *",
            "11-06",
            "11-07T00:00-04 11-07T01:00-04 11-07T02:00-05 11-07T03:00-05",
        ),
        ("Australia/Lord_Howe", "15 2 3 10 *", "10-01", "10-03T02:30+11"),
    ],
)
def test_a_skipped_time_fires_just_after_and_a_repeated_one_once(zone, cron, start, times):
    clock = simulate_triggers(app_with(cron=cron, zone=zone), start=f"2027-{start}T00:00Z").advance(3 * DAY)
    assert answers(clock) == [datetime.fromisoformat(f"2027-{each}").isoformat() for each in times.split()]
    assert [run.calls[0].at for run in clock.runs] == [
        datetime.fromisoformat(a).timestamp() for a in answers(clock)
    ]
    assert clock.skips == []


@pytest.mark.parametrize("start", ["02:40+02:00", "02:10+01:00"])
def test_a_start_within_the_repeated_hour_does_not_fire_its_second_half(start):
    app = app_with(cron="30 2 * * *", zone="Europe/Berlin")
    clock = simulate_triggers(app, start=f"2027-10-31T{start}").advance(DAY + HOUR)
    assert answers(clock) == ["2027-11-01T02:30:00+01:00"]


@pytest.mark.parametrize(("zone", "start"), [("Europe/Berlin", "03-27"), ("America/New_York", "11-06")])
def test_after_a_day_of_downtime_over_a_clock_change_only_the_latest_time_fires(zone, start):
    clock = simulate_triggers(app_with(cron="0 * * * *", zone=zone), start=f"2027-{start}T11:30Z")
    clock.advance(HOUR).downtime(DAY).advance(HOUR)
    day = datetime.fromisoformat(f"2027-{start}T12:00Z").timestamp()
    assert [datetime.fromisoformat(each).timestamp() - day for each in answers(clock)] == [0, DAY, DAY + HOUR]
    [skip] = clock.skips
    assert skip.startswith("The times from") and skip.endswith("passed while nothing could fire.")


@pytest.mark.parametrize(
    ("options", "hours"),
    [({}, [3]), ({"catch_up": "none"}, []), ({"catch_up": "all", "overlap": "allow"}, [1, 2, 3])],
)
def test_catch_up_chooses_among_the_missed_times(options, hours):
    clock = simulate_triggers(app_with(cron="@hourly", **options)).downtime(3.5 * HOUR)
    assert answers(clock) == [f"2030-01-01T0{hour}:00:00+00:00" for hour in hours]
    assert len(clock.skips) == (len(hours) < 3)


def test_a_restart_within_a_minute_misses_nothing_even_with_no_catch_up():
    clock = simulate_triggers(app_with(cron="@hourly", catch_up="none")).downtime(HOUR + 59)
    assert (len(clock.runs), clock.skips) == (1, [])


def test_catching_up_on_all_is_bounded():
    clock = simulate_triggers(app_with(cron="* * * * *", catch_up="all", overlap="allow")).downtime(
        3650 * DAY
    )
    assert (len(clock.runs), len(clock.skips)) == (100, 1)
    assert answers(clock)[-1] == clock.now.isoformat()


SLOW = {"steps": [{**NOTE["steps"][0], "delay": 1.5 * HOUR}], "answer": "${note}"}


def test_a_time_is_skipped_while_the_last_run_is_at_work():
    clock = simulate_triggers(app_with(SLOW, cron="@hourly")).advance(4.75 * HOUR)
    assert answers(clock) == ["2030-01-01T01:00:00+00:00", "2030-01-01T03:00:00+00:00"]
    assert clock.skips[0] == "2030-01-01T02:00:00+00:00 came while run shop:tick@20300101T0100Z was at work."
    assert len(clock.skips) == 2


def test_overlap_may_be_allowed():
    clock = simulate_triggers(app_with(SLOW, cron="@hourly", overlap="allow")).advance(3 * HOUR)
    assert [run.status for run in clock.runs] == ["succeeded", "running", "running"]


def test_a_run_that_waits_for_a_person_holds_up_no_time():
    app = app_with({"steps": [{"id": "pay", "tool": "pay"}], "answer": "${pay}"}, cron="@hourly")
    clock = simulate_triggers(app).advance(2 * HOUR)
    assert [run.status for run in clock.runs] == ["waiting", "waiting"]
    assert clock.runs[0].approve().answer == "paid"
    assert (clock.runs[1].status, clock.skips) == ("waiting", [])


def test_the_times_of_a_pause_are_skipped_and_not_caught_up():
    clock = simulate_triggers(app_with(cron="@hourly")).pause("tick").advance(2.5 * HOUR).resume("tick")
    assert answers(clock.advance(HOUR)) == ["2030-01-01T03:00:00+00:00"]
    assert clock.skips == [
        "The times from 2030-01-01T01:00:00+00:00 to 2030-01-01T02:00:00+00:00 passed while it was paused."
    ]


CHANGES = [("Europe/Berlin", 1806195600), ("Europe/Berlin", 1824944400), ("America/New_York", 1825567200)]


@given(
    st.sampled_from(CHANGES),
    st.sampled_from(["*/20 * * * *", "30 2 * * *", "0,45 1-3 * * *", "@hourly"]),
    st.integers(-3 * HOUR, 3 * HOUR),
)
def test_the_times_do_not_depend_on_where_a_router_takes_them_up(change, cron, offset):
    zone, at = change
    schedule = Schedule(cron, zone)
    assert schedule.local(at - 1)[-6:] != schedule.local(at)[-6:]
    every = schedule.latest(at - DAY, at + DAY, 1000)
    assert every == sorted(set(every))
    assert schedule.latest(at + offset, at + DAY, 1000) == [each for each in every if each > at + offset]
    assert schedule.latest(at - DAY, at + offset, 2) == [each for each in every if each <= at + offset][-2:]
