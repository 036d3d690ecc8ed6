"""What a time, a fact or a message means for a trigger: a firing, a recorded skip, or nothing."""

import json
from datetime import UTC, datetime
from typing import Any

from planbus.common.documents import unique_keys
from planbus.common.json_values import check_json, digest
from planbus.common.jsonschema.tighten import tight_fits
from planbus.common.jsonschema.validate import Undecidable
from planbus.common.key_patterns import matches
from planbus.common.text import preview
from planbus.runs.world_keys import may_use
from planbus.triggers.chains import MAX_CHAIN, depth_of, trace_id_for
from planbus.triggers.schedule import schedule_of
from planbus_schemas.errors import BadInput
from planbus_schemas.facts import Fact
from planbus_schemas.messages import Envelope, Submit, wrap
from planbus_schemas.plans import Limits
from planbus_schemas.triggers import Firing, RunTrigger, Skipped, TriggerState

#: The key of a run's input that says what fired.
CAUSE = "trigger"
CAUSE_FIELDS = {
    "cron": ("name", "time"),
    "fact": ("name", "key", "value", "version", "revision"),
    "subject": ("name", "subject", "data"),
}
MAX_MESSAGE_BYTES = 1 << 20
_ROUTER = "router"


def time_cause(trigger: RunTrigger, at: float) -> dict[str, Any]:
    return {"name": trigger.name, "time": schedule_of(trigger.source).local(at)}


def fact_cause(trigger: RunTrigger, fact: Fact) -> dict[str, Any]:
    return {"name": trigger.name} | {field: getattr(fact, field) for field in CAUSE_FIELDS["fact"][1:]}


def message_cause(trigger: RunTrigger, subject: str, data: Any) -> dict[str, Any]:
    return {"name": trigger.name, "subject": subject, "data": data}


def on_time(trigger: RunTrigger, at: int) -> Firing:
    name = f"{trigger.key}@{datetime.fromtimestamp(at, UTC):%Y%m%dT%H%MZ}"
    return Firing(run_id=name, cause=time_cause(trigger, at), position=at)


def by_hand(trigger: RunTrigger, cause: dict[str, Any], token: str, writer: str | None) -> Firing:
    return Firing(run_id=f"{trigger.key}@hand-{token}", cause=cause, writer=writer)


def concerns(trigger: RunTrigger, fact: Fact) -> bool:
    """It needs no value. A belief that leaves a dispute open has not changed the key."""
    is_news = not fact.deleted and (fact.settled or not fact.disputed)
    is_watched = fact.scope is None and matches(trigger.source.fact or "", fact.key)
    # The value becomes the run's input, so the run must be one that may read it.
    return is_news and is_watched and may_use(trigger.world, fact.key)


def on_fact(trigger: RunTrigger, fact: Fact, now: float) -> Firing | Skipped | None:
    """For a fact that `concerns` the trigger."""
    what = f"Version {fact.version} of {preview(fact.key)}"
    try:
        if trigger.when is not None and not tight_fits(trigger.when, fact.value):
            return None
    except Undecidable as why:
        return Skipped(now, f"{what} cannot be checked against `when`: {why}.", fact.key)
    if (depth := depth_of(fact.trace_id)) >= MAX_CHAIN:
        writer = f"run {preview(fact.run_id)}" if fact.run_id else "a run"
        return Skipped(
            now, f"{what} is from {writer}, which ends a chain of {depth} triggered runs.", fact.key
        )
    name = f"{trigger.key}@r{fact.revision}"
    cause = fact_cause(trigger, fact)
    return Firing(run_id=name, cause=cause, position=fact.revision, depth=depth, writer=fact.run_id)


def on_message(
    trigger: RunTrigger, stream: str, seq: int, subject: str, body: bytes, now: float
) -> Firing | Skipped | None:
    """Its data is JSON where the body is strictly that, and else text."""
    what = f"A message on {preview(subject)}"
    if len(body) > MAX_MESSAGE_BYTES:
        return Skipped(now, f"{what} has {len(body):,} bytes, and the most is {MAX_MESSAGE_BYTES:,}.")
    try:
        data, is_json = _parsed(body.decode("utf-8-sig"))
        if trigger.when is not None and not tight_fits(trigger.when, data):
            # `when` is a filter, but text that it turns away is more likely broken JSON.
            return None if is_json else Skipped(now, f"{what} is not JSON, and as text does not fit `when`.")
    except UnicodeDecodeError:
        return Skipped(now, f"{what} is not UTF-8.")
    except Undecidable as why:
        return Skipped(now, f"{what} cannot be checked against `when`: {why}.")
    name = f"{trigger.key}@m{f'{digest(stream)[:5]}-' if stream else ''}{seq}"
    return Firing(run_id=name, cause=message_cause(trigger, subject, data), position=seq)


def _parsed(text: str) -> tuple[Any, bool]:
    try:
        value = json.loads(text, object_pairs_hook=unique_keys)
    except (BadInput, ValueError, RecursionError):
        return text, False
    return (text, False) if check_json(value, nesting=Limits().nesting) else (value, True)


def envelope_of(trigger: RunTrigger, state: TriggerState, firing: Firing) -> Envelope:
    """The same on every router. What fired is only ever input, which nothing reads as a reference."""
    through = state.restored_through
    may_have_run = through is not None and firing.position is not None and firing.position <= through
    submission = Submit(
        app=trigger.app,
        goal=trigger.goal,
        plan=trigger.plan,
        input=trigger.input | {CAUSE: firing.cause},
        principal=trigger.principal,
        limits=trigger.limits,
        world=trigger.world,
        restored_from=state.restored_from if may_have_run else None,
        caused_by=firing.writer,
    )
    name = f"{firing.run_id}-{state.nonce}"
    trace_id = trace_id_for(name, firing.depth + 1)
    return wrap(submission, id=name, sender=_ROUTER, to=_ROUTER, trace_id=trace_id, run_id=firing.run_id)


def trigger_of(run_id: str, trace_id: str, submission: Submit) -> str | None:
    """The name of the trigger that started a run. Its copies, forks and children may have the same input."""
    cause = submission.input.get(CAUSE)
    name = cause.get("name") if isinstance(cause, dict) else None
    is_firing = run_id.startswith(f"{submission.app}:{name}@") and depth_of(trace_id)
    return name if is_firing and not (submission.fork or submission.parent) else None
