"""Get a traveller to their destination as early as the seats, and the executor's grant, allow."""

import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from airline import Flight, create_if_new, routes, transaction

from planbus import (
    Action,
    Answer,
    App,
    GiveUp,
    Intent,
    Plan,
    PlanbusError,
    State,
    Step,
    SyncContext,
    ToolError,
    literal,
)


def database() -> Iterator[Path]:
    if not (name := os.environ.get("BOOKING_DB")):
        raise PlanbusError("Set BOOKING_DB to the path of a SQLite file. A new one gets sample flights.")
    try:
        create_if_new(Path(name))
    except sqlite3.Error as error:
        raise PlanbusError(f"BOOKING_DB is {name}: {error}. Name a new file in an existing folder.") from None
    yield Path(name)


app = App("booking", lifespan=database)


@app.tool(effect="read")
def timetable(ctx: SyncContext) -> list[Flight]:
    """The day's flights and fares. Only `hold` can tell whether one has a seat left."""
    with transaction(ctx.deps) as db:
        return [Flight(**row) for row in db.execute("SELECT * FROM flights")]


@app.tool(effect="read")
def tickets(traveller: str, ctx: SyncContext) -> dict[str, int]:
    """The flights that a traveller is booked on, each with its seat's reference."""
    with transaction(ctx.deps) as db:
        query = "SELECT flight, ref FROM seats WHERE traveller = ? AND status = 'booked'"
        return {row["flight"]: row["ref"] for row in db.execute(query, [traveller])}


@app.tool(effect="write", idempotent=True)
def hold(flight: str, traveller: str, ctx: SyncContext) -> int:
    """Keep a seat, free of charge, and return its reference."""
    with transaction(ctx.deps) as db:
        db.execute(
            """INSERT OR IGNORE INTO seats (flight, traveller, status, hold_key)
               SELECT id, ?, 'held', ? FROM flights WHERE id = ?
               AND seats > (SELECT count(*) FROM seats WHERE flight = id AND status IN ('held', 'booked'))""",
            [traveller, ctx.idempotency_key, flight],
        )
        seat = db.execute("SELECT ref FROM seats WHERE hold_key = ?", [ctx.idempotency_key]).fetchone()
        if seat is None:
            raise ToolError(f"{flight} is sold out")
        return int(seat["ref"])


@app.tool(effect="write", idempotent=True)
def release(seat: int, ctx: SyncContext) -> None:
    """Give up a held seat. A booked one stays as it is."""
    with transaction(ctx.deps) as db:
        db.execute("UPDATE seats SET status = 'released' WHERE ref = ? AND status = 'held'", [seat])


def find_payment(ctx: SyncContext) -> int:
    """If an executor dies during `book`, this tells whether it paid, so that no person has to."""
    with transaction(ctx.deps) as db:
        payment = db.execute("SELECT usd FROM payments WHERE key = ?", [ctx.idempotency_key]).fetchone()
    if payment is None:
        raise ToolError("nothing was paid")
    return int(payment["usd"])


@app.tool(effect="irreversible", requires=["hold"], settle=find_payment)
def book(seats: list[int], usd: int, ctx: SyncContext) -> int:
    """Pay for held seats, all or none. `usd` must be their fare, so a bound on it bounds what is paid."""
    with transaction(ctx.deps) as db:
        fare = 0
        for seat in seats:
            query = "SELECT usd FROM seats JOIN flights ON flight = id WHERE ref = ? AND status = 'held'"
            if (held := db.execute(query, [seat]).fetchone()) is None:
                raise ToolError(f"seat {seat} is not held")
            db.execute("UPDATE seats SET status = 'booked' WHERE ref = ?", [seat])
            fare += held["usd"]
        if fare != usd:
            raise ToolError(f"the fare is ${fare}, not ${usd}")
        db.execute("INSERT INTO payments VALUES (?, ?)", [ctx.idempotency_key, usd])
        return usd


@app.tool(effect="irreversible", idempotent=True)
def cancel(seat: int, ctx: SyncContext) -> None:
    """Cancel a booked seat. Someone else may take it at once."""
    with transaction(ctx.deps) as db:
        if not db.execute("UPDATE seats SET status = 'cancelled' WHERE ref = ?", [seat]).rowcount:
            raise ToolError(f"there is no seat {seat}")


@app.planner
def plan(state: State) -> Intent:
    """Offer the best route that needs no step which has failed. A step's id says what it does."""
    if missing := [name for name in ("traveller", "from", "to") if name not in state.input]:
        return GiveUp(f"Give {', '.join(missing)}, each with --input NAME=VALUE.")
    traveller, origin, destination = (str(state.input[name]) for name in ("traveller", "from", "to"))
    if state.reason == "start":
        whose = literal({"traveller": traveller})
        return Plan(steps=[Step("timetable", "timetable"), Step("tickets", "tickets", whose)])
    if state.reason == "rejected" or not {"timetable", "tickets"} <= state.results.keys():
        return GiveUp("; ".join(trigger.message for trigger in state.triggers))

    cancelled = [flight for flight in state.results["tickets"] if f"cancel_{flight}" in state.results]
    owned = {flight: seat for flight, seat in state.results["tickets"].items() if flight not in cancelled}
    setbacks = [f"{step}: {failure.message}" for step, failure in state.failures.items()]
    setbacks += [f"the ticket for {flight} was cancelled" for flight in cancelled]
    for legs in routes([Flight(**row) for row in state.results["timetable"]], origin, destination):
        steps = steps_for(legs, traveller, owned)
        if any(step.id in state.failures for step in steps):
            continue
        # Seats that were held for routes since given up.
        spare = {step for step in state.results if step.startswith("hold_")} - {step.id for step in steps}
        steps = [step for step in steps if step.id not in state.results] or [
            Step(f"release_{step}", "release", {"seat": state.results[step]}, why="no longer needed")
            for step in sorted(spare)
            if f"release_{step}" not in state.results | state.failures
        ]
        if steps:
            return Plan(steps=steps)
        flights = [flight.id for flight in legs]
        paid = sum(usd for step, usd in state.results.items() if step.startswith("book_"))
        text = f"{traveller} flies {', '.join(flights)}, lands at {legs[-1].arrives}, and paid ${paid} more."
        return Answer({"text": "\n- ".join([text, *setbacks]), "flights": flights, "usd": paid})
    return GiveUp("; ".join([f"there is no way from {origin} to {destination}", *setbacks]))


def steps_for(legs: list[Flight], traveller: str, owned: dict[str, int]) -> list[Step]:
    """Hold the new seats, cancel the tickets that they replace, and only then pay."""
    new = [flight for flight in legs if flight.id not in owned]
    if not new:
        return []
    holds = [
        Step(
            id=f"hold_{flight.id}",
            tool="hold",
            args=literal({"flight": flight.id, "traveller": traveller}),
            undo=Action(tool="release", args={"seat": f"${{hold_{flight.id}}}"}),
            why=f"{flight.origin} {flight.departs} to {flight.destination} {flight.arrives}",
        )
        for flight in new
    ]
    cancels = [
        Step(f"cancel_{flight}", "cancel", {"seat": seat}, "not on the route", [step.id for step in holds])
        for flight, seat in owned.items()
        if flight not in [leg.id for leg in legs]
    ]
    payment = Step(
        id="_".join(["book", *(flight.id for flight in legs)]),
        tool="book",
        args={"seats": [f"${{{step.id}}}" for step in holds], "usd": sum(flight.usd for flight in new)},
        after=[step.id for step in cancels],
    )
    return [*holds, *cancels, payment]
