"""Explains a delay by the layer with most of the critical path, and that layer's largest cause."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from planbus.common.text import preview
from planbus.insight.critical_path import Family, Part
from planbus.insight.findings import SUBMITTED_PLAN, Finding, brief
from planbus.insight.formatting import format_duration, format_share
from planbus.insight.spans import Kind, Party, Span
from planbus.insight.timeline import Timeline
from planbus.runs.world_keys import may_use, refusal_of

K = TypeVar("K")

# For each cause: what the time went on, and the next thing to try.
_CAUSES = {
    "slow_tool": ("working in {name}", "Make the tool quicker, or plan calls that can run side by side."),
    "failing_tool": (
        "on failed calls of {name} and the back-offs between them",
        "Fix the tool or what it depends on. `retries` in the policy sets the back-off.",
    ),
    "no_result": (
        "waiting for a result of {name}",
        "If `planbus tools` shows no executor for it, start one. If not, it is queued or running.",
    ),
    "busy_pool": (
        "queued for {name}, whose executors were all busy",
        "Start more executors, or raise their --concurrency.",
    ),
    "no_executor": (
        "queued for {name}, with no executor alive or free to take it",
        "Keep an executor running for it. If one was, other runs had filled its pool: start more.",
    ),
    "slow_planner": (
        "on the planner's replies",
        "Use a quicker planner or model, or consult it less: observe fewer steps, and plan an `answer`.",
    ),
    "failing_planner": (
        "on replies of the planner that failed or were rejected",
        "The story shows what was wrong with each. Fix that, and the planner need not be asked again.",
    ),
    "no_planner": (
        "waiting for a planner to take the request",
        "Keep one running with `planbus planner --app FILE`. If one was, it was busy: start more.",
    ),
    "slow_check": ("in the app's checks", "Make the `@app.check` functions quicker."),
    "slow_fill": ("filling arguments", "Pick a quicker `fill_model`, or give the arguments in the plan."),
    "slow_prompt": (
        "on the replies to prompts",
        "Pick a quicker `fill_model`, or start more planner processes, which send the prompts.",
    ),
    "fact": (
        "waiting for a fact",
        "See what was written with `planbus world history KEY`, and look at whatever should write it.",
    ),
    "planned_delay": ("in a `delay` that the plan asked for", "Shorten the step's `delay`."),
    "unknown_tool": (
        "waiting for the plan's tools to be registered",
        "Start the executors before you submit, and check the tools' names with `planbus tools`.",
    ),
    "throttled": (
        "holding back calls of {name} under the policy",
        "Raise that setting in the policy, or plan fewer calls.",
    ),
    "no_router": (
        "with a message waiting for a router",
        "Keep a router running with `planbus router`. If one was, it was overloaded or cut off: see its log.",
    ),
    "messaging": (
        "passing messages, none of which waited long",
        "Plan fewer, larger calls, or calls that can run side by side.",
    ),
    "routing": ("reading the world and withdrawing calls", "Look at the load on the routers and on NATS."),
    "question": (
        "waiting for an answer",
        "Have someone watch for questions, or let the policy allow the calls that need no person.",
    ),
    "child_run": ("in a child run of {name}", "Run `planbus explain` on the child run."),
}
_BY_KIND = {
    Kind.INBOX: "no_router",
    Kind.THROTTLE: "throttled",
    Kind.LOOK: "routing",
    Kind.WITHDRAWAL: "routing",
    Kind.DELAY: "planned_delay",
    Kind.CHILD: "child_run",
    Kind.CHECK: "slow_check",
    Kind.FILL: "slow_fill",
    Kind.PROMPT: "slow_prompt",
}
# A shorter wait for a message to be taken does not suggest that a process was missing.
_QUICK_SECONDS = 0.5


def totals(parts: Iterable[Part], key: Callable[[Part], K]) -> dict[K, float]:
    """The seconds for each key, largest first."""
    sums: dict[K, float] = defaultdict(float)
    for part in parts:
        sums[key(part)] += part.seconds
    return dict(sorted(sums.items(), key=lambda each: -each[1]))


def slowest(family: Family, run_id: str, path: Sequence[Part]) -> tuple[Finding | None, float]:
    """The main cause of delay, and its layer's fraction of the path."""
    if not path:
        return None, 0.0
    total = path[-1].end - path[0].start
    layer, layer_seconds = next(iter(totals(path, lambda part: part.layer).items()))
    own = [part for part in path if part.layer is layer]
    (cause, name), seconds = next(iter(totals(own, lambda part: _reason(family, part)).items()))
    parts = [part for part in own if _reason(family, part) == (cause, name)]
    longest = max(parts, key=lambda part: part.seconds)
    timeline = family[longest.run_id]
    span = timeline.spans[longest.span]
    if cause == "no_executor" and _was_busy(timeline, span, longest):
        cause = "busy_pool"
    elif cause in ("no_executor", "no_planner", "no_router") and longest.seconds < _QUICK_SECONDS:
        cause = "messaging"
    what, advice = _CAUSES[cause]
    amount = f"{format_duration(seconds)} of {format_duration(total)} ({format_share(seconds, total)})"
    found = Finding(
        layer=layer,
        cause=cause,
        summary=f"It spent {amount} {what.format(name=name)}.",
        evidence=_evidence(timeline, cause, longest, len({(part.run_id, part.span) for part in parts})),
        advice=advice,
        run_id=longest.run_id,
        step=span.step,
        who=SUBMITTED_PLAN if layer is Party.PLANNER and _is_in_submitted_plan(timeline, span, cause) else "",
    )
    if cause == "slow_tool" and (step := _step_limited_by_concurrency(timeline, span)):
        found.advice = f'Make the tool quicker, or raise the `concurrency` of step "{step}".'
    if longest.run_id != run_id:
        found.evidence.append(f"That was in the child run {longest.run_id}.")
    return found, layer_seconds / total


