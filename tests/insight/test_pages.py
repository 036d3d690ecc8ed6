"""What `trace` and `explain` print."""

import re
from pathlib import Path

import pytest
from rich.cells import cell_len

from insight.logs import drawn, explain_text, thought, work
from planbus.insight.axis import Axis
from planbus.runs.tasks import Timer
from planbus_schemas.codes import Code
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import GiveUp, Propose
from planbus_schemas.messages import Failed
from planbus_schemas.outcomes import Cost, Failure
from support.story import Story, plan, step

MANUAL = Path(__file__).parents[2] / "docs/debugging.md"


def row(page, label):
    return next(line for line in page.splitlines() if line[2:].lstrip().startswith(label))


def refund():
    story = Story(
        planner=True, policy={"retries": {"attempts": 2, "backoff": 1, "jitter": 0}, "limits": {"usd": 1}}
    )
    steps = [step("order", args={"id": 17}), step("stock"), step("refund", "send", {"order": "${order}"})]
    story.decides(Propose(plan(*steps)), cost=Cost(0.02, 1800), **thought(story, 1.5))
    story.returns("stock", **work(story, 0.4, agent="executor-2"))
    story.returns("order", 17, **work(story, 0.8, queued=0.3))
    story.wait(7200)
    story.approve("refund")
    for _ in range(2):
        failure = Failure(Code.RETRY, "the bank answered 503")
        call = story.call("refund").id
        story.receive(
            "default:send", Failed(call=call, failure=failure, took_effect="no", **work(story, 0.6))
        )
        story.wait(1 if story.run.waits.of(Timer) else 0)
    story.decides(GiveUp("the refund cannot be sent"), cost=Cost(0.01, 900), **thought(story, 1))
    return story


def test_the_manual_shows_what_the_commands_print():
    story = refund()
    shown = re.findall(r"```text\n(.*?)\n```", MANUAL.read_text(encoding="utf-8"), re.S)
    assert shown == [page(story, width=100) for page in (explain_text, drawn)]


def test_a_wait_of_hours_leaves_room_for_the_rest():
    page = drawn(refund())
    assert row(page, "planner: start").count("█") >= 5
    assert "≈" in row(page, "q1: approval")
    assert row(page, "order").startswith("* ") and row(page, "stock").startswith("  ")


def test_many_long_waits_stay_in_order_and_on_the_screen():
    times = [hour * 3600 + second for hour in range(30) for second in (0, 1)]
    axis = Axis(times, 60)
    places = [axis.place(time) for time in times]
    assert len(axis.cuts) == 29 and places == sorted(places) and (places[0], places[-1]) == (0, 60)


def test_a_big_fan_out_is_collapsed_around_what_matters_and_can_be_expanded():
    story = Story(step("each", for_each=list(range(30)), optional=True), answer=1)
    for index in range(30):
        (story.fails if index == 11 else story.returns)(f"each[{index}]", **work(story, 0.1))
    page = drawn(story)
    shown = re.findall(r"each\[(\d+)\]", page)
    assert {"0", "11", "29"} <= set(shown) and len(shown) < 10
    assert f"{30 - len(shown)} ok" in row(page, f"… {30 - len(shown)} more")
    for unfolded in (drawn(story, everything=True), drawn(story, step="each")):
        assert len(re.findall(r"each\[\d+\]", unfolded)) == 30
    assert 'optional steps that failed: "each[11]"' in explain_text(story)
    with pytest.raises(BadInput, match='Did you mean "each"'):
        drawn(story, step="eahc")


def test_a_long_chain_is_drawn_to_scale_and_summed_by_tool():
    story = Story(*(step(f"s{n}", after=[f"s{n - 1}"] * bool(n)) for n in range(45)), answer=1)
    story.bench.assert_replays = lambda: None
    for n in range(45):
        story.returns(f"s{n}", **work(story, 1))
    assert "more" in drawn(story) and "≈" not in drawn(story)
    assert "45.0s 100%  executor  all calls of read" in explain_text(story)


def test_a_decision_made_for_every_item_is_counted_not_repeated():
    story = Story(step("each", for_each=list(range(10))))
    for index in range(10):
        story.fails(f"each[{index}]", Code.RETRY)
    assert explain_text(story).count("retry in") == 3 and "(and 7 more like it)" in explain_text(story)
    assert explain_text(story, everything=True).count("retry in") == 10


def test_a_revision_is_shown_as_what_changed_and_why():
    story = Story(step("done"), step("a", args={"n": 1}, after=["done"]), planner=True)
    story.returns("done")
    story.fails("a")
    story.plans(step("a", args={"n": 2}))
    lines = [line.strip() for line in explain_text(story).splitlines()]
    at = lines.index("0.000s  planner consulted on failure of a [planner]")
    assert lines[at + 1 : at + 4] == ["0.000s  plan v2", "~ step a", "~ args.n: 1 → 2"]


@pytest.mark.parametrize("width", [40, 61, 80, 120])
def test_wide_and_hostile_text_stays_text_within_the_width(width):
    name, message = "検索" * 20, "\x1b[2J[bold]壊れた\n\u202e" * 30
    story = Story(step(name), step("b"))
    story.returns("b", **work(story, 1))
    timing = work(story, 1, agent="実行\x1b[31m\n")
    failure = Failure(Code.TOOL_ERROR, message)
    story.receive(
        "default:read", Failed(call=story.call(name).id, failure=failure, took_effect="no", **timing)
    )
    plain = drawn(story, width=width, unicode=False)
    assert plain.isascii()
    for page in (drawn(story, width=width), explain_text(story, width=width), plain):
        assert max(map(cell_len, page.split("\n"))) <= width
        assert "\x1b" not in page and "\u202e" not in page and "[bold]" in page
    timed = re.findall(r"^([* ] .*) [12]\.0s ", drawn(story, width=width), re.M)
    assert len(timed) == 2 and cell_len(timed[0]) == cell_len(timed[1])


def test_an_unfinished_run_shows_what_it_waits_for():
    story = Story(step("a", "send"), step("b", after=["a"]))
    story.wait(90)
    page = drawn(story)
    assert page.startswith("Run simulated is waiting after 1m30s.")
    assert "open: Approve the irreversible call to send" in page and 'Yet to begin: "b".' in page
