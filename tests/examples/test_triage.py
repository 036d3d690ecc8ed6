"""The triage example, in virtual time with a stand-in for the model."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

from planbus.hosting.loading import load_app
from planbus.testing import simulate, simulate_triggers
from support.model_server import ModelServer
from support.services import Services, eventually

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


@pytest.mark.slow
async def test_a_trigger_starts_it_a_named_model_judges_and_a_webhook_ends_it(client, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLE, tmp_path / "job"))
    services, token = Services(tmp_path), "t" * 32
    with ModelServer(then=lambda request: verdict(request.text)) as model:
        flags = (
            "--app",
            "app.py",
            "--fill-model",
            model.name,
            "--triggers",
            "triggers.yaml",
            "--listen",
            "127.0.0.1:0",
        )
        try:
            [up] = services.ready(services.spawn("up", *flags, env={"PLANBUS_CONSOLE_TOKEN": token}))
            fire = [sys.executable, "-m", "planbus", "triggers", "fire", "morning"]
            run = client.run(subprocess.run(fire, capture_output=True, text=True, check=True).stdout.strip())
            await eventually(run._run.waits_for_person)
            key = (await run.status()).steps["closed"].waits_for.fact
            address = await eventually(lambda: re.search(r"http://127\.0\.0\.1:\d+", up.log.read_text()))
            url, headers = f"{address[0]}/api/v1/world/fact?key={key}", {"Authorization": f"Bearer {token}"}
            urlopen(Request(url, b'{"status": "closed"}', headers)).close()
            answer = (await run.result(30)).answer
        finally:
            services.kill_all()
    assert (len(answer["tickets"]), answer["reminder"], len(model.requests)) == (3, None, 6)
    letters = [path.read_text() for path in Path("inbox").iterdir()]
    assert [sum(letter in request.text for letter in letters) for request in model.requests] == [1] * 6


def test_its_schedule_is_every_weekday_at_eight(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLE, tmp_path / "job"))
    app, friday = load_app(str(EXAMPLE / "app.py")), "2027-01-01T07:00+01:00"
    with simulate_triggers(app, triggers="triggers.yaml", start=friday, prompts={"verdict": verdict}) as sim:
        sim.advance(3 * 86_400 + 3_660)
        assert [(run.input["trigger"]["time"][:13], run.status) for run in sim.runs] == [
            ("2027-01-01T08", "succeeded"),
            ("2027-01-04T08", "succeeded"),
        ]
