"""`chat`: a thread on a terminal."""

import asyncio
import secrets
from collections import deque
from contextlib import aclosing, nullcontext

import msgspec

from planbus.app.registration import HostedRun
from planbus.cli import output
from planbus.cli.app_options import check_models
from planbus.cli.logs import start_logging
from planbus.cli.render.questions import describe, instructions
from planbus.cli.run import private
from planbus.cli.run.options import RunOptions
from planbus.cli.run.planners import require_planner
from planbus.cli.run.prompts import is_interactive, read_line
from planbus.cli.serve.process import cancelled_by_signals, hosted
from planbus.cli.values import answer_to, principal_of, text_of
from planbus.client.run_client import RunClient
from planbus.client.stream import Chunk, RunStream
from planbus.client.threads import SEND_SECONDS, ThreadClient, make_post
from planbus.hosting.roles import Roles
from planbus.runs.private import thread_host_id
from planbus_bus.bus import Bus
from planbus_schemas.codes import QuestionKind
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Post, Submit
from planbus_schemas.names import checked
from planbus_schemas.outcomes import Question

_RECALLED = 10
_POLL_SECONDS = 0.05
_COMMANDS = "/approve and /deny respond to an approval, /cancel stops the run, and Ctrl-D leaves."


def chat(options: RunOptions, thread: str | None, principal: list[str]) -> int:
    output.reserve_stdout()
    start_logging(verbose=options.verbose)
    thread = f"chat-{secrets.token_hex(4)}" if thread is None else checked("thread id", text_of(thread))
    entries, policy, roles = principal_of(principal), options.policy(), options.roles()
    app = roles.app if roles else None
    check_models(app)
    post = make_post(options.app.to or (app.name if app else "default"), entries)
    post.policy = None if policy is None else policy.as_data()
    if roles and app:
        roles.policy = policy
        roles.command = HostedRun(thread, thread_host_id(thread), shares_planner=app.planner is None)
        post.grant = roles.grant.as_data() if roles.grant and app.name == post.app else None

    async def main(bus: Bus) -> int:
        outline = private.outline(app) if app else None
        await options.governing_policy(bus, Submit(app=post.app, policy=post.policy, private=outline))
        await require_planner(bus, options, post.app, app)
        try:
            with cancelled_by_signals() as signals:
                async with hosted(roles, options.server) if roles else nullcontext():
                    return await _Chat(bus, options, thread, _with_host(post, roles)).talk()
            return 128 + signals[0]
        finally:
            if await bus.threads.last(thread) if bus.connected else False:
                flags = {"to": options.app.to, "policy": options.policy_file, "grant": options.grant_file}
                again = options.server.command(
                    "chat", thread=thread, **options.app.flags(), **flags, principal=principal
                )
                output.note(f"To go on: {again}")

    return options.server.execute(main)


def _with_host(post: Post, roles: Roles | None) -> Post:
    return msgspec.structs.replace(post, private=roles.command.hosted) if roles and roles.command else post


