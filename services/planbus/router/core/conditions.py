"""`when`: whether a step or an item is skipped. The values that it tests are final once the task is ready."""

from collections.abc import Iterable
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
    list_reference,
    references_at_item,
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
    if not _may_skip(turn, task):
        return False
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
    if not _may_skip(turn, task):
        return None
    step, lookup, is_item = task.step, turn.run.scope(task), task.parent is not None
    needed: Iterable[Reference | None]
    if step.when:
        # A step with `when` reads a skipped step as null, but its `for_each` still needs a list.
        needed = [list_reference(step)]
    else:
        needed = references_at_item(step) if is_item else references_to_steps(step)
    for reference in filter(None, needed):
        if lookup(reference.source if is_item else reference.root) is SKIPPED:
            return f'"{reference.root}" was skipped' + " for this item" * is_item
    error = None
    for key, schema in step.when.items():
        try:
            if is_per_item(key) == is_item and not _holds(turn, task, key, schema):
                return f"{printable(key, 200)} does not fit {printable(compact(schema), 200)}"
        except BadReference as caught:
            # Another condition may be there to guard this one, and their order means nothing.
            error = error or caught
    if error:
        raise error
    return None


def will_be_skipped(turn: Turn, task: Task) -> bool:
    """For a task that need not be ready. False while that is not known."""
    if not _may_skip(turn, task):
        return False
    sources = () if task.parent and not task.unmet else references_to_steps(task.step)
    try:
        return all(task.inputs[each.root].released for each in sources) and bool(reason_to_skip(turn, task))
    except BadReference:
        return False


def _may_skip(turn: Turn, task: Task) -> bool:
    return bool(task.step.when or turn.run.has_skipped) and not task.undoes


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
    return is_per_item(list(task.step.when)) or (turn.run.has_skipped and bool(references_at_item(task.step)))


def require_same_length(task: Task, count: int) -> None:
    """Raises BadReference unless each `${step[item]}` of a step with that many items has as many."""
    for reference in references_at_item(task.step):
        if (fan := task.inputs[reference.root].fan_out) and len(fan.items) != count:
            raise BadReference(unequal_lists(Reference(reference.root, (), True), count, len(fan.items)))
