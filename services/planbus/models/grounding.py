"""Which intents a model may give in a run's current state, and what its answer may be based on.

A code planner is trusted to judge what its goal needs. A model is not: unchecked, it reports success after a
failure, and answers without evidence.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

from planbus.common.json_values import as_text, compact
from planbus.common.text import listing, preview
from planbus.plans.references import INPUT, roots
from planbus.runs.tasks import step_id_of
from planbus_schemas.codes import Code, Reason, StepStatus
from planbus_schemas.intents import Message, State
from planbus_schemas.plans import Plan, Step
from planbus_schemas.tools import tool_of

#: What an answer may be based on besides steps, if the run has it.
CONVERSATION = "conversation"
FACTS = "facts"
# A State drops a failure once its step is redefined, so this prefix on the new step's `why` records it.
_RECOVERY = "After a failure: "


def split_conversation(state: State) -> tuple[list[Message], list[Message]]:
    """The turns before this run's goal, and those after it."""
    if state.thread:
        return state.messages[: state.messages_before], state.messages[state.messages_before + 1 :]
    goal = Message("user", state.goal)
    # Each reply to a question added two turns, and may itself read like the goal.
    turns = state.messages[: len(state.messages) - 2 * len(state.answers)]
    for searched in (turns, state.messages):
        for index in reversed(range(len(searched))):
            if searched[index] == goal:
                return state.messages[:index], state.messages[index + 1 :]
    replies = [as_text(it) for it in state.answers]
    return state.messages, [Message("user", reply) for reply in replies]


def plan_steps(state: State) -> list[Step]:
    return state.plan.steps if state.plan else []


def steps_of(state: State) -> dict[str, Step]:
    """Models list only their new steps, and a result says little without the call that gave it."""
    return {step.id: step for step in (*state.earlier, *plan_steps(state))}


def versions_of(state: State) -> dict[str, int]:
    """For each step, the position of the last version that defined it."""
    return {key: at for at, version in enumerate(state.versions) for key in version.steps}


def lookup_in(state: State) -> Callable[[str], Any]:
    """Gives the value of a reference's root."""
    return lambda root: state.input if root == INPUT else state.results[root]


def tolerated(state: State) -> list[Step]:
    """The optional steps that failed. Every revision keeps them, or they would pass for required ones."""
    return [
        step
        for step in plan_steps(state)
        if step.optional and step.id in state.failures
        if state.failures[step.id].code not in (Code.CONTRADICTION, Code.UNKNOWN_OUTCOME)
    ]


def unresolved_failures(state: State) -> list[str]:
    """The required steps that failed, and have been neither defined again nor corrected by a later call."""
    tolerated_ids = {step.id for step in tolerated(state)}
    failed = [key for key in state.failures if "[" not in key and key not in tolerated_ids]
    if not failed:
        return []
    steps, version_of = steps_of(state), versions_of(state)
    succeeded = [steps[key] for key in version_of if key in steps and key in state.results]

    @cache
    def known_at(version: int) -> str:
        said = [each.content for each in state.messages if each.role == "user"]
        results = [state.results[it.id] for it in succeeded if version_of[it.id] <= version]
        return "\n".join([state.goal, *said, compact([state.input, results])])

    unresolved, taken = [], set()
    for key in failed:
        at = version_of.get(key, len(state.versions))
        # Of calls that failed together, each needs a correction of its own.
        later = [it for it in succeeded if version_of[it.id] > at and (at, it.id) not in taken]
        if correction := next((it for it in later if _corrects(it, steps[key], known_at(at))), None):
            taken.add((at, correction.id))
        else:
            unresolved.append(key)
    return unresolved


def _corrects(later: Step, failed: Step, known: str) -> bool:
    """Whether a call of the same tool does the failed one's job.

    It does another job if an argument's old value and its new one were both known beforehand, as after
    "refund orders 17 and 18".
    """
    if tool_of(later) != tool_of(failed) or failed.for_each is not None or failed.prompt or failed.wait:
        return False

    def was_known(value: Any) -> bool:
        text = as_text(value)
        return bool(roots(value)) or bool(text and re.search(rf"(?<!\w){re.escape(text)}(?!\w)", known))

    pairs = [(value, later.args[name]) for name, value in failed.args.items() if name in later.args]
    return not any(old != new and was_known(old) and was_known(new) for old, new in pairs)


def _recovery_steps(state: State) -> list[str]:
    """The steps that replace failed ones, and have not ended yet."""
    return [step.id for step in unfinished_steps(state) if step.why.startswith(_RECOVERY)]


def mark_recovery_steps(steps: list[dict[str, Any]], state: State) -> list[dict[str, Any]]:
    recovering = {*unresolved_failures(state), *_recovery_steps(state)}
    return [
        step | {"why": _RECOVERY + str(step.get("why", "")).removeprefix(_RECOVERY)}
        if step["id"] in recovering
        else step
        for step in steps
    ]


def grounds(state: State) -> list[str]:
    """What an answer may be based on. That excludes a `for_each` whose items all failed."""
    found = [
        key
        for key, value in state.results.items()
        if not (isinstance(value, list) and value and _all_failed(key, len(value), state))
    ]
    if not state.failures:
        found += [CONVERSATION] * bool(split_conversation(state)[0]) + [FACTS] * bool(state.facts)
    return found


