"""Which steps of a plan may be skipped. Validation must not count on those running."""

from collections.abc import Mapping

from planbus.plans.context import ValidationContext
from planbus.plans.references import references_to_steps
from planbus_schemas.plans import Step


def conditional_steps(new: Mapping[str, Step], context: ValidationContext) -> set[str]:
    """The steps with a `when`, those already skipped, and all of `new` that refer to one, even indirectly."""
    todo = [name for name, step in new.items() if step.when]
    if not (todo or context.past):
        return set()
    referrers: dict[str, list[str]] = {}
    for name, step in new.items():
        for reference in references_to_steps(step):
            referrers.setdefault(reference.root, []).append(name)
    for name in referrers.keys() - new.keys():
        if (past := context.past.get(name)) and (past.state == "skipped" or past.step.when):
            todo.append(name)
    found = set(todo)
    while todo:
        fresh = set(referrers.get(todo.pop(), ())) - found
        found |= fresh
        todo += fresh
    return found
