"""Builds the submission of a fork from its source's log, with the checks that the router will make."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from planbus.client.submission import make_submission
from planbus.plans.parse import parse_plan
from planbus.runs.forks.cut import cut, source_of
from planbus.runs.forks.preview import preview_of
from planbus_schemas.codes import RunStatus
from planbus_schemas.errors import BadInput
from planbus_schemas.events import Record
from planbus_schemas.messages import Fork, Submit
from planbus_schemas.outcomes import ForkPreview, SideEffect
from planbus_schemas.plans import ANY_SIZE, Plan


def make_fork(
    records: Sequence[Record],
    fork: Fork,
    plan: Plan | Mapping[str, Any] | None,
    input: Mapping[str, Any] | None,
    limits: Mapping[str, float] | None,
    others: Sequence[SideEffect] = (),
) -> tuple[Submit, ForkPreview]:
    """Entries of `input` and `limits` replace the source's entries of the same name."""
    if not isinstance(fork.before, str | None) or type(fork.version) not in (int, type(None)):
        raise BadInput("`before` is the id of a step, and `version` is the number of a version of the plan.")
    source = source_of(fork.run_id, records)
    old = source.submission
    given = make_submission("a fork", plan, input, old.app, None, limits, None)
    submission = msgspec.structs.replace(
        old,
        plan=given.plan,
        input=old.input | given.input,
        limits=old.limits | given.limits,
        # A child run's grant is about the app of its first ancestor, and a fork has no ancestor.
        grant=old.grant if source.root_app == old.app else None,
        origin=None,
        # The fork of a command's run must use that command's code, not a service's, on queues of its own.
        private=old.private and msgspec.structs.replace(old.private, id=""),
        parent=None,
        thread=None,
        # Unless the source has succeeded, it may have done things after the backup that no log records.
        restored_from=None if source.status is RunStatus.SUCCEEDED else source.restored_from,
        plan_only=old.plan_only and plan is None,
        fork=fork,
        retry_of=None,
    )
    edited, problems = (None, []) if plan is None else parse_plan(given.plan, ANY_SIZE)
    if problems:
        raise BadInput("\n".join(map(str, problems)))
    return submission, preview_of(cut(records, submission, edited, others), submission)
