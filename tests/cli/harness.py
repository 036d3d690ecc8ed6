"""Runs the real command as a subprocess, on pipes or on a pseudo-terminal."""

import contextlib
import json
import os
import re
import select
import subprocess
import sys
import termios
from pathlib import Path

from support.servers import until

COMMAND = [sys.executable, "-m", "planbus"]
APP = ["--app", str(Path(__file__).with_name("shop.py"))]


def step(id, tool, args=None, **fields):
    return {"id": id, "tool": tool, "args": args or {}, **fields}


def plan(*steps, name="plan.json"):
    """Writes a plan that answers with its last step's result, and gives the flags that name it."""
    Path(name).write_text(json.dumps({"steps": steps, "answer": f"${{{steps[-1]['id']}}}"}))
    return ["--plan", name]


def calls():
    return Path("calls").read_text().splitlines() if Path("calls").exists() else []


def planbus(*arguments, code=0, crashes=False, **env):
    done = subprocess.run(
        [*COMMAND, *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        env=os.environ | env,
        timeout=60,
    )
    assert done.returncode == code, done.stderr
    assert crashes or "Traceback" not in done.stderr
    return done


def report(*arguments, code=0):
    return json.loads(planbus(*arguments, "--json", code=code).stdout)


class Background:
    def __init__(self, arguments, log):
        self.log = log
        with log.open("w") as stderr:
            self.process = subprocess.Popen(
                [*COMMAND, *arguments], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr
            )

    def expect(self, text):
        until(lambda: text in self.log.read_text() or self.process.poll() is not None, what=text)
        assert text in self.log.read_text()
        return self

    def finish(self, code=0):
        stdout = self.process.communicate(timeout=60)[0]
        assert self.process.returncode == code, self.log.read_text()
        assert "Traceback" not in self.log.read_text()
        return stdout.decode()


class Terminal:
    def __init__(self, arguments, rows=24, **env):
        self.master, slave = os.openpty()
        termios.tcsetwinsize(slave, (rows, 100))
        inherited = {k: v for k, v in os.environ.items() if k not in ("LINES", "COLUMNS", "NO_COLOR")}
        self.process = subprocess.Popen(
            [*COMMAND, *arguments],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
            env=inherited | {"TERM": "xterm", "LC_ALL": "C.UTF-8"} | env,
        )
        os.close(slave)
        self.raw = b""
        self._seen = 0

    @property
    def text(self):
        """All that was written, without colours and cursor movements."""
        with contextlib.suppress(OSError):
            while select.select([self.master], [], [], 0)[0] and (more := os.read(self.master, 65_536)):
                self.raw += more
        return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|\r", "", self.raw.decode(errors="ignore"))

    def expect(self, text):
        """Waits for text that comes after what was last expected."""
        until(lambda: text in self.text[self._seen :] or self.process.poll() is not None, what=text)
        assert text in self.text[self._seen :]
        self._seen = self.text.index(text, self._seen) + len(text)

    def type(self, text):
        os.write(self.master, text.encode())

    def finish(self, code=0):
        until(lambda: self.text is not None and self.process.poll() is not None, what="the command to end")
        assert self.process.returncode == code, self.text
        assert "Traceback" not in self.text
        return self.text