def _all_failed(key: str, count: int, state: State) -> bool:
    return all(f"{key}[{index}]" in state.failures for index in range(count))


def has_new_message(state: State) -> bool:
    return any(trigger.reason is Reason.MESSAGE for trigger in state.triggers)


def is_interrupted(state: State) -> bool:
    """Whether the user has written, or a read made for them has ended, while the plan has work left."""
    has_read = bool(state.thread) and any(it.reason is Reason.OBSERVATION for it in state.triggers)
    return (
        (has_new_message(state) or has_read)
        and bool(unfinished_steps(state))
        and not why_cannot_continue(state)
    )


def may_answer(state: State) -> bool:
    """Whether a reply in words would be the run's answer."""
    if unresolved_failures(state) or why_cannot_answer_yet(state) or is_interrupted(state):
        return False
    return bool(state.thread or grounds(state)) and not settles_dispute(state)


def why_cannot_answer_yet(state: State) -> str | None:
    """Why an answer has to wait for a step."""
    go_on = "Call plan with no steps to go on, or give up."
    if steps := _recovery_steps(state):
        return f"there can be no answer until {listing(steps)} has made good a failure. {go_on}"
    if running := running_steps(state):
        return f"there can be no answer while a step is running, as it may fail: {listing(running)}. {go_on}"
    return None


def skipped_steps(state: State) -> list[str]:
    return [key for key, status in state.statuses.items() if status == StepStatus.SKIPPED]


def unfinished_steps(state: State) -> list[Step]:
    ended = {*state.results, *state.failures, *skipped_steps(state)}
    return [step for step in plan_steps(state) if step.id not in ended]


def awaiting_reads(state: State) -> Plan | None:
    """If a step fails while only reads are left, a plan that lets them end, so that the model sees all."""
    running, failed = set(running_steps(state)), unresolved_failures(state)
    steps = [step for step in plan_steps(state) if step.id not in failed]
    left = unfinished_steps(state)
    only_reads = all(
        step.id in running and step.tool in state.tools and state.tools[step.tool].effect == "read"
        for step in left
    )
    only_failed = {trigger.reason for trigger in state.triggers} == {Reason.FAILURE}
    return Plan(steps) if left and only_reads and only_failed else None


def settles_dispute(state: State) -> bool:
    """Whether the run's answer is to be the value of a disputed fact."""
    key = state.input.get("key")
    fact = state.facts.get(key) if isinstance(key, str) and len(state.input) == 1 else None
    return bool(fact and fact.disputed and not fact.settled)


def running_steps(state: State) -> list[str]:
    """A `for_each` counts by its items, as an answer withdraws those that have not started."""
    expanded = {step_id_of(key) for key in state.statuses if "[" in key}
    return [key for key, now in state.statuses.items() if now == StepStatus.RUNNING and key not in expanded]


def why_cannot_continue(state: State) -> str | None:
    """Why the plan cannot simply go on."""
    if state.plan is None:
        return "there is no plan to continue. Call a function."
    reasons = {state.reason, *(trigger.reason for trigger in state.triggers)}
    if Reason.FINISHED in reasons or (Reason.MESSAGE in reasons and not unfinished_steps(state)):
        return "every step has ended, so there is nothing to continue. Answer, or call a function."
    listed = {step.id for step in state.plan.steps}
    if failed := [key for key in unresolved_failures(state) if key in listed]:
        return f"the plan cannot continue, as a required step has failed: {listing(failed)}."
    return None


def plan_problems(steps: list[dict[str, Any]], state: State) -> list[str]:
    """Stops a model from hiding a failure by making its step optional, or dropping its replacement."""
    always_optional = {step.id for step in plan_steps(state) if step.optional}
    failed = {*unresolved_failures(state), *_recovery_steps(state)} - always_optional
    listed, conditions = {step["id"] for step in steps}, {key: it.when for key, it in steps_of(state).items()}
    return [
        f"step {preview(key)} is to make good a failure, so it cannot be left out. Repeat it, or give up."
        for key in _recovery_steps(state)
        if key not in listed
    ] + [
        f"step {preview(step['id'])} was required and failed, so it cannot be optional. Fix it, or give up."
        for step in steps
        if step["id"] in failed
        if step.get("optional") or (step.get("when") and step["when"] != conditions.get(step["id"]))
    ]


def may_answer_unseen(answer: Any, steps: list[dict[str, Any]], state: State) -> bool:
    """Whether a plan may end the run with this answer. If not, the model is asked once it has the results."""
    listed, used = {step["id"] for step in steps}, set(roots(answer)) - {INPUT}
    if not used or any(step.get("optional") or step.get("when") for step in steps):
        return False
    # An optional step of an earlier version may have given null, or may yet.
    optional = {step.id for step in plan_steps(state) if step.optional}
    unreliable = {*optional, *state.results, *state.failures, *skipped_steps(state)} - set(grounds(state))
    return not (used - listed) & unreliable and set(unresolved_failures(state)) <= listed
