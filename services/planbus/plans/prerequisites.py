"""Checks `requires`: some tools may be used only after a step of another tool."""

from collections.abc import Iterator, Mapping

from planbus.common.text import preview
from planbus.plans.context import ValidationContext
from planbus.plans.fields import InvalidStep
from planbus.plans.graph import Needs
from planbus.plans.kinds import kind_of
from planbus.plans.problems import Report
from planbus_schemas.plans import Step
from planbus_schemas.tools import name_in, pool_of

# Sets of required pools are bits of an integer. A step that is already reported as faulty might
# have been meant to supply any of them.
_EVERY_POOL = -1


def check_prerequisites(
    new: Mapping[str, Step], needs: Needs, ordered: list[str], context: ValidationContext, report: Report
) -> None:
    requirements = {name: list(_requirements(step, context)) for name, step in new.items()}
    pools = {pool for wanted in requirements.values() for _, pool, _ in wanted}
    bits = {pool: 1 << index for index, pool in enumerate(pools)}
    supplied_up_to: dict[str, int] = {}
    for name in ordered:
        before = 0
        for other in needs[name]:
            before |= (
                supplied_up_to[other] if other in supplied_up_to else _supplied_by_past(other, bits, context)
            )
        supplied_up_to[name] = before | _supplied(new[name], bits, context)
        for tool, pool, undoing in requirements[name]:
            if not (supplied_up_to[name] if undoing else before) & bits[pool]:
                required = preview(name_in(context.app, pool))
                report.add(
                    "prerequisite",
                    f"{preview(tool)} may only run after a step of {required}. "
                    f'Add one if there is none, and name it in this step\'s "after".',
                    name,
                )


def _requirements(step: Step, context: ValidationContext) -> Iterator[tuple[str, str, bool]]:
    """For each unmet requirement: the step's tool, the pool that it requires, and whether it is the undo."""
    if isinstance(step, InvalidStep):
        return
    for action in (step, *step.fallbacks, step.undo):
        if action is not None and (tool := context.tool(action.tool)):
            for name in tool.requires:
                pool = pool_of(tool.app, name)
                if pool not in context.succeeded_pools:
                    yield action.tool, pool, action is step.undo


def _supplied(step: Step, bits: Mapping[str, int], context: ValidationContext) -> int:
    if isinstance(step, InvalidStep):
        return _EVERY_POOL
    supplied = 0
    # A child run's calls meet no prerequisite of its parent.
    for name in (*[step.tool] * (kind_of(step) == "tool"), *[fallback.tool for fallback in step.fallbacks]):
        pool = pool_of(context.app, name)
        supplied |= bits.get(pool, 0) if pool in context.tools else _EVERY_POOL
    return supplied


def _supplied_by_past(name: str, bits: Mapping[str, int], context: ValidationContext) -> int:
    past = context.past.get(name)
    if past is None or past.state == "failed":
        return _EVERY_POOL
    return 0 if past.state == "tolerated" else _supplied(past.step, bits, context)
