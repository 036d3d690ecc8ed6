"""How a trigger's state changes. Each function returns the next state, which the caller stores or drops."""

from collections.abc import Sequence

from msgspec.structs import replace

from planbus.triggers.firings import on_time
from planbus.triggers.schedule import next_time, schedule_of
from planbus_bus.access.rights import includes
from planbus_schemas.codes import RunStatus
from planbus_schemas.triggers import Fired, Firing, RunTrigger, Skipped, Source, TriggerState

#: A trigger that no app declares keeps its place for this long, so that a rollback loses nothing.
RETIRED_SECONDS = 3600
MAX_CAUGHT_UP = 100
#: A time that no router has seen for longer than this was missed.
LATE_SECONDS = 60
_KEPT_SKIPS = 10
_HOUR = 3600


def is_set_up(trigger: RunTrigger, state: TriggerState | None) -> bool:
    """Whether the state follows this declaration. Nothing fires until it does."""
    if state is None or state.source != trigger.source or state.problem or state.retired_at is not None:
        return False
    return state.restored_from is None or state.restored_through is not None


def set_up(state: TriggerState, source: Source, stream: str, end: int, now: float) -> TriggerState:
    """Follow a declaration. `end` is where its source has got to, and `stream` holds its messages."""
    before = state.source
    if before is None or (before.kind, state.stream) != (source.kind, stream):
        if before == source:
            state = skipped(state, Skipped(now, "Its stream was replaced, with any messages not yet read."))
        state = replace(state, stream=stream, position=end, restored_from=None, restored_through=None)
    elif before.cron and before != source:
        # The new schedule's past times were never due. But a time that both have must survive the change.
        owed = schedule_of(before).latest(state.position, end, 1)
        state = replace(state, position=owed[0] - 1 if owed else max(state.position, end))
    if (
        before
        and before.subject
        and state.position < end
        and not includes(source.subject or "", before.subject)
    ):
        state = skipped(
            state, Skipped(now, f"Its subject changed. Any unread messages on {before.subject} are lost.")
        )
    if state.restored_from is not None and state.restored_through is None:
        state = replace(state, restored_through=end)
    return replace(state, source=source, refused=None, problem=None, retired_at=None)


def undeclared(state: TriggerState, now: float) -> TriggerState | None:
    """None once it is to be forgotten."""
    since = now if state.retired_at is None else state.retired_at
    if state.source is None or now >= since + RETIRED_SECONDS:
        return None
    return replace(state, retired_at=since, refused=None, problem=None)


def skipped(state: TriggerState, *skips: Skipped) -> TriggerState:
    return replace(state, skips=[*state.skips, *skips][-_KEPT_SKIPS:])


def is_at_work(status: RunStatus) -> bool:
    return not status.ended and status is not RunStatus.WAITING


def is_due(source: Source, state: TriggerState, now: float) -> bool:
    return (at := next_time(source, state.position)) is not None and at <= now


def last_runs(state: TriggerState) -> list[str]:
    """The runs that a time may overlap."""
    runs = state.scheduled, state.last.run_id if state.last else None
    return list(dict.fromkeys(filter(None, runs)))


def after_times(trigger: RunTrigger, state: TriggerState, now: float, *, at_work: str | None) -> TriggerState:
    """Decide on the times that have come. `at_work` is one of its `last_runs` that is at work, if any.

    The decision depends on the moment, so its firings are `pending`: stored first, and then submitted.
    """
    schedule, most = schedule_of(trigger.source), MAX_CAUGHT_UP if trigger.catch_up == "all" else 1
    if not (times := schedule.latest(state.position, int(now), most + 1)):
        return state
    wanted = [at for at in times[-most:] if trigger.catch_up != "none" or now - at <= LATE_SECONDS]
    if missed := times[: len(times) - len(wanted)]:
        span = _span(trigger.source, state.position, missed[-1])
        state = skipped(state, Skipped(now, f"{span} passed while nothing could fire."))
    if wanted and at_work and trigger.overlap == "skip":
        reason = f"{schedule.local(wanted[-1])} came while run {at_work} was at work."
        state, wanted = skipped(state, Skipped(now, reason)), []
    firings = [on_time(trigger, at) for at in wanted]
    if firings:
        state = replace(state, last=Fired(now, firings[-1].run_id), scheduled=firings[-1].run_id)
    return replace(state, pending=[*state.pending, *firings], position=times[-1])


def after_reading(
    state: TriggerState, position: int, outcomes: Sequence[Firing | Skipped], now: float
) -> TriggerState:
    """Facts and messages mean the same to every router, so these firings have been submitted already."""
    fired = [Fired(now, each.run_id) for each in outcomes if isinstance(each, Firing)]
    state = skipped(state, *(each for each in outcomes if isinstance(each, Skipped)))
    return replace(state, position=max(position, state.position), last=fired[-1] if fired else state.last)


def counted(trigger: RunTrigger, state: TriggerState, outcomes: Sequence[object], now: float) -> TriggerState:
    """Pauses a trigger that fires too often. A chain's length bounds no fan-out, and no loop of messages."""
    if not (fired := sum(isinstance(each, Firing) for each in outcomes)):
        return state
    if now >= state.hour_began + _HOUR:
        state = replace(state, hour_began=now, fired_in_hour=0)
    if (count := state.fired_in_hour + fired) < trigger.max_per_hour:
        return replace(state, fired_in_hour=count)
    return replace(
        state, hour_began=0.0, fired_in_hour=0, paused_by=f"max_per_hour ({trigger.max_per_hour:,})"
    )


def resumed(state: TriggerState, now: float, discard_to: int | None) -> TriggerState:
    """Times that fell in the pause are skipped. Facts and messages have waited, unless they are discarded."""
    if state.paused_by is None:
        return state
    state, source = replace(state, paused_by=None), state.source
    if source and source.cron and (passed := schedule_of(source).latest(state.position, int(now), 1)):
        reason = f"{_span(source, state.position, passed[0])} passed while it was paused."
        return replace(skipped(state, Skipped(now, reason)), position=passed[0])
    if source and not source.cron and discard_to is not None and discard_to > state.position:
        reason = "What came while it was paused was discarded."
        return replace(skipped(state, Skipped(now, reason)), position=discard_to)
    return state


def _span(source: Source, after: int, last: int) -> str:
    first, local = next_time(source, after) or last, schedule_of(source).local
    return local(last) if first == last else f"The times from {local(first)} to {local(last)}"
