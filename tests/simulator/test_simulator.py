"""The simulator runs in a process of its own, since it replaces that process's clocks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from simulator.mutants import MUTANTS
from simulator.surgery import Stale, compiled, edited, instead
from simulator.themes import THEMES, seeds_of

HERE = Path(__file__).parent
SUBJECTS = "planbus_bus.subjects"

pytestmark = pytest.mark.timeout(900)


def simulator(*arguments, exits=0, **environment):
    done = subprocess.run(
        [sys.executable, HERE, *arguments], capture_output=True, text=True, env=os.environ | environment
    )
    assert (done.returncode, done.stderr) == (exits, ""), done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_invariants_hold_in_every_theme_and_a_seed_has_one_history_in_any_process():
    batch = simulator("run", f"0:{len(THEMES)}", PYTHONHASHSEED="1")
    histories = re.findall(r"seed \d+: history (\w+)", batch)
    assert len(set(histories)) == len(THEMES)
    # A batch in which nothing happened would pass too.
    for word in (
        *("kill before", "kill after", "freeze", "stall", "lose", "delay", "10071", "outcome_unknown"),
        *("withdrawing", "child_heard", "facts_seen", "step_delayed", "plan_rejected", "question_closed"),
        *("run_deleted", "book", "note", "send", "succeeded", "failed", "cancelled", "from direct calls"),
        *("spent", "put", "message_received", "wait_checked", "unwatched", "probing"),
    ):
        assert re.search(rf"[:,] {word} \d", batch), word
    again = simulator("run", "9", PYTHONHASHSEED="2")
    assert re.findall(r"seed \d+: history (\w+)", again) == [histories[9]]


@pytest.mark.slow
def test_a_removed_rule_is_caught_and_the_report_says_how_to_see_it_again():
    verdict = simulator("mutants", "--only", "send-before-append")
    (seed,) = re.findall(r"^send-before-append: seed (\d+) breaks 1: ", verdict)
    report = simulator("run", seed, "--without", "send-before-append", exits=1)
    assert re.search(rf"^Seed {seed} \(routers die\) breaks 1: ", report, re.M)
    assert re.search(r"^ +\d+\.\d{3} executor-\w +begins ", report, re.M)
    assert f"Again: python tests/simulator run {seed} --history --without send-before-append" in report


@pytest.mark.slow
def test_a_mutant_that_no_seed_catches_fails_the_command():
    verdict = simulator("mutants", "--only", "send-before-append", "--seeds", "0", exits=1)
    assert "send-before-append: NOT CAUGHT" in verdict and "Not as expected: send-before-append" in verdict


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_fits_the_code_as_it_is(name):
    mutant = MUTANTS[name]
    assert compiled(mutant.edits) and seeds_of(mutant.theme, 1)
    assert bool(mutant.breaks) != bool(mutant.covered)


def test_an_edit_reaches_imported_code_and_is_undone():
    from planbus_bus.subjects import text_of

    with edited([instead(SUBJECTS, "unquote(word)", "'other'")]):
        assert text_of("a") is None
    assert text_of("a") == "a"


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("no such text", "", "0 times"),
        ("def ", "", r"\d+ times, not once"),
        ("unquote(word)", "renamed(word)", "renamed"),
        ("unquote(word)", "unquote(word", "no longer compiles"),
        ("PARTITIONS = ", "PARTITIONS = 1 + ", "none of its functions"),
    ],
)
def test_an_edit_that_no_longer_fits_is_refused(old, new, why):
    with pytest.raises(Stale, match=f"{why}.*mutants/"):
        compiled([instead(SUBJECTS, old, new)])


def test_the_page_gives_every_mutant_with_its_rule_and_its_check():
    page = (HERE.parents[1] / "docs" / "verification.md").read_text()
    rows = re.findall(r"^\| `([\w-]+)` \| (.*) \| (.*) \|$", page, re.M)
    assert rows == [
        (name, mutant.rule, ", ".join(map(str, mutant.breaks)) or "covered")
        for name, mutant in MUTANTS.items()
    ]
