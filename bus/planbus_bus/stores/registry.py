"""The registry: descriptions of tools and planners, which outlive the processes that serve them."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping

import msgspec

from planbus_bus.access.roles import TRIGGERS_KEY, WORLD_OWNER
from planbus_bus.encoding import codec
from planbus_bus.encoding.codec import MalformedMessage, UnsupportedVersion
from planbus_bus.stores.component import Component, Context
from planbus_bus.subjects import token
from planbus_bus.transport.api import Stored
from planbus_bus.transport.jetstream import Outgoing
from planbus_schemas.errors import BadInput, PlanbusError
from planbus_schemas.facts import Declaration
from planbus_schemas.names import checked
from planbus_schemas.stored import Pause, PolicyVersion, Registration
from planbus_schemas.tools import LONGEST_TIMEOUT, ToolSpec
from planbus_schemas.triggers import RunTrigger

PAUSES_KEY = "@paused"
_POLICY = "@policy"
_WORLD = f"{WORLD_OWNER}:"
_MAX_SPEC_BYTES = 256 << 10
# Thousands of writes at once would time out, and be stored twice.
_WRITES_AT_ONCE = 128
_MAX_TRIES = 100
_MAX_PAUSES, _MAX_RESUMED = 200, 100


def policy_key(app: str | None) -> str:
    return _POLICY if app is None else f"{_POLICY}:{app}"


def _policy_entry(app: str | None, version: PolicyVersion) -> Registration:
    return Registration(1, policy_key(app), **msgspec.structs.asdict(version))


def _is_policy(key: str) -> bool:
    return key.partition(":")[0] == _POLICY


def open_entry(stored: Stored) -> Registration:
    """An entry must match its subject, so that permissions can restrict a writer to its own pools."""
    if type(version := codec.peek_fields(stored.data).get("v")) is int and version > 1:
        raise UnsupportedVersion(f"it has version {version}, and this planbus reads up to 1. Upgrade planbus")
    try:
        entry = msgspec.json.decode(stored.data, type=Registration)
        if tool := entry.tool:
            checked("app name", tool.app)
            checked("tool name", tool.name.removeprefix("@"))
        for trigger in entry.triggers:
            checked("app name", trigger.app)
            checked("trigger name", trigger.name)
    except (*codec.DECODE_ERRORS, BadInput) as error:
        raise MalformedMessage(f"it is not an entry of the registry: {error}") from None
    about = _WORLD + entry.declaration.pattern if entry.declaration else tool.pool if tool else entry.key
    entry.key = entry.key or about
    if entry.key != about or stored.subject.split(".")[3:] != [token(about)]:
        raise MalformedMessage(f"it is about {about!r:.200}, which is not what its subject or its key names")
    if len(stored.data) > _MAX_SPEC_BYTES:
        raise MalformedMessage(f"it is over {_MAX_SPEC_BYTES} bytes")
    if tool and not 0 < tool.timeout <= LONGEST_TIMEOUT:
        raise MalformedMessage("its timeout is not a number of seconds, up to a week")
    if any(TRIGGERS_KEY + trigger.app != about for trigger in entry.triggers):
        raise MalformedMessage("it has a trigger of another app")
    if _is_policy(about) and entry.policy is None and not entry.version:
        raise MalformedMessage("it has no policy")
    codec.check_depth(stored.data)
    return entry


class Registry(Component):
    area = "registry"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._seq = 0
        self._created: str | None = None
        self._lock = asyncio.Lock()
        self._reads_begun = self._reads_done = 0
        self._own_entries: dict[str, Registration] = {}
        # By subject, the bytes of its last valid entry.
        self._last_valid: dict[str, bytes] = {}
        #: By pool. Planners and checks are here too, as `app:@planner` and `app:@check`.
        self.pools: dict[str, ToolSpec] = {}
        #: The planners and checks that are to be sent the state, each with the patterns of its facts.
        self.needs_state: dict[str, list[str]] = {}
        #: Raises BadInput for an entry that the bus itself cannot check.
        self.validate: Callable[[Registration], object] = lambda _: None
        #: By the pattern of world keys that each is about.
        self.declarations: dict[str, Declaration] = {}
        #: By pool, the release of the app that registered it, if the entry names one.
        self.releases: dict[str, str] = {}
        #: By app. The namespace's is under None.
        self.policies: dict[str | None, PolicyVersion] = {}
        #: By app, and then by name.
        self.triggers: dict[str, dict[str, RunTrigger]] = {}
        #: By name, including the latest that have ended. None if nothing was ever paused.
        self.pauses: dict[str, Pause] | None = None
        # By subject, the sequence of its last message, valid or not.
        self._last: dict[str, int] = {}

    def tools(self) -> dict[str, ToolSpec]:
        """`pools` without the planners and checks."""
        return {pool: spec for pool, spec in self.pools.items() if ":@" not in pool}

    async def refresh(self) -> None:
        """Catch up with all that was registered before this call. Callers that overlap share a read."""
        needed = self._reads_begun + 1
        async with self._lock:
            if self._reads_done >= needed:
                return
            self._reads_begun += 1
            self._created = self._created or (await self._js.api(f"STREAM.INFO.{self._stream}"))["created"]
            overwritten: dict[str, Stored] = {}
            async for stored in self._js.read(self._stream, self._subjects.under("registry"), self._seq):
                self._seq = self._last[stored.subject] = stored.seq
                try:
                    self.validate(entry := open_entry(stored))
                except (MalformedMessage, UnsupportedVersion, BadInput) as error:
                    self._dead_letters.skip(stored, str(error))
                    # A policy that this planbus cannot parse may be a newer one's, and is left in place.
                    if stored.subject in self._last_valid and isinstance(error, MalformedMessage):
                        overwritten[stored.subject] = stored
                    continue
                overwritten.pop(stored.subject, None)
                self._last_valid[stored.subject] = stored.data
                self.needs_state.pop(entry.key, None)
                self.releases.pop(entry.key, None)
                if _is_policy(entry.key):
                    version = msgspec.convert(entry, PolicyVersion, from_attributes=True)
                    self.policies[entry.key.partition(":")[2] or None] = version
                    if entry.key in self._own_entries:
                        # `recover` must store the latest version, even if another process set it.
                        self._own_entries[entry.key] = entry
                elif entry.key == PAUSES_KEY:
                    self.pauses = {pause.name: pause for pause in entry.pauses}
                elif entry.key.startswith(TRIGGERS_KEY):
                    self.triggers[entry.key.removeprefix(TRIGGERS_KEY)] = {t.name: t for t in entry.triggers}
                elif entry.declaration:
                    self.declarations[entry.declaration.pattern] = entry.declaration
                elif entry.key.startswith(_WORLD):
                    self.declarations.pop(entry.key.removeprefix(_WORLD), None)
                elif entry.tool:
                    self.pools[entry.key] = entry.tool
                    if entry.release:
                        self.releases[entry.key] = entry.release
                    if entry.tool.name.startswith("@") and not entry.reads_log:
                        self.needs_state[entry.key] = entry.facts
                else:
                    self.pools.pop(entry.key, None)
            for subject, malformed in overwritten.items():
                # Store the entry again, or more malformed messages would push it out of the history.
                await self._js.swap_nowait(subject, self._last_valid[subject], malformed.seq)
            self._reads_done = self._reads_begun

    def may_register(self, pool: str) -> bool:
        return self._connection.may_publish(self._subjects.of("registry", pool))

    async def register(self, specs: Iterable[ToolSpec], release: str = "") -> None:
        await self.refresh()
        entries = {
            s.pool: Registration(1, s.pool, s, reads_log=s.name.startswith("@"), release=release)
            for s in specs
        }
        await self._write([entry for entry in entries.values() if self._differs(entry)])
        self._own_entries |= entries

    def _differs(self, entry: Registration) -> bool:
        stored = self.pools.get(entry.key), self.releases.get(entry.key, "")
        return stored != (entry.tool, entry.release) or entry.key in self.needs_state

    async def unregister(self, pools: Iterable[str]) -> None:
        await self._write([Registration(1, pool) for pool in pools])

    async def declare(self, declaration: Declaration) -> None:
        """An empty declaration removes the pattern's earlier one."""
        await self.refresh()
        empty = declaration.is_empty
        entry = Registration(1, _WORLD + declaration.pattern, declaration=None if empty else declaration)
        if self.declarations.get(declaration.pattern) != entry.declaration:
            await self._write([entry])
        self._own_entries[entry.key] = entry

    async def require_policy_rights(self, app: str | None) -> None:
        await self._connection.require(self._subjects.of("registry", policy_key(app)))

    def policy_position(self, app: str | None) -> int:
        """The sequence of a policy's subject at the last refresh, for `swap_policy`."""
        return self._last.get(self._subjects.of("registry", policy_key(app)), 0)

    async def swap_policy(self, app: str | None, version: PolicyVersion, position: int) -> None:
        """Stores nothing if another writer came first. Refresh to find out."""
        message = self._message(_policy_entry(app, version))
        await self._js.swap(message.subject, message.data, position)

    def remember_policy(self, app: str | None) -> None:
        """Have `recover` store this policy again."""
        entry = _policy_entry(app, self.policies[app])
        self._own_entries[entry.key] = entry

    def all_triggers(self) -> dict[str, RunTrigger]:
        """By `APP:NAME`."""
        return {each.key: each for of_app in self.triggers.values() for each in of_app.values()}

    def may_declare_triggers(self, app: str) -> bool:
        return self.may_register(TRIGGERS_KEY + app)

    async def require_trigger_rights(self, app: str) -> None:
        await self._connection.require(self._subjects.of("registry", TRIGGERS_KEY + app))

    async def change_triggers(self, app: str, changes: Mapping[str, RunTrigger | None]) -> None:
        """Declare these by name, or with None withdraw them. The app's other triggers stay."""
        for _ in range(_MAX_TRIES):
            await self.refresh()
            before = self.triggers.get(app, {})
            after = {name: each for name, each in {**before, **changes}.items() if each}
            # As JSON, where `true` is not 1.
            if msgspec.json.encode(after) == msgspec.json.encode(before):
                return
            subject, data, _ = self._message(Registration(1, TRIGGERS_KEY + app, triggers=[*after.values()]))
            if await self._js.swap(subject, data, self._last.get(subject, 0)):
                return await self.refresh()
        raise PlanbusError(f'The triggers of "{app}" were changed by others {_MAX_TRIES} times. Try again.')

    def _pauses_of(self, queue: str) -> list[Pause]:
        """A command's private queue runs that command's own code, and is never paused."""
        if not self.pauses or "#" in queue:
            return []
        return [self.pauses[name] for name in (f"{queue.partition(':')[0]}:*", queue) if name in self.pauses]

    def pause_of(self, queue: str) -> Pause | None:
        """The pause that stops a queue now: its app's, or else its own."""
        return next((pause for pause in self._pauses_of(queue) if pause.resumed_at is None), None)

    def paused_at(self, queue: str) -> float:
        """The last time at which a queue was paused, or 0."""
        return max((pause.resumed_at or time.time() for pause in self._pauses_of(queue)), default=0.0)

    async def change_pause(self, name: str, pause: Pause | None) -> Pause | None:
        """Begin a pause, or with None end it. Returns the one that was in force before."""
        await self._connection.require(self._subjects.of("registry", PAUSES_KEY))
        for _ in range(_MAX_TRIES):
            await self.refresh()
            pauses = dict(self.pauses or {})
            before = found if (found := pauses.pop(name, None)) and found.resumed_at is None else None
            if bool(before) == bool(pause):
                return before
            if changed := msgspec.structs.replace(before, resumed_at=time.time()) if before else pause:
                pauses[name] = changed
            current = [each for each in pauses.values() if each.resumed_at is None]
            if pause and len(current) > _MAX_PAUSES:
                raise BadInput(
                    f"{_MAX_PAUSES} tools and apps are paused, which is the most. Pause whole apps."
                )
            ended = [
                Pause(name=p.name, at=p.at, resumed_at=p.resumed_at) for p in pauses.values() if p.resumed_at
            ]
            entry = Registration(1, PAUSES_KEY, pauses=[*ended[-_MAX_RESUMED:], *current])
            subject, data, _ = self._message(entry)
            if await self._js.swap(subject, data, self._last.get(subject, 0)):
                await self.refresh()
                return before
        raise PlanbusError(f"The pauses were changed by others {_MAX_TRIES} times. Try again.")

    async def recover(self) -> None:
        """After an outage: if the server has come back with an empty store, register again."""
        if (await self._js.api(f"STREAM.INFO.{self._stream}"))["created"] == self._created:
            return
        async with self._lock:
            self._seq, self._created = 0, None
            for table in self.pools, self.needs_state, self.releases, self.declarations, self.triggers:
                table.clear()
            self._last_valid, self._last, self.pauses = {}, {}, None
        await self._write(list(self._own_entries.values()))
        await self.refresh()

    def _message(self, entry: Registration) -> Outgoing:
        if len(data := msgspec.json.encode(entry)) > _MAX_SPEC_BYTES:
            raise BadInput(f'The description of "{entry.key}" is over {_MAX_SPEC_BYTES} bytes. Shorten it.')
        return Outgoing(self._subjects.of("registry", entry.key), data)

    async def _write(self, entries: list[Registration]) -> None:
        messages = [self._message(entry) for entry in entries]
        for start in range(0, len(messages), _WRITES_AT_ONCE):
            await self._js.store_all(messages[start : start + _WRITES_AT_ONCE])
        self._own_entries |= {entry.key: entry for entry in entries}
