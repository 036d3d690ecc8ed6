"""`RunHandle`: the public interface to one run."""

from collections.abc import AsyncGenerator, Mapping
from typing import Any

from planbus.client.retries import retry
from planbus.client.run_client import RunClient
from planbus.client.stream import Chunk, RunStream
from planbus.client.submit import submit
from planbus.world.world import World
from planbus.world.writer import Author
from planbus_schemas import messages as m
from planbus_schemas.outcomes import ForkPreview, Outcome, Question, Report
from planbus_schemas.plans import Plan


class RunHandle:
    def __init__(self, run: RunClient, author: Author) -> None:
        self._run, self._bus, self._author = run, run.bus, author
        self.id = run.id
        #: The keys that belong to this run alone.
        self.world = World(run.bus.facts, author, run.id)

    def __repr__(self) -> str:
        return f"<run {self.id}>"

    @property
    def trace_id(self) -> str | None:
        """Known once the run has been submitted or read through this handle."""
        return self._run.trace_id

    async def status(self) -> Report:
        return await self._run.status()

    async def result(self, timeout: float | None = None) -> Outcome:
        """Wait for the run to end, through questions and restarts. Raises TimeoutError after `timeout`."""
        return await self._run.result(timeout)

    def stream(self) -> AsyncGenerator[Chunk, None]:
        """The reply as it is written, from its start, with progress, questions and events, until the end."""
        return RunStream(self._run).chunks()

    async def approve(
        self,
        question: Question | str | None = None,
        *,
        by: str | None = None,
        reason: str = "",
        args: Mapping[str, Any] | None = None,
    ) -> None:
        """`question` may be left out if only one approval is pending. `by` defaults to the user's name.

        Entries of `args` replace the call's arguments of the same names.
        """
        await self._run.approve_or_deny(question, approved=True, by=by, reason=reason, args=args)

    async def deny(
        self, question: Question | str | None = None, *, by: str | None = None, reason: str = ""
    ) -> None:
        await self._run.approve_or_deny(question, approved=False, by=by, reason=reason)

    async def answer(self, question: Question | str, value: Any, *, by: str | None = None) -> None:
        await self._run.answer(question, value, by=by)

    async def cancel(self, *, by: str | None = None, reason: str = "") -> None:
        """Returns once the request is stored. A run that has ended stays as it is."""
        await self._run.cancel(by=by, reason=reason)

    async def delete(self, *, by: str | None = None) -> None:
        """Have a router remove an ended run, its children and their own keys. Returns once that is stored."""
        await self._run.delete(by=by)

    async def fork(
        self,
        *,
        before: str | None = None,
        version: int | None = None,
        plan: Plan | Mapping[str, Any] | None = None,
        input: Mapping[str, Any] | None = None,
        limits: Mapping[str, float] | None = None,
        run_id: str | None = None,
    ) -> "RunHandle":
        """Start a new run that reuses this one's results. A side effect that it repeats needs an approval.

        The step `before`, and all that depends on it, runs again. With `version`, the fork starts where this
        run accepted that version of its plan. Entries of `input` and `limits` replace those of the same name.
        """
        submission, _ = await self._run.prepare_fork(m.Fork(self.id, before, version), plan, input, limits)
        return RunHandle(await submit(self._bus, submission, run_id), self._author)

    async def retry(self) -> "RunHandle":
        """Fork a failed or cancelled run from where it stopped. A second call gives the same retry."""
        made = await retry(self._bus, self.id)
        return RunHandle(RunClient(self._bus, made.retried_as), self._author)

    async def preview_fork(
        self,
        *,
        before: str | None = None,
        version: int | None = None,
        plan: Plan | Mapping[str, Any] | None = None,
        input: Mapping[str, Any] | None = None,
    ) -> ForkPreview:
        """What `fork` would reuse, run and repeat. Nothing starts."""
        return (await self._run.prepare_fork(m.Fork(self.id, before, version), plan, input, None))[1]
