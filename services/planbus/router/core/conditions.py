"""`when`: whether a step or an item is skipped. All that it goes by is final by the time it is ready."""

from typing import Any

from planbus.common.json_values import compact
from planbus.common.jsonschema.tighten import tight_fits
from planbus.common.jsonschema.validate import Undecidable
from planbus.common.text import printable
from planbus.plans.references import (
    SKIPPED,
    BadReference,
    Reference,
    is_per_item,
    references_to_steps,
    resolve_part,
    whole_reference,
)
from planbus.plans.scope import unequal_lists
from planbus.router.core import step_outcomes
from planbus.router.core.turn import TooLarge, Turn, failure_of
from planbus.runs.tasks import Task
from planbus_schemas import events as e


def stops(turn: Turn, task: Task) -> bool:
    """Skips the task if it is to be skipped, or fails it if that cannot be told. False if it goes on."""
    try:
        reason = reason_to_skip(turn, task)
    except BadReference as error:
        # A fallback would act on a condition that nobody could check.
        step_outcomes.tolerate(turn, task, failure_of(error), "when")
        return True
    if reason:
        turn.emit(e.StepSkipped(step=task.key, reason=reason))
    return reason is not None


def reason_to_skip(turn: Turn, task: Task) -> str | None:
    """A `for_each` step goes by what its items share, and each item by the rest. Raises BadReference."""
    step, lookup, is_item = task.step, turn.run.scope(task), task.parent is not None
    if task.undoes or not (step.when or turn.run.has_skipped):
        return None
    # With a `when` of its own, a step reads what was skipped as null. But null is no list.
    needed = [whole_reference(str(step.for_each))] if step.when else references_to_steps(step)
    for reference in filter(None, needed):
        source = reference.source if is_item else reference.root
        if lookup(source) is SKIPPED:
            return f'"{reference.root}" was skipped' + " for this item" * (is_item and reference.at_item)
    for key, schema in step.when.items():
        if is_per_item(key) == is_item and not _holds(turn, task, key, schema):
            return f"{printable(key, 200)} does not fit {printable(compact(schema), 200)}"
    return None


def _holds(turn: Turn, task: Task, key: str, schema: Any) -> bool:
    reference, lookup = whole_reference(key), turn.run.scope(task)
    assert reference
    # A path into a null, such as a failed optional step's, gives null. A missing field is an error.
    starts = (reference._replace(path=reference.path[:depth]) for depth in range(len(reference.path) + 1))
    value = None
    for start in starts:
        if (value := resolve_part(start, lookup)) is None:
            break
    try:
        return tight_fits(schema, value)
    except Undecidable as why:
        raise TooLarge(f"when: {reference} cannot be checked, as {why}") from None


def may_skip_items(turn: Turn, task: Task) -> bool:
    at_item = (each for each in references_to_steps(task.step) if each.at_item)
    return is_per_item(list(task.step.when)) or (turn.run.has_skipped and any(at_item))


def require_same_length(task: Task, count: int) -> None:
    """Raises BadReference unless each `${step[item]}` of a step with that many items has as many."""
    for reference in references_to_steps(task.step):
        fan = task.inputs[reference.root].fan_out if reference.at_item else None
        if fan and len(fan.items) != count:
            raise BadReference(unequal_lists(Reference(reference.root, (), True), count, len(fan.items)))
