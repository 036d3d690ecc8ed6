"""One seed from start to end: a storm of faults, a rest, a restart of everything, and the last answers."""

import asyncio
import gc
import logging
import random
import traceback
import zlib
from collections import Counter

import msgspec

import planbus
from planbus_schemas.errors import BadInput, PlanbusError
from simulator.chats import Chats
from simulator.faults import Faults
from simulator.fleet import NAMESPACE, URL, Fleet
from simulator.ledger import Ledger
from simulator.loop import Kernel, Process
from simulator.model.server import Server
from simulator.patches import simulated
from simulator.pauses import Pauses
from simulator.person import NAME, Person, insist
from simulator.quotas import Quotas
from simulator.referee import Referee
from simulator.scripts import APP, script_of
from simulator.themes import theme_of
from simulator.tools import PAIR, TALLIES
from simulator.triggers import Triggers
from simulator.wakeups import Wakeups

#: With no fault and no progress for this long, a run hangs. The watchdog's half minute is no excuse.
PATIENCE_SECONDS = 22
#: A client that has missed the broadcast of an outcome looks at the log this often.
_POLL_SECONDS = 30
_MAX_SECONDS = 600
_QUEUES = ("INBOX", "CALL", "TIMER", "WORLD", "CLAIM")


class Simulation(logging.Handler):
    def __init__(self, seed):
        super().__init__(logging.WARNING)
        self.seed, self.theme = seed, theme_of(seed)
        self.kernel = Kernel()
        self.history = []
        #: The first invariant to break, and how.
        self.breach = None
        self.over = False
        self.traffic = 0
        chance = self._chance("server")
        self.server = Server(
            self.kernel, chance, clustered=chance.random() < 0.5, window=chance.choice(self.theme.windows)
        )
        self.ledger = Ledger(self.note)
        self.referee = Referee(self.kernel, self.ledger, self.fail)
        self.quotas = Quotas(self.server, self.fail)
        self.pauses = Pauses(seed, self.theme, self.fail)
        self.ledger.watchers.append(self.pauses.on_start)
        self.referee.spending.shared = next(
            (each["usd"] for each in self.theme.policy.get("budgets", ())), None
        )
        self.referee.chats = Chats(seed, self.theme, self.referee)
        self.referee.triggers = Triggers(seed, self.theme, self.referee)
        self.referee.wakeups = Wakeups(self.referee, self.server)
        scripts = [script_of(f"{seed}-r{number}") for number in range(self.theme.runs)]
        own = [script.name for script in scripts if script.app == APP and self.theme.private]
        self.private_run = self.referee.private_run = next(iter(own), None)
        self.server.on_stored, self.server.on_finished = self._on_stored, self.referee.on_finished
        self.kernel.on_error = self._on_error

    def _chance(self, part):
        return random.Random(f"{self.seed} {part}")

    def note(self, who, what):
        if not self.over:
            self.history.append((self.kernel.now, who, what))

    def fail(self, invariant, text):
        if not self.over:
            self.note("referee", f"BREACH of {invariant}: {text}")
            self.breach, self.over = (invariant, text), True

    def emit(self, record):
        who, error = getattr(self.kernel.current, "name", ""), record.exc_info and record.exc_info[1]
        self.note(who, f"logs: {record.getMessage()}")
        if error and (record.levelno >= logging.ERROR or not isinstance(error, PlanbusError)):
            self._on_error(self.kernel.current, {"exception": error})

    def _on_error(self, process, context):
        error = context.get("exception")
        # A task whose failure nobody looks at is reported whenever it is collected, which no seed decides.
        if error and not (
            "never retrieved" in context.get("message", "") and isinstance(error, PlanbusError)
        ):
            self.fail("crash", "".join(traceback.format_exception(error)))

    def _on_stored(self, message):
        self.traffic = zlib.crc32(f"{message.subject} {message.at}".encode() + message.data, self.traffic)
        words = message.subject.split(".")
        if words[2] == "part":
            envelope = msgspec.json.decode(message.data)
            self.note("inbox", f"{envelope['run_id']}: {envelope['payload']['kind']} {envelope['id']}")
        elif words[2:4] == ["claim", "call"]:
            self.note("claims", f"{words[-1]}: {message.data.decode()}")
        self.referee.on_stored(message)
        self.quotas.on_stored(message)
        self.pauses.on_stored(message)

    def run(self):
        logger = logging.getLogger("planbus")
        logger.addHandler(self)
        gc.disable()
        try:
            with simulated(self.kernel, self.server, self.seed):
                self.fleet = Fleet(
                    self.kernel, self._chance("fleet"), self.theme, self.ledger, self.private_run
                )
                self.faults = Faults(
                    self.kernel, self._chance("faults"), self.theme, self.server, self.fleet, self.note
                )
                self.ledger.watchers += [self.referee.on_start, self.faults.on_start]
                story = Process(self.kernel, NAME, NAME).create_task(self._story())
                story.add_done_callback(lambda _: story.cancelled() or story.result())
                self.kernel.at(_MAX_SECONDS, self.fail, 11, "the runs go on and on")
                self.kernel.run(until=lambda: self.over)
        finally:
            self.over = True
            gc.enable()
            logger.removeHandler(self)
        return self

    async def _story(self):
        await self._until(lambda: self.fleet.whole)
        async with planbus.connect(URL, namespace=NAMESPACE, author=NAME) as client:
            self.person = person = Person(client, self.ledger, self.seed, self.theme)
            if command := self.fleet.command:
                person.private[command.run_id] = msgspec.structs.replace(command.hosted, id=command.host_id)
            self.referee.on_look, self.referee.wakeups.writer = person.notice_look, person.writer
            self.referee.troubled = lambda: set(self.faults.dealt) - {"mute"}
            await self.referee.triggers.lead_in()
            self.faults.begin()
            person.begin(self.referee.chats, self.referee.triggers)
            for errand in self.pauses.errands(client, insist):
                person.errand(errand)
            await self._rest()
            if self._unfinished() or person.parked:
                self.faults.calm()
                self._restart_everything()
                await self._until(lambda: self.fleet.whole)
                person.back.set()
                await self._rest()
            self.faults.calm()
            versions = {key: await insist(client.world.history, key) for key in (*TALLIES, *PAIR)}
            reports = {name: await self._report(client, name) for name in self.ledger.accepted}
            self.referee.at_the_end(reports, versions)
            if "retention" in self.theme.policy:
                await self._see_them_forgotten()
            self.over = True

    async def _report(self, client, name):
        try:
            return await insist(client.run(name).status)
        except BadInput:
            if not self.referee.book(name).deleted:
                raise

    def _restart_everything(self):
        self.note("everything", "FAULT restart")
        for process in self.fleet.processes.values():
            self.fleet.kill(process)
        self.server.restart(1)

    async def _see_them_forgotten(self):
        # A run is kept for its retention, and its tombstone for as long again.
        seconds = 2 * self.theme.policy["retention"] + self.theme.policy["queue_seconds"]
        self.faults.begin(seconds)
        give_up = self.kernel.now + 2 * seconds + PATIENCE_SECONDS
        await self._until(lambda: not self._remains() or self.kernel.now > give_up)
        if left := self._remains():
            self.fail(11, f"retention leaves these behind: {', '.join(left)}")

    def _remains(self):
        subjects = [subject for stream in self.server.streams.values() for subject in stream.by_subject]
        return [
            subject for subject in subjects if not self.referee.books.keys().isdisjoint(subject.split("."))
        ]

    async def _until(self, condition):
        while not condition():
            await asyncio.sleep(0.25)

    def _unfinished(self):
        names = [script.name for script in self.person.scripts if script.name not in self.ledger.outcomes]
        names += [f"the run of {name} for {what}" for name, what in self.referee.triggers.owed]
        return sorted({*names, *(name for name, book in self.referee.books.items() if not book.end)})

    def _stuck(self):
        """The runs that are not over, and whose family waits for no question or key left for later."""
        books = self.referee.books
        parked = [] if self.person.back.is_set() else self.person.parked
        waiting = {books[q.run_id].trace_id for q in parked if q.id in books[q.run_id].questions}
        if not self.person.back.is_set():
            waiting |= {book.trace_id for name, book in books.items() if self.referee.wakeups.is_parked(name)}
        return [name for name in self._unfinished() if self.referee.book(name).trace_id not in waiting]

    def _under_way(self):
        streams = [stream for name, stream in self.server.streams.items() if name.endswith(_QUEUES)]
        consumers = [consumer for stream in streams for consumer in stream.consumers.values()]
        queued = [each.name for each in consumers if each.pending or each.fresh]
        return queued + [start.work for start in self.ledger.at_work()]

    async def _rest(self):
        """Waits until all that is left is parked, and then has the referee look."""
        quiet, began = 0, self.kernel.now
        while quiet < 3:
            await asyncio.sleep(0.25)
            stuck, under_way = self._stuck(), self._under_way()
            busy = stuck or under_way or self.person.errands or self.faults.felt or not self.fleet.whole
            quiet = 0 if busy else quiet + 1
            untold = stuck and all(self.referee.book(name).end for name in stuck)
            still = self.kernel.now - max(self.referee.moved_at, self.faults.struck_at, began)
            if busy and still > PATIENCE_SECONDS + (_POLL_SECONDS if untold else 0):
                if stuck or not under_way:
                    self.fail(2, f"these runs hang: {', '.join(stuck) or 'one that a message should start'}")
                self.fail(8, f"every run is over or waits, and these are still held: {', '.join(under_way)}")
        self.referee.at_rest()

    def lines(self):
        for at, who, what in self.history:
            yield f"{at:8.3f} {who:<11} {_record_text(*what) if who == 'log' else what}"

    def digest(self):
        return f"{zlib.crc32(''.join(self.lines()).encode(), self.traffic):08x}"

    def tally(self):
        """What this seed exercised."""
        records = [what[1] for _, who, what in self.history if who == "log"]
        events = [event for record in records for event in record.events]
        return Counter(
            [
                *(f"fault {fault}" for fault in self.faults.dealt),
                *(f"event {event.__struct_config__.tag}" for event in events),
                *(f"record from {'the inbox' if record.stored_at else 'direct calls'}" for record in records),
                *(f"tool {start.tool}" for start in self.ledger.starts),
                *(f"run {book.end.status}" for book in self.referee.books.values() if book.end),
                *(f"refusal {code}" for code in self.server.refusals.elements()),
            ]
        )


def _record_text(seq, record):
    def brief(event):
        words = [getattr(event, name, None) for name in ("step", "call", "calls", "why", "how", "status")]
        failure = getattr(event, "failure", None) or getattr(event, "error", None)
        question = getattr(event, "question", None)
        words += [failure and failure.code, getattr(question, "id", question)]
        return " ".join(map(str, filter(None, [event.__struct_config__.tag, *words])))

    return f"{record.run_id} #{seq} by {record.router}: {'; '.join(map(brief, record.events))}"
