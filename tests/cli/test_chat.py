"""`planbus chat`, on pipes and on a terminal."""

import re
import subprocess

import pytest

from cli.harness import COMMAND, planbus
from support import chat_app

CHAT = ["chat", "--app", chat_app.__file__]


def piped(data, *flags, code=0):
    done = subprocess.run([*COMMAND, *CHAT, *flags], input=data, capture_output=True, timeout=60)
    assert done.returncode == code and b"Traceback" not in done.stderr, done.stderr.decode()
    return done.stdout.decode().splitlines(), done.stderr.decode()


@pytest.mark.slow
def test_a_pipe_gets_only_the_replies_and_a_later_command_goes_on_with_the_thread(nats):
    script = "\ufeffHé\r\n\r\nspell abc\rask\n17\npay 17\nwait\npay 18".encode()
    replies, notes = piped(script, "--thread", "t", code=3)
    assert replies == ["You said: Hé", "abc", "Which order?", "You said: ask | 17", "Still waiting."]
    assert "planbus chat --thread t" in notes and "planbus approve" in notes
    run_id = re.search(r"planbus approve '?([^' ]+)", notes)[1]
    assert all("in thread t" in planbus(verb, run_id).stdout for verb in ("show", "explain"))
    assert piped(b"/approve\n", "--thread", "t")[0] == ["Paid 18."]
    assert "no tool" in (listed := planbus("tools")).stdout.lower() + listed.stderr.lower()


@pytest.mark.slow
def test_a_bad_line_or_a_failed_run_is_reported_and_the_chat_goes_on(nats):
    replies, notes = piped(b"\xff\n/aprove\n/approve\nfail\npay 1\n", "--yes", code=1)
    assert replies == ["Sorry.", "Paid 1."]
    assert all(
        each in notes for each in ("not valid UTF-8", "no command /aprove", "Nothing waits", "gave_up")
    )


def test_at_a_terminal_yes_is_only_a_message(nats, terminal):
    screen = terminal(*CHAT)
    screen.expect("> ")
    screen.type("pay 17\n")
    screen.expect("Type /approve")
    screen.type("wait yes\n")
    screen.expect("Still waiting.")
    screen.type("pay 18\n")
    screen.expect('{"order": 18}')
    screen.type("/approve\n")
    screen.expect("Paid 18.")
    screen.type("\x04")
    assert "Paid 17" not in screen.finish()