class _Chat:
    """At a terminal a line is sent at once. From a pipe, it waits until the run has ended or needs it."""

    def __init__(self, bus: Bus, options: RunOptions, thread: str, post: Post) -> None:
        self._bus, self._options = bus, options
        self._thread = ThreadClient(bus, thread, post)
        self._interactive, self._streams = is_interactive(), output.stdout_is_terminal()
        self._run: RunClient | None = None
        self._printing: asyncio.Task[None] | None = None
        #: The questions that have been shown and are open, other than the planner's own.
        self._questions: deque[Question] = deque()
        self._shown: set[str] = set()
        self._text, self._failed, self._has_input = "", False, False

    async def talk(self) -> int:
        earlier = await self._thread.messages()
        if self._interactive:
            output.note(f"Thread {self._thread.id}. {_COMMANDS}")
            for message in earlier[-_RECALLED:]:
                output.note(f"{'> ' * (message.role == 'user')}{message.content}")
        if (last := await self._bus.threads.last(self._thread.id)) and not last.final:
            await self._follow(RunClient(self._bus, last.run_id))
        try:
            while (line := await self._next_line()) is not None:
                try:
                    await self._handle(text_of(line))
                except (BadInput, TimeoutError) as error:
                    output.note(str(error))
                    self._failed = True
            await self._until_idle()
            return self._exit_code()
        finally:
            if self._printing:
                self._printing.cancel()
                await asyncio.wait([self._printing])
            if self._streams:
                self._end_line()

    async def _next_line(self) -> str | None:
        if not self._interactive:
            await self._until_idle()
        elif not self._live:
            self._prompt()
        try:
            return await read_line()
        except EOFError:
            return None

    @property
    def _live(self) -> bool:
        if self._printing and self._printing.done():
            self._printing.result()
        return bool(self._printing and not self._printing.done())

    async def _until_idle(self) -> None:
        while self._live and self._run:
            if await self._run.waits_for_person() and self._run.last_read.questions.keys() <= self._shown:
                return
            await asyncio.sleep(_POLL_SECONDS)

    def _exit_code(self) -> int:
        if not (self._live and self._run):
            return int(self._failed)
        output.note(f"\nRun {self._run.id} waits for a person.")
        if self._questions:
            output.note("\n" + instructions(self._options.server, list(self._questions)))
        return 3

    async def _handle(self, line: str) -> None:
        self._has_input = True
        asked = self._questions[0] if self._questions and self._live else None
        if line in ("/approve", "/deny"):
            if not (self._run and asked and asked.kind is QuestionKind.APPROVAL):
                raise BadInput("Nothing waits for an approval.")
            await self._run.approve_or_deny(asked, approved=line == "/approve")
        elif line == "/cancel":
            if not (self._run and self._live):
                raise BadInput("No run is live.")
            await self._run.cancel()
        elif line.startswith("/") and line[1:].isalpha():
            raise BadInput(f"There is no command {line}. {_COMMANDS}")
        elif line and self._run and asked and asked.kind is not QuestionKind.APPROVAL:
            await self._run.answer(asked, answer_to(asked, line))
        elif line:
            await self._follow(await self._thread.send(line, None, SEND_SECONDS))

    async def _follow(self, run: RunClient) -> None:
        if self._run and self._run.id == run.id:
            return
        if self._printing:
            await self._printing
        self._run, self._shown = run, set()
        self._printing = asyncio.create_task(self._print(run))

    async def _print(self, run: RunClient) -> None:
        async with aclosing(RunStream(run).chunks()) as chunks:
            async for chunk in chunks:
                await self._show(run, chunk)
        said = bool(self._text)
        self._end_line()
        self._questions.clear()
        end = (await run.read()).end
        assert end
        if end.error:
            self._failed = True
            output.note(f"Run {run.id} ended with {end.error.code}. `planbus explain {run.id}` says why.")
        elif not said:
            output.emit(output.as_json(end.answer), styled=True)
        self._prompt()

    async def _show(self, run: RunClient, chunk: Chunk) -> None:
        if chunk.kind == "text":
            self._text += chunk.text
            if self._streams:
                output.emit(chunk.text, end="")
        elif chunk.kind == "reset":
            if self._streams:
                self._end_line()
            self._text = ""
        elif chunk.event and chunk.event.kind == "question_closed":
            self._questions = deque(it for it in self._questions if it.id != chunk.event.data["question"])
        elif chunk.event and chunk.event.kind == "continued" and not self._streams:
            # A run that an earlier command began is replayed from its start.
            if self._has_input and (reply := chunk.event.data.get("reply")):
                output.emit(reply)
        elif question := chunk.question:
            await self._ask(run, question)
            self._shown.add(question.id)

    async def _ask(self, run: RunClient, question: Question) -> None:
        if self._streams:
            self._end_line()
        if question.kind is QuestionKind.CLARIFICATION and question.step is None:
            output.emit(question.text)
        elif question.kind is QuestionKind.APPROVAL and self._options.yes:
            await run.approve_or_deny(question, approved=True, reason="--yes")
            return
        else:
            self._questions.append(question)
            output.note(describe(question))
            if question.kind is QuestionKind.APPROVAL:
                output.note("Type /approve, /deny, or a message.")
        self._prompt()

    def _end_line(self) -> None:
        if self._text:
            output.emit("" if self._streams else self._text)
        self._text = ""

    def _prompt(self) -> None:
        if self._interactive:
            output.note("> ", end="")
