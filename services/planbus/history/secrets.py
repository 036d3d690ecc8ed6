"""Collects the secrets of runs from their logs and the registry, before anything of them is shown."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from planbus.history.reader import History
from planbus.plans.secrets import Mask
from planbus.runs.secrets import RunSecrets, tools_for_masking
from planbus_bus.encoding.sharing import SharedValues
from planbus_bus.stores.registry import Registry
from planbus_bus.stores.runlog import RunLog, UnreadableLog
from planbus_schemas import events as e
from planbus_schemas.messages import Submit
from planbus_schemas.tools import ToolSpec

# A secret may be marked by a tool of the run's parent, or of one of its children.
_MAX_RELATIVES = 100_000
_EVENTS_NAMING_TOOLS = (e.RunStarted, e.RunHosted, e.PlanProposed, e.PlanRejected, e.PlanAccepted, e.RunEnded)


@dataclass
class _KnownRun:
    history: History
    secrets: RunSecrets


class SecretCollector:
    """Adds the secrets of runs, and of their relatives, to one mask."""

    def __init__(self, log: RunLog, registry: Registry, mask: Mask) -> None:
        self.mask = mask
        self._log = log
        self._registry = registry
        self._runs: dict[str, _KnownRun] = {}
        self._tools: dict[str, ToolSpec] = {}
        # Tools with secrets that commands have hosted. They are in their runs' logs, not in the registry.
        self._private: dict[str, ToolSpec] = {}
        # Progress is kept here, so that a cancelled collection leaves the rest of its work to the next.
        self._unread: dict[str, None] = {}
        self._unscanned: set[str] = set()
        self._stale = False
        self._lock = asyncio.Lock()

    def memory(self) -> int:
        return sum(each.history.shared.memory for each in self._runs.values())

    async def before_showing(self, seq: int, record: e.Record) -> None:
        if (known := self._runs.get(record.run_id)) and seq <= known.history.seq:
            return
        if _may_name_tools(record):
            self._note_private(record)
            await self._refresh()
        if self._tools:
            await self._collect(record.run_id)

    async def collect(self, run_id: str) -> None:
        await self._refresh()
        await self._collect(run_id)

    def _note_private(self, record: e.Record) -> None:
        for event in record.events:
            holder = event.submission if isinstance(event, e.RunStarted) else event
            if isinstance(holder, Submit | e.RunHosted) and holder.private:
                self._private |= tools_for_masking({spec.pool: spec for spec in holder.private.specs})

    async def _refresh(self) -> None:
        await self._registry.refresh()
        self._tools = tools_for_masking(self._registry.pools) | self._private

    async def _collect(self, run_id: str) -> None:
        async with self._lock:
            self._unread[run_id] = None
            for _ in range(_MAX_RELATIVES):
                if (each := next(iter(self._unread), None)) is None:
                    break
                await self._catch_up(each)
                del self._unread[each]
            if self._stale:
                # After the logs, since a plan may name a tool that was registered a moment ago.
                await self._refresh()
                self._stale = False
            while self._unscanned:
                known = self._runs[self._unscanned.pop()]
                known.secrets.learn(known.history.run, self._tools)

    async def _catch_up(self, run_id: str) -> None:
        if (known := self._runs.get(run_id)) is None:
            known = self._runs[run_id] = _KnownRun(History(self._log, run_id), RunSecrets(self.mask))
        self._unscanned.add(run_id)
        # A caller that reads the log itself reports the damage.
        with contextlib.suppress(UnreadableLog):
            async for record in known.history.read_new():
                self._note_private(record)
                known.secrets.add_record(known.history.run, record)
                self._stale = self._stale or _may_name_tools(record)
                for event in record.events:
                    # If no known tool marks a secret, only this run's parent or source could have any.
                    wanted = self._tools or self._private or isinstance(event, e.RunStarted)
                    if wanted and (other := _relative(event)):
                        self._unread[other] = None


def _may_name_tools(record: e.Record) -> bool:
    return any(isinstance(event, _EVENTS_NAMING_TOOLS) or _relative(event) for event in record.events)


def _relative(event: e.Event) -> str | None:
    match event:
        case e.RunStarted(submission=submission) if source := submission.parent or submission.fork:
            return source.run_id
        case e.RunStarted():
            return event.submission.caused_by
        case e.Dispatched() | e.ChildHeard():
            return event.child
        case e.QuestionAsked(question=question) if question.child:
            return question.child.run_id
    return None


class SecretAwareLog(RunLog):
    """Yields no record until its secrets are in the mask, so that no reader can forget to mask them."""

    def __init__(self, log: RunLog, registry: Registry, mask: Mask) -> None:
        super().__init__(log.context)
        self._collector = SecretCollector(log, registry, mask)

    async def read(
        self, run_id: str, after: int = 0, shared: SharedValues | None = None
    ) -> AsyncGenerator[tuple[int, e.Record | None], None]:
        async for seq, record in super().read(run_id, after, shared):
            if record:
                await self._collector.before_showing(seq, record)
            yield seq, record