def _is_in_submitted_plan(timeline: Timeline, span: Span, cause: str) -> bool:
    task = timeline.tasks.get(span.parent or "")
    return cause in ("planned_delay", "unknown_tool") and timeline.was_submitted(task.version if task else 1)


def _reason(family: Family, part: Part) -> tuple[str, str]:
    timeline = family[part.run_id]
    span = timeline.spans[part.span]
    if part.layer is Party.PERSON:
        return "fact" if span.kind is Kind.WAIT else "question", ""
    if cause := _BY_KIND.get(part.kind):
        return cause, span.name if "{name}" in _CAUSES[cause][0] else ""
    if span.kind is Kind.REGISTRY:
        return "no_planner" if span.name.endswith("planner") else "unknown_tool", ""
    if part.layer is Party.PLANNER:
        if part.kind is Kind.QUEUE:
            return "no_planner", ""
        if span.kind is Kind.BACKOFF or span.outcome in ("rejected", "planner_error"):
            return _BY_KIND.get(
                _call_before(timeline, span).kind, "slow_fill"
            ) if span.step else "failing_planner", ""
        return _BY_KIND.get(span.kind, "slow_planner"), ""
    tool = _call_before(timeline, span).name
    if part.kind is Kind.QUEUE:
        return "no_executor", tool
    if span.failed or span.kind is not Kind.ATTEMPT:
        return "failing_tool", tool
    no_result = span.outcome in (None, "abandoned", "cancelled") and not span.agent
    return "no_result" if no_result else "slow_tool", tool


def _call_before(timeline: Timeline, span: Span) -> Span:
    """A back-off, or a wait for a late result, is about the call that it follows."""
    while span.kind in (Kind.BACKOFF, Kind.QUESTION) and span.after:
        span = timeline.spans[span.after]
    return span


