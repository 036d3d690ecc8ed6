"""A retry is a fork from where a run failed, under an id that follows from that run."""

import contextlib
from typing import Any, NamedTuple

from planbus.client.run_client import RunClient
from planbus.client.submit import submit
from planbus.common.json_values import digest
from planbus.runs.state import Run
from planbus_bus.bus import Bus
from planbus_bus.stores.run_entries import UNSUCCESSFUL
from planbus_schemas.codes import Code
from planbus_schemas.errors import BadInput
from planbus_schemas.events import PlanProposed, PlanRejected, Reconsidering
from planbus_schemas.messages import Fork, Submit
from planbus_schemas.outcomes import ForkPreview

_MAX_DEPTH = 1000
_SUFFIX = "-retry-"
# Of the 128 characters of an id, the suffix and its digest take 19.
_MAX_STEM = 109


class NotRetryable(BadInput):
    """The run is not of a kind that a retry applies to."""


class Retry(NamedTuple):
    #: The run that is retried: for a child run, its top run.
    run_id: str
    retried_as: str
    #: False if it had been retried before.
    is_new: bool
    #: These are None unless this call prepared the fork.
    submission: Submit | None = None
    preview: ForkPreview | None = None


def retry_id(run: Run) -> str:
    """It depends on the start time too, since a purged run's id may be used again."""
    stem = run.id.rpartition(_SUFFIX)[0] if run.submission.retry_of and _SUFFIX in run.id else run.id
    return f"{stem[:_MAX_STEM]}{_SUFFIX}{digest([run.id, run.started_at])[:12]}"


async def top_run_of(bus: Bus, run_id: str) -> str:
    for _ in range(_MAX_DEPTH):
        if not ((run := await bus.indexes.summaries.of(run_id)) and run.parent):
            break
        run_id = run.parent
    return run_id


async def retry(bus: Bus, run_id: str, *, dry_run: bool = False) -> Retry:
    """Idempotent. The mark is written last, so the next call completes one that was interrupted."""
    source = RunClient(bus, run_id)
    if parent := (run := await source.read()).submission.parent:
        run = await (source := RunClient(bus, await top_run_of(bus, parent.run_id))).read()
    if earlier := (await bus.indexes.retries_of([run.id])).get(run.id):
        return Retry(run.id, earlier, is_new=False)
    _check(run)
    if follow_up := await bus.indexes.follow_up_of(run.id):
        # As in a thread, a fork would not know what the later runs have done.
        raise NotRetryable(
            f'Run "{run.id}" was followed up by run "{follow_up}", which may have done its work. '
            "Go on from that run."
        )
    new = RunClient(bus, retry_id(run))
    submission = preview = None
    if not await new.exists():
        plan = await _unaccepted_plan(bus, run)
        submission, preview = await source.prepare_fork(Fork(run.id), plan, None, None)
        submission.retry_of, submission.plan_only = run.id, run.submission.plan_only
        if not dry_run:
            await submit(bus, submission, new.id)
    is_new = dry_run or await bus.indexes.mark_retried(run.id, new.id)
    return Retry(run.id, new.id, is_new, submission, preview)


def _check(run: Run) -> None:
    if run.status not in UNSUCCESSFUL:
        state = "has succeeded" if run.end else f"is {run.status}"
        raise NotRetryable(f'Run "{run.id}" {state}. Only a failed or cancelled run can be retried.')
    if thread := run.submission.thread:
        # A fork would answer nobody, and would not know what the thread's later runs have done.
        raise NotRetryable(f'Run "{run.id}" is of thread "{thread.id}". Send that thread a message instead.')
    if run.submission.dispute:
        raise NotRetryable(f'Run "{run.id}" settles a dispute. Propose a belief instead.')
    if run.end and run.end.error and run.end.error.code is Code.INVALID_SUBMISSION:
        # Its log lacks its plan, its limits and its policy.
        raise NotRetryable(f'The submission of run "{run.id}" was refused. Correct it, and submit it again.')


async def _unaccepted_plan(bus: Bus, run: Run) -> Any:
    """The plan that came with a run, if the run never accepted it. A fork by itself would drop that plan."""
    if run.version or run.planning.planned or run.history_lost:
        return None
    async with contextlib.aclosing(bus.log.read(run.id)) as records:
        async for _, record in records:
            for event in record.events if record else ():
                if isinstance(event, PlanProposed):
                    return event.plan
                if isinstance(event, PlanRejected):
                    raise NotRetryable(f'The plan of run "{run.id}" was rejected. Submit a corrected one.')
                if isinstance(event, Reconsidering):
                    return None
    raise NotRetryable(f'Run "{run.id}" ended before its plan was stored. Submit the plan again.')
