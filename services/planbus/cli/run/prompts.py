"""Asks the person at the terminal, without blocking the loop that async tools run on."""

import asyncio
import contextlib
import os
import select
import shlex
import sys
from typing import Any

from planbus.cli import output
from planbus.cli.render.questions import describe
from planbus.cli.values import answer_to, pairs, text_of
from planbus.client.run_client import RunClient
from planbus_schemas.codes import QuestionKind
from planbus_schemas.errors import BadInput, Unreachable
from planbus_schemas.outcomes import Question

_POLL_SECONDS = 0.03
_MAX_LINE_BYTES = 200_000
_VERDICTS = {"y": True, "yes": True, "n": False, "no": False}


def is_interactive() -> bool:
    if not (os.isatty(0) and os.isatty(2)):
        return False
    try:
        # A background job that reads its terminal is stopped, and with it all that it hosts.
        return os.tcgetpgrp(0) == os.getpgrp()
    except (OSError, AttributeError):
        return os.name == "posix"


def discard_typing() -> None:
    import termios

    with contextlib.suppress(termios.error):
        termios.tcflush(0, termios.TCIFLUSH)


def corrections(question: Question | None, arguments: list[str]) -> dict[str, Any]:
    """Each value is JSON where it parses. But an argument that was text stays text, as a postcode must."""
    old, values = (question and question.args) or {}, pairs("--arg", arguments)
    for key, _, text in (text_of(each).partition("=") for each in arguments):
        if isinstance(old.get(key), str) and not isinstance(values[key], str | None):
            values[key] = text
    return values


class Prompt:
    """Asks one question until an answer is accepted. The task raises EOFError if stdin ends."""

    def __init__(self, client: RunClient, question: Question) -> None:
        self._client = client
        self.question = question
        #: Whether the prompt is on the screen and waiting for input.
        self.reading = False
        self.task = asyncio.create_task(self._ask())

    async def _ask(self) -> None:
        approval = self.question.kind is QuestionKind.APPROVAL
        if approval:
            # Text typed before the arguments were shown must not count as an approval of them.
            discard_typing()
        output.note("\n" + describe(self.question))
        while True:
            line = await self._read("Approve? [yes/no] " if approval else "Answer: ")
            try:
                return await (self._approve_or_deny(line) if approval else self._answer(line))
            except (BadInput, Unreachable) as error:
                output.note(str(error))

    async def _approve_or_deny(self, line: str) -> None:
        try:
            word, *changes = shlex.split(line)
        except ValueError:
            word, changes = "", []
        approved = _VERDICTS.get(word.lower())
        if approved is None or (changes and not (approved and all("=" in each for each in changes))):
            raise BadInput("Type yes or no. To approve a corrected call, type yes KEY=VALUE.")
        args = corrections(self.question, changes)
        await self._client.approve_or_deny(self.question, approved=approved, args=args)

    async def _answer(self, line: str) -> None:
        if not line:
            raise BadInput('Type an answer, or "" for empty text.')
        await self._client.answer(self.question, answer_to(self.question, line))

    async def _read(self, prompt: str) -> str:
        output.note(prompt, end="")
        self.reading = True
        line = await read_line()
        self.reading = False
        return line


async def confirm(question: str) -> bool:
    """Anything but a yes is a no, and so is the end of the input."""
    # Text typed before the question was shown must not count as its answer.
    discard_typing()
    output.note(f"{question} [yes/no] ", end="")
    try:
        return _VERDICTS.get((await read_line()).lower(), False)
    except EOFError:
        return False


async def read_line() -> str:
    """Raises EOFError. It reads no further than the line, so the rest is there for the next call."""
    typed = bytearray()
    while not typed.endswith((b"\n", b"\r")):
        # Polled, since `loop.add_reader` would make the terminal non-blocking for every process that
        # shares it.
        if not select.select([0], [], [], 0)[0]:
            await asyncio.sleep(_POLL_SECONDS)
            continue
        try:
            more = os.read(0, 1)
        except OSError:
            more = b""
        if not more and (os.isatty(0) or not typed):
            raise EOFError
        typed += more or b"\n"
        if len(typed) > _MAX_LINE_BYTES:
            raise BadInput(f"A line of the input is over {_MAX_LINE_BYTES:,} bytes. Send less at a time.")
    return typed.decode(sys.stdin.encoding, "surrogateescape").removeprefix("\ufeff").strip()
