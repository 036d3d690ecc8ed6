"""The airline's database and timetable. Nothing here knows of planbus."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from pydantic import BaseModel

CHANGE_MINUTES = 45
MAX_LEGS = 3


class Flight(BaseModel):
    id: str
    origin: str
    destination: str
    departs: str
    arrives: str
    usd: int


@contextmanager
def transaction(path: Path) -> Iterator[sqlite3.Connection]:
    """Takes the write lock first, so that two callers cannot both get the last seat."""
    with closing(sqlite3.connect(path, timeout=30)) as db, db:
        db.row_factory = sqlite3.Row
        db.execute("BEGIN IMMEDIATE")
        yield db


def create_if_new(path: Path) -> None:
    with transaction(path) as db:
        if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
            # Not executescript, which would commit and let go of the lock.
            for statement in Path(__file__).with_name("airline.sql").read_text().split(";"):
                db.execute(statement)


def routes(flights: list[Flight], origin: str, destination: str) -> list[list[Flight]]:
    """Every way to get there: the earliest arrival first, and then the lowest fare."""
    found, partial = [], [[flight] for flight in flights if flight.origin == origin]
    for _ in range(MAX_LEGS):
        found += [legs for legs in partial if legs[-1].destination == destination]
        partial = [
            [*legs, flight]
            for legs in partial
            for flight in flights
            if legs[-1].destination == flight.origin != destination
            and _minutes(flight.departs) >= _minutes(legs[-1].arrives) + CHANGE_MINUTES
        ]
    return sorted(found, key=lambda legs: (legs[-1].arrives, sum(flight.usd for flight in legs)))


def _minutes(time: str) -> int:
    return int(time[:2]) * 60 + int(time[3:])
