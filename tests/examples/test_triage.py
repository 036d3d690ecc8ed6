"""The triage example, in virtual time with a stand-in for the model."""

import shutil
from pathlib import Path

import pytest

from planbus.hosting.loading import load_app
from planbus.testing import simulate

EXAMPLE = Path(__file__).parents[2] / "examples" / "triage"
QUOTES = [
    "charged twice for it, 49 euros",
    "Bills us for EIGHT chairs, so our accounts team will not pay it. Please",
]


def verdict(text):
    quote = next((each for each in QUOTES if each[:15].casefold() in text.casefold()), "")
    return {"billing": bool(quote) or "refund of" in text, "quote": quote or "I want my money"}


@pytest.fixture
def run(tmp_path):
    shutil.copytree(EXAMPLE / "inbox", tmp_path / "inbox")
    app, given = (
        load_app(str(EXAMPLE / "app.py")),
        {name: str(tmp_path / name) for name in ("inbox", "out")},
    )
    return lambda **replies: simulate(
        app, plan=EXAMPLE / "plan.yaml", input=given, prompts={"verdict": verdict, **replies}
    )


def test_complaints_get_tickets_and_a_report_that_cites_only_what_the_letters_say(run):
    with run() as sim:
        assert Path(sim.results["report"]).read_text().splitlines()[1:] == [
            "charged-twice.txt:6: My card was charged twice for it, 49 euros "
            "on the 3rd and again on the 4th.",
            "missing-refund.txt: the model's quotation is not in the letter, so read it whole.",
            "wrong-invoice.txt:6: Your invoice bills us for eight chairs, so our accounts team "
            "will not pay it. Please send a corrected one.",
        ]
        assert sim.status == "waiting"
        sim.world.put(sim.steps["closed"].waits_for.fact, {"status": "closed"})
        sim.advance(0)
    assert sim.answer["tickets"] == ["charged-twice.txt", "missing-refund.txt", "wrong-invoice.txt"]
    assert (sim.answer["closed"], sim.answer["reminder"]) == ({"status": "closed"}, None)


def test_after_three_days_the_desk_is_reminded(run):
    sim = run().advance(259_199)
    assert sim.status == "waiting"
    assert Path(sim.advance(1).answer["reminder"]).read_text().count(".txt") == 3


def test_the_next_batch_has_only_what_is_new_or_was_left(run, tmp_path):
    (tmp_path / "inbox" / "wide.txt").write_text("Hello", "utf-16")
    (tmp_path / "inbox" / "windows.txt").write_bytes(
        b"\xef\xbb\xbfHi\r\nI was charged twice for it, 49 euros.\r\n"
    )
    with run(**{"verdict[0]": OSError("down")}) as first:
        report = Path(first.results["report"]).read_text()
    assert "windows.txt:2: I was charged twice for it, 49 euros.\n" in report
    assert "'wide.txt' is left for the next batch: it is not UTF-8 text." in report
    second = run()
    assert [letter["name"] for letter in second.results["batch"]["letters"]] == ["broken-hinge.txt"]
    assert (second.status, second.steps["closed"].status) == ("succeeded", "skipped")
