"""Finds the runs that have not ended, without going over all those that have."""

from planbus_bus.bus import Bus
from planbus_bus.subjects import text_of

# Each area, the subjects in it, and which of their tokens names the run. The inbox is read both first and
# last, since a run may move between it and the others meanwhile.
_INBOX = "inbox", "part.>", -1
_PLACES = _INBOX, ("timer", "timer.>", 4), ("question", "question.>", 3), _INBOX


def may_list_live_runs(bus: Bus) -> bool:
    streams = (bus.subjects.stream(area) for area, _, _ in _PLACES)
    return all(bus.connection.may_publish(f"$JS.API.STREAM.INFO.{stream}") for stream in streams)


async def live_run_ids(bus: Bus) -> list[str]:
    """A live run has a timer, an open question or a message in the inbox. One with no log is left out."""
    candidates: set[str | None] = set()
    for area, tail, at in _PLACES:
        subjects = await bus.js.count_by_subject(bus.subjects.stream(area), f"{bus.subjects.root}.{tail}")
        tokens = (subject.split(".") for subject in subjects)
        candidates |= {text_of(each[at]) for each in tokens if at < len(each)}
    heads = await bus.log.heads(sorted(filter(None, candidates)))
    return [run_id for run_id, head in heads.items() if not head.status.ended]
