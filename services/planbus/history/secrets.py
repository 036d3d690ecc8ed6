"""Reads the secrets of runs from their logs and from the registry, for whoever is about to show them."""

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
_MOST_RELATIVES = 100_000
_NAME_TOOLS = (e.RunStarted, e.RunHosted, e.PlanProposed, e.PlanRejected, e.PlanAccepted, e.RunEnded)


@dataclass
class _Studied:
    history: History
    secrets: RunSecrets


class SecretCollector:
    """Adds to one mask the secrets of each run that it studies."""

    def __init__(self, log: RunLog, registry: Registry, mask: Mask) -> None:
        self.mask = mask
        self._log = log
        self._registry = registry
        self._runs: dict[str, _Studied] = {}
        self._tools: dict[str, ToolSpec] = {}
        # The marked tools that commands have hosted, which are in their runs' logs and not in the registry.
        self._private: dict[str, ToolSpec] = {}
        # Kept here, so that a study that is cancelled leaves the rest of its work to the next.
        self._unread: dict[str, None] = {}
        self._unlearnt: set[str] = set()
        self._stale = False
        self._lock = asyncio.Lock()

    def memory(self) -> int:
        return sum(each.history.shared.memory for each in self._runs.values())

    async def before_showing(self, seq: int, record: e.Record) -> None:
        if (studied := self._runs.get(record.run_id)) and seq <= studied.history.seq:
            return
        if _may_name_tools(record):
            self._note_private(record)
            await self._refresh()
        if self._tools:
            await self._study(record.run_id)

    async def collect(self, run_id: str) -> None:
        await self._refresh()
        await self._study(run_id)

    def _note_private(self, record: e.Record) -> None:
        for event in record.events:
            holder = event.submission if isinstance(event, e.RunStarted) else event
            if isinstance(holder, Submit | e.RunHosted) and holder.private:
                self._private |= tools_for_masking({spec.pool: spec for spec in holder.private.specs})

    async def _refresh(self) -> None:
        await self._registry.refresh()
        self._tools = tools_for_masking(self._registry.pools) | self._private

    async def _study(self, run_id: str) -> None:
        async with self._lock:
            self._unread[run_id] = None
            for _ in range(_MOST_RELATIVES):
                if (each := next(iter(self._unread), None)) is None:
                    break
                await self._catch_up(each)
                del self._unread[each]
            if self._stale:
                # After the logs, since a plan may name a tool that was registered a moment ago.
                await self._refresh()
                self._stale = False
            while self._unlearnt:
                studied = self._runs[self._unlearnt.pop()]
                studied.secrets.learn(studied.history.run, self._tools)

    async def _catch_up(self, run_id: str) -> None:
        if (studied := self._runs.get(run_id)) is None:
            studied = self._runs[run_id] = _Studied(History(self._log, run_id), RunSecrets(self.mask))
        self._unlearnt.add(run_id)
        # Whoever reads that log for itself reports the damage.
        with contextlib.suppress(UnreadableLog):
            async for record in studied.history.read_new():
                self._note_private(record)
                studied.secrets.add_record(studied.history.run, record)
                self._stale = self._stale or _may_name_tools(record)
                for event in record.events:
                    # With no marks in sight, only the run that this one comes from could have any.
                    wanted = self._tools or self._private or isinstance(event, e.RunStarted)
                    if wanted and (other := _relative(event)):
                        self._unread[other] = None


def _may_name_tools(record: e.Record) -> bool:
    return any(isinstance(event, _NAME_TOOLS) or _relative(event) for event in record.events)


def _relative(event: e.Event) -> str | None:
    match event:
        case e.RunStarted(submission=submission) if source := submission.parent or submission.fork:
            return source.run_id
        case e.Dispatched() | e.ChildHeard():
            return event.child
        case e.QuestionAsked(question=question) if question.child:
            return question.child.run_id
    return None


class SecretAwareLog(RunLog):
    """A log that yields no record until its secrets are in the mask, so that no reader can forget them."""

    def __init__(self, log: RunLog, finder: SecretCollector) -> None:
        vars(self).update(vars(log))
        self.finder = finder

    async def read(
        self, run_id: str, after: int = 0, shared: SharedValues | None = None
    ) -> AsyncGenerator[tuple[int, e.Record | None], None]:
        async for seq, record in super().read(run_id, after, shared):
            if record:
                await self.finder.before_showing(seq, record)
            yield seq, record
