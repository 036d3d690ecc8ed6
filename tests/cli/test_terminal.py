import re
from pathlib import Path

import pytest

from cli.harness import APP, calls, plan, planbus, step
from support.servers import until

SEND = step("a", "send", {"text": "hi"})


@pytest.mark.slow
def test_the_tree_nests_steps_and_folds_items(nats, terminal):
    steps = plan(
        step("top", "tick", why="[red]first[/red]"),
        step("fan", "echo", {"value": "${item}"}, for_each=[1, "bad", 3], optional=True, after=["top"]),
        step("end", "echo", {"value": "done\x1b[2J"}, after=["fan"]),
    )
    screen = terminal("run", *APP, *steps)
    screen.expect("3/7 chewing")
    Path("go").touch()
    last = screen.finish().rpartition("succeeded ·")[2]
    assert re.search(r"✓ top +tick +\[red\]first\[/red\]\n└─ ✓ fan +echo +2/3 items, 1 failed", last)
    assert re.search(r"✗ fan\[1\] +tool_error: \[bold\]no\[/bold\] \\u001b\[2J\\u202e", last)
    assert "\n   └─ ✓ end" in last
    assert last.endswith("done\\u001b[2J\n")
    assert b"\x1b[2J" not in screen.raw


@pytest.mark.slow
def test_a_huge_plan_fits_an_ascii_screen(nats, terminal):
    chain = [step(f"s{n}", "echo", after=[f"s{n - 1}"]) for n in range(1, 10_000)]
    steps = plan(step("s0", "send", {"text": "é"}), *chain)
    screen = terminal("run", *APP, *steps, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    screen.expect("Approve? [yes/no]")
    frame = screen.text.partition("Question")[0].rpartition("waiting -")[2]
    assert len(frame.splitlines()) <= 24
    assert re.search(r"9,9\d\d more steps", frame)
    screen.type("\x04")
    assert "planbus approve" in screen.finish(3)
    assert screen.raw.isascii()


@pytest.mark.slow
def test_only_an_explicit_response_closes_a_prompt_and_tools_run_meanwhile(nats, terminal):
    long = "x" * 3000 + "\u202e"
    steps = plan(
        step("t", "tick"),
        step("a", "send", {"text": long}),
        step("b", "ask", {"kind": "integer"}, after=["a"]),
    )
    screen = terminal("run", *APP, *steps)
    for text in ("irreversible", "x" * 3000 + "\\u202e", "Approve? [yes/no]"):
        screen.expect(text)
    Path("go").touch()
    until(calls)
    for word in ("\n", "sure\n"):
        screen.type(word)
        screen.expect("Type yes or no.")
    assert calls() == ["ticked"]
    screen.type("yes\n")
    screen.expect("Answer:")
    screen.type("many\n")
    screen.expect("does not fit")
    screen.type("42\n")
    assert screen.finish().endswith("\n42\n")


@pytest.mark.slow
def test_a_prompt_goes_away_when_someone_else_answers_it(nats, terminal):
    Path("policy.yaml").write_text("{review_plan: true, rules: [{tool: send, review: allow}]}")
    steps = plan(SEND, step("b", "send", {"text": "${a}"}))
    screen = terminal("run", *APP, *steps, "--id", "r", "--policy", "policy.yaml")
    for text in ("a: irreversible call to send\n", "b: irreversible call to send (not covered", "Approve?"):
        screen.expect(text)
    planbus("approve", "r", "--by", "ada")
    screen.expect("approved by ada")
    screen.finish()
    assert calls() == ["send hi", "send sent"]
