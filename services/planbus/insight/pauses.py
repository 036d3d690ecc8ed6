"""Whether a run waits for a tool or an app that is paused. No log says so, only the registry."""

import shlex
from collections.abc import Callable, Iterator

from planbus.insight.critical_path import Family
from planbus.insight.findings import Finding, brief
from planbus.insight.formatting import format_duration
from planbus.insight.spans import Party
from planbus.runs.fills import Fill
from planbus.runs.private import queue_of
from planbus.runs.state import Run
from planbus_schemas.stored import Pause

PAUSED = "paused"
#: Gives the pause that stops a queue now, if one does.
PauseOf = Callable[[str], Pause | None]


def no_pause(_: str) -> None:
    return None


def waiting_for_pause(family: Family, run_id: str, now: float, pause_of: PauseOf) -> Finding | None:
    """Of the run itself, or else of a descendant that it waits for."""
    run = family[run_id].run
    for pool, step, sent_at in () if run.end else _requests(run):
        if pause := pause_of(queue_of(run.submission.private, pool)):
            what = f'the app "{pause.name[:-2]}"' if pause.name.endswith("*") else f'the tool "{pause.name}"'
            why = f": {brief(pause.reason)}" if pause.reason else ""
            evidence = [f"{brief(pause.by)} paused it {format_duration(max(now - pause.at, 0))} ago{why}."]
            if sent_at < pause.at:
                evidence.append("The request is older than the pause. If it had started, it will finish.")
            return Finding(
                layer=Party.PERSON,
                cause=PAUSED,
                summary=f"It waits for {what}, which is paused.",
                evidence=evidence,
                advice=f"`planbus resume {shlex.quote(pause.name)}` lets it go on.",
                run_id=run_id,
                step=step,
            )
    children = (waiting_for_pause(family, child, now, pause_of) for child in run.awaited if child in family)
    return next(filter(None, children), None)


def _requests(run: Run) -> Iterator[tuple[str, str | None, float]]:
    """The pool, the step and the time of each open request."""
    for sent in reversed(run.calls.in_flight.values()):
        if not (sent.call.child or sent.started):
            yield sent.call.pool, sent.task.key, sent.at
    for fill in run.waits.of(Fill).values():
        yield fill.event.pool, fill.task.key, fill.at
    if consult := run.planning.consult:
        yield consult.pool, None, run.planning.consulted_at
