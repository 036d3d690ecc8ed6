"""A run as its readers see it: a report for clients, and a State for planners."""

import re
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from planbus.common.json_values import json_copy
from planbus.runs.fact_waits import FactWait
from planbus.runs.private import visible_pools
from planbus.runs.progress import Progress
from planbus.runs.state import Run
from planbus_schemas.codes import Reason
from planbus_schemas.intents import Message, State, Version
from planbus_schemas.outcomes import Outcome, Report, StepReport
from planbus_schemas.stored import ThreadEntry
from planbus_schemas.tools import PLANNER, ToolSpec, among, name_in, planning_apps

_ORDER = list(Reason)
# In characters. A router makes the comparison, and a text that would take longer is withheld.
_MAX_COMPARED = 200_000_000


def outcome_of(run: Run) -> Outcome:
    answer, error, reply = (run.end.answer, run.end.error, reply_of(run)) if run.end else (None, None, None)
    return Outcome(
        run_id=run.id, trace_id=run.trace_id, status=run.status, answer=answer, error=error, reply=reply
    )


def reply_of(run: Run) -> str | None:
    """The text for the end user: the answer's, or the reply of a planner that gave up."""
    return words_of(run, run.stop.reply if run.stop else run.end.answer) if run.end else None


def words_of(run: Run, answer: object) -> str | None:
    text = answer.get("text") if isinstance(answer, dict) else answer
    return text if isinstance(text, str) and text and not quotes_an_error(run.errors, text) else None


def quotes_an_error(messages: Iterable[str], text: str) -> bool:
    """Whether the text holds the message of a failure or a rejection, or an approver's note."""
    # A note, and an exception's own text, follow a colon. One word alone is too common to go by.
    split = [each.split(": ", 4) for each in messages]
    parts = {": ".join(each[start:]).strip(" .").casefold() for each in split for start in range(len(each))}
    errors = [part for part in parts if " " in part]
    if not errors:
        return False
    if len(errors) * len(text) > _MAX_COMPARED:
        return True
    folded = text.casefold()
    return any(each in folded and re.search(rf"(?<!\w){re.escape(each)}(?!\w)", folded) for each in errors)


def report_of(run: Run) -> Report:
    steps = {
        key: StepReport(
            status=task.status,
            attempts=sum(item.attempts for item in task.fan_out.items) if task.fan_out else task.attempts,
            tool=task.tool,
            why=task.step.why,
            error=task.failure,
            child=task.child_id,
            reused=task.reused,
            waits_for=task.wait.report() if isinstance(task.wait, FactWait) else None,
            skipped=task.skipped,
        )
        for key, task in run.tasks.items()
    }
    return Report(
        **msgspec.structs.asdict(outcome_of(run)),
        app=run.app,
        goal=run.goal,
        plan_version=run.version,
        stopping=run.stop is not None and run.end is None,
        cost=run.usage.spent,
        steps=steps,
        questions=list(run.questions.values()),
        parent=run.submission.parent.run_id if run.submission.parent else None,
        forked_from=run.submission.fork.run_id if run.submission.fork else None,
        thread=run.submission.thread.id if run.submission.thread else None,
        principal=dict(run.submission.principal),
        retry_of=run.submission.retry_of,
    )


def _offered(run: Run, pools: Mapping[str, ToolSpec]) -> dict[str, ToolSpec]:
    allowed = run.planning.consult.allowed if run.planning.consult else None
    return {
        name_in(run.app, pool): spec
        for pool, spec in pools.items()
        if ":@" not in pool and among(run.app, pool, run.submission.tools) and among(run.app, pool, allowed)
    }


def _other_apps(run: Run, pools: Mapping[str, ToolSpec]) -> dict[str, str]:
    """A run whose tools are narrowed is offered only the apps that could use one of them."""
    if run.planning.consult and run.planning.consult.deepest:
        return {}
    apps = [app for app in planning_apps(pools) if app != run.app]
    if apps and (tools := run.submission.tools) is not None:
        usable = {spec.app for p, spec in pools.items() if ":@" not in p and among(run.app, p, tools)}
        apps = [app for app in apps if app in usable]
    return {app: pools[f"{app}:{PLANNER}"].description for app in apps}


def messages_of(entries: Iterable[ThreadEntry]) -> list[Message]:
    return [Message(entry.role, entry.content) for entry in entries]


def state_of(
    run: Run,
    pools: Mapping[str, ToolSpec],
    progress: Progress | None = None,
    earlier: Sequence[ThreadEntry] = (),
) -> State:
    """A copy, so that a planner that sorts or edits what it is given changes nothing.

    A caller that asks about one run repeatedly should keep a `progress` for it. `earlier` is what was
    said in its thread before it.
    """
    pools = visible_pools(run.submission.private, pools)
    world = run.submission.world
    state = State(
        goal=run.goal or "",
        input=run.submission.input,
        principal=dict(run.submission.principal),
        shared_keys=None if world is None else [*world.read, *world.write],
        messages=[*messages_of(earlier), *run.planning.conversation],
        thread=run.submission.thread.id if run.submission.thread else None,
        messages_before=len(earlier) + len(run.submission.messages),
        past_calls=[replace(call, message=at) for at, each in enumerate(earlier) for call in each.calls],
        effects=run.submission.effects,
        tools=_offered(run, pools),
        apps=(apps := _other_apps(run, pools)),
        app_inputs={app: schema for app in apps if (schema := pools[f"{app}:{PLANNER}"].args)},
        plan=run.plan,
        revisions=max(run.version - 1, 0),
        ahead=bool(run.planning.consult and run.planning.consult.ahead),
        answers=run.planning.answers,
        reason=min(
            (trigger.reason for trigger in run.planning.triggers), key=_ORDER.index, default=Reason.START
        ),
        triggers=run.planning.triggers,
        rejected=run.planning.rejected,
    )
    copy: State = json_copy(state, State)
    copy.versions = list(run.planning.versions)
    if earlier:
        copy.versions = [Version(each.steps, each.messages + len(earlier)) for each in copy.versions]
    (progress or Progress()).fill_in(run, copy)
    return copy
