"""Which intents a model may give in a run's current state, and what its answer may be based on.

A code planner is trusted to judge what its goal needs. A model is not: unchecked, it reports success after a
failure, and answers without evidence.
"""

from typing import Any

from planbus.common.json_values import compact
from planbus.common.text import listing, preview
from planbus.plans.references import INPUT, roots
from planbus_schemas.codes import Code, Reason, StepStatus
from planbus_schemas.intents import Message, State
from planbus_schemas.plans import Step

#: What an answer may be based on besides steps, if the run has it.
CONVERSATION = "conversation"
FACTS = "facts"
# A State drops a failure once its step is redefined, so this prefix on the new step's `why` records it.
_RECOVERY = "After a failure: "


def split_conversation(state: State) -> tuple[list[Message], list[Message]]:
    """The turns before this run's goal, and those after it."""
    goal = Message("user", state.goal)
    # Each reply to a question added two turns, and may itself read like the goal.
    turns = state.messages[: len(state.messages) - 2 * len(state.answers)]
    for searched in (turns, state.messages):
        for index in reversed(range(len(searched))):
            if searched[index] == goal:
                return state.messages[:index], state.messages[index + 1 :]
    replies = [it if isinstance(it, str) else compact(it) for it in state.answers]
    return state.messages, [Message("user", reply) for reply in replies]


def plan_steps(state: State) -> list[Step]:
    return state.plan.steps if state.plan else []


def tolerated(state: State) -> list[Step]:
    """The optional steps that failed. Every revision keeps them, or they would pass for required ones."""
    return [
        step
        for step in plan_steps(state)
        if step.optional and step.id in state.failures
        if state.failures[step.id].code not in (Code.CONTRADICTION, Code.UNKNOWN_OUTCOME)
    ]


def unresolved_failures(state: State) -> list[str]:
    """The required steps that failed, and have not been defined again."""
    tolerated_ids = {step.id for step in tolerated(state)}
    return [key for key in state.failures if "[" not in key and key not in tolerated_ids]


def _recovery_steps(state: State) -> list[str]:
    """The steps that replace failed ones, and have not ended yet."""
    return [
        step.id
        for step in plan_steps(state)
        if step.why.startswith(_RECOVERY) and step.id not in state.results and step.id not in state.failures
    ]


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


def why_cannot_answer(state: State) -> str | None:
    """Why no answer can be given now."""
    if failed := unresolved_failures(state):
        return (
            f"there can be no answer while a required step has failed: {listing(failed)}. "
            "Define it again under the same id, with other arguments or another tool, or give up."
        )
    if steps := _recovery_steps(state):
        return f"there can be no answer until {listing(steps)} has made good a failure. Continue, or give up."
    if running := _running_steps(state):
        return (
            f"there can be no answer while a step is running, as it may fail: {listing(running)}. Continue."
        )
    if not grounds(state):
        return "an answer must rest on a step that has succeeded, and none has. Plan, ask or give up."
    return None


def _running_steps(state: State) -> list[str]:
    """A `for_each` counts by its items, as an answer withdraws those that have not started."""
    expanded = {key.partition("[")[0] for key in state.statuses if "[" in key}
    return [key for key, now in state.statuses.items() if now == StepStatus.RUNNING and key not in expanded]


def why_cannot_continue(state: State) -> str | None:
    """Why the plan cannot simply go on."""
    if state.plan is None:
        return "there is no plan to continue. Make one, ask or give up."
    reasons = {state.reason, *(trigger.reason for trigger in state.triggers)}
    if Reason.FINISHED in reasons:
        return "every step has ended, so there is nothing to continue. Answer, plan new steps or give up."
    listed = {step.id for step in state.plan.steps}
    if failed := [key for key in unresolved_failures(state) if key in listed]:
        return f"the plan cannot continue, as a required step has failed: {listing(failed)}."
    return None


def may_repeat(state: State) -> bool:
    """Whether a new step could repeat a side effect, and so need `again`."""
    has_effects = bool(state.apps) or not all(tool.idempotent for tool in state.tools.values())
    return bool(state.effects) or (state.plan is not None and has_effects)


def plan_problems(steps: list[dict[str, Any]], state: State) -> list[str]:
    """Stops a model from hiding a failure by making its step optional, or dropping its replacement."""
    always_optional = {step.id for step in plan_steps(state) if step.optional}
    failed = {*unresolved_failures(state), *_recovery_steps(state)} - always_optional
    listed = {step["id"] for step in steps}
    return [
        f"step {preview(key)} is to make good a failure, so it cannot be left out. Repeat it, or give up."
        for key in _recovery_steps(state)
        if key not in listed
    ] + [
        f"step {preview(step['id'])} was required and failed, so it cannot be optional. Mend it, or give up."
        for step in steps
        if step.get("optional") and step["id"] in failed
    ]


def may_answer_unseen(answer: Any, steps: list[dict[str, Any]], state: State) -> bool:
    """Whether a plan may end the run with this answer. If not, the model is asked once it has the results."""
    listed, used = {step["id"] for step in steps}, set(roots(answer)) - {INPUT}
    if not used or any(step.get("optional") for step in steps):
        return False
    # An optional step of an earlier version may have given null, or may yet.
    optional = {step.id for step in plan_steps(state) if step.optional}
    unreliable = {*optional, *state.results, *state.failures} - set(grounds(state))
    return not (used - listed) & unreliable and set(unresolved_failures(state)) <= listed
