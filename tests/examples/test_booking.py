"""The booking example through the real command, checked against its database."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from manual.pages import snippets

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "booking"
BIN = Path(sys.executable).parent
TRIP = ["Get Ada to Oslo", "--input", "traveller=Ada", "--input", "from=LIS", "--input", "to=OSL"]


@pytest.fixture
def db(tmp_path):
    with closing(sqlite3.connect(tmp_path / "airline.db", isolation_level=None)) as db:
        db.executescript((EXAMPLE / "airline.sql").read_text())
        yield db


@pytest.fixture
def run(nats, db, tmp_path):
    def run(*options, maximum=400, also="", policy=True, app=EXAMPLE / "app.py"):
        grant = (EXAMPLE / "grant.yaml").read_text().replace("maximum: 400", f"maximum: {maximum}")
        (tmp_path / "grant.yaml").write_text(grant + also)
        command = [BIN / "planbus", "run", "--app", app, "--grant", tmp_path / "grant.yaml"]
        done = subprocess.run(
            [*command, *(["--policy", EXAMPLE / "policy.yaml"] if policy else []), "--json", *options],
            env=os.environ | {"BOOKING_DB": str(tmp_path / "airline.db")},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    return run


def seats(db):
    return dict(db.execute("SELECT flight, status FROM seats WHERE traveller = 'Ada'"))


def payments(db):
    return [usd for (usd,) in db.execute("SELECT usd FROM payments")]


def failures(report):
    return {
        name: step["error"]["code"] for name, step in report["steps"].items() if step["status"] == "failed"
    }


def plan_file(folder, *steps):
    (folder / "plan.json").write_text(json.dumps({"steps": steps, "answer": "done"}))
    return folder / "plan.json"


def test_the_readme_finds_another_way_when_cancel_is_not_granted(tmp_path):
    script = "".join(snippets("examples/booking/README.md", "sh"))
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "TMPDIR": str(tmp_path)}
    done = subprocess.run(
        ["bash", "-ec", script], cwd=ROOT, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Ada flies PB100, PB220, PB410" in done.stdout
    assert "PB210 is sold out" in done.stdout
    assert "not_granted" in done.stderr
    with closing(sqlite3.connect(next(tmp_path.glob("*/airline.db")))) as db:
        assert seats(db) == {"PB100": "booked", "PB300": "released", "PB220": "booked", "PB410": "booked"}
        assert payments(db) == [230]


def test_a_cancel_that_is_not_granted_leaves_the_database_untouched(run, db, tmp_path):
    before = list(db.iterdump())
    report = run("--plan", plan_file(tmp_path, {"id": "drop", "tool": "cancel", "args": {"seat": 1}}))
    assert failures(report) == {"drop": "not_granted"}
    assert list(db.iterdump()) == before


def test_with_cancel_granted_she_is_rebooked_on_the_direct_flight(run, db):
    report = run(*TRIP, also="  cancel: {}\n")
    assert failures(report) == {"hold_PB210": "tool_error"}
    assert seats(db) == {"PB100": "cancelled", "PB300": "booked"}
    assert payments(db) == [report["answer"]["usd"]] == [390]


def test_a_fare_over_the_grants_bound_is_not_paid(run, db):
    report = run(*TRIP, maximum=200)
    assert failures(report) == {
        "hold_PB210": "tool_error",
        "cancel_PB100": "not_granted",
        "book_PB100_PB220_PB410": "not_granted",
    }
    assert report["answer"]["flights"] == ["PB100", "PB290"]
    assert payments(db) == [140]
    assert "held" not in seats(db).values()


def test_giving_up_undoes_every_hold(run, db):
    assert run(*TRIP, maximum=100)["error"]["code"] == "gave_up"
    assert seats(db) == {"PB100": "booked"} | dict.fromkeys(["PB300", "PB220", "PB410", "PB290"], "released")
    assert payments(db) == []


def test_with_a_seat_free_the_first_route_stands_and_only_policy_spares_a_person(run, db):
    db.execute("UPDATE seats SET status = 'cancelled' WHERE traveller = 'Grace'")
    report = run(*TRIP, policy=False)
    assert [(q["kind"], q["step"]) for q in report["questions"]] == [("approval", "book_PB100_PB210")]
    assert payments(db) == []


def test_a_plan_that_pays_without_a_hold_is_rejected(run, tmp_path):
    pay = {"id": "pay", "tool": "book", "args": {"seats": [1], "usd": 180}}
    error = run("--plan", plan_file(tmp_path, pay))["error"]
    assert error["code"] == "invalid_plan"
    assert 'only run after a step of "hold"' in error["message"]


CRASHING_APP = """
import sys
from contextlib import contextmanager
sys.path.insert(0, {example!r})
import airline

transaction, crashes = airline.transaction, [OSError("connection lost")]

@contextmanager
def crash_at_the_first_payment(path):
    with transaction(path) as db:
        yield db
        paying = db.execute("SELECT 1 FROM payments").fetchone()
        if paying and crashes and not {committed}:
            raise crashes.pop()
    if paying and crashes:
        raise crashes.pop()

airline.transaction = crash_at_the_first_payment
from app import app
"""


@pytest.mark.parametrize("committed", [True, False])
def test_a_crash_while_paying_is_settled_with_one_payment_and_no_person(run, db, tmp_path, committed):
    app = tmp_path / "crashing.py"
    app.write_text(CRASHING_APP.format(example=str(EXAMPLE), committed=committed))
    report = run(*TRIP, app=app)
    assert report["status"] == "succeeded"
    assert report["steps"]["book_PB100_PB220_PB410"]["attempts"] == (1 if committed else 2)
    assert payments(db) == [230]