def _was_busy(timeline: Timeline, call: Span, queued: Part) -> bool:
    """Whether the tool kept working on the run's other calls, with no pause as long as half the wait."""
    work = [
        span
        for span in timeline.spans.values()
        if span.kind is Kind.WORK and span.start < queued.end and span.until(0) > queued.start
        if timeline.spans[span.parent or ""].name == call.name
    ]
    pause, cursor = 0.0, queued.start
    for span in sorted(work, key=lambda each: each.start):
        pause, cursor = max(pause, span.start - cursor), max(cursor, span.until(0))
    return max(pause, queued.end - cursor) < queued.seconds / 2


def _step_limited_by_concurrency(timeline: Timeline, span: Span) -> str | None:
    task = timeline.run.tasks.get(span.step or "")
    count = len(task.root.fan_out.items) if task and task.root.fan_out else 0
    return task.root.key if task and 0 < (task.step.concurrency or 0) < count else None


def _evidence(timeline: Timeline, cause: str, longest: Part, count: int) -> list[str]:
    span, duration = timeline.spans[longest.span], format_duration(longest.seconds)
    phase = timeline.spans.get(f"{span.id}/{longest.kind}")
    subject = f'step "{span.step}"' if span.step else f'"{span.name}"'
    agent = (phase or span).agent
    if cause == "question":
        by = f" by {span.agent}" if span.agent else ""
        state = {None: "is still open", "expired": "expired"}.get(span.outcome, f"was {span.outcome}{by}")
        found = [f"Question {span.id} {state} after {duration}: {brief(span.detail)} [{span.rule}]"]
    elif cause == "fact":
        state = {None: "still waits", "timeout": "gave up waiting"}.get(span.outcome, "waited")
        found = [f'Step "{span.step}" {state} for the fact {preview(span.detail)}, after {duration}.']
        if not may_use(timeline.run.submission.world, span.detail):
            found.append(
                f"Only the run's own key can end the wait, as {refusal_of(span.detail)}. "
                "Add the key to the `world`, or to --read of the token that starts such runs."
            )
    elif cause == "no_router" and span.end is None:
        found = [f"A timer or a child's end has been due for {duration}, and no router has acted on it."]
    elif cause == "no_router":
        what = "The submission" if span.kind is Kind.INBOX else f"The message for {subject}"
        found = [f"{what} lay in the inbox for {duration}, until {agent or 'a router'} read it."]
    elif count > 1:
        on = f", on {agent}" if agent else ""
        found = [f"The longest of {count:,} on the critical path was {duration}, for {subject}{on}."]
    else:
        found = [f"That was for {subject}{f', on {agent}' if agent else ''}."]
    call = _call_before(timeline, span)
    if cause in ("failing_tool", "failing_planner", "slow_fill", "slow_prompt") and call.error:
        found.append(f"The failure was {call.outcome}: {brief(call.error)}.")
    elif phase and phase.rule:
        shared = "" if cause == "throttled" else ", which other runs may have used up"
        found.append(f"The policy gives the tool `{phase.rule}`{shared}.")
    elif cause in ("slow_tool", "slow_planner") and longest.kind is not Kind.WORK:
        found.append("No timing has come with a reply, so time in the queue is counted as work.")
    return found + _clock_caveats(timeline, span, cause)


def _clock_caveats(timeline: Timeline, span: Span, cause: str) -> list[str]:
    clocks, found = timeline.clocks, []
    if (skew := clocks.skewed.get(span.agent or "")) is not None:
        way = "ahead of" if skew > 0 else "behind"
        found.append(
            f"The clock of {span.agent} is at least {format_duration(abs(skew))} {way} the router's."
        )
    if cause == "no_router" and timeline.records > 1 and _QUICK_SECONDS < clocks.least_lag < float("inf"):
        found.append(
            f"No message seems to have waited under {format_duration(clocks.least_lag)}, "
            "so the NATS server's clock may be that far behind the router's."
        )
    return found
