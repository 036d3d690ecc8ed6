"""Tools that may be used only after a step of another tool."""

from collections.abc import Iterator, Mapping

from planbus.common.json_values import preview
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
    new: Mapping[str, Step], needs: Needs, ordered: list[str], setting: ValidationContext, report: Report
) -> None:
    demands = {name: list(_demands(step, setting)) for name, step in new.items()}
    pools = {pool for demanded in demands.values() for _, pool, _ in demanded}
    bits = {pool: 1 << index for index, pool in enumerate(pools)}
    behind: dict[str, int] = {}
    for name in ordered:
        before = 0
        for other in needs[name]:
            before |= behind[other] if other in behind else _supplied_by_past(other, bits, setting)
        behind[name] = before | _supplied(new[name], bits, setting)
        for tool, pool, undoing in demands[name]:
            if not (behind[name] if undoing else before) & bits[pool]:
                required = preview(name_in(setting.app, pool))
                report.add(
                    "prerequisite",
                    f"{preview(tool)} may only run after a step of {required}. "
                    f'Add one if there is none, and name it in this step\'s "after".',
                    name,
                )


def _demands(step: Step, setting: ValidationContext) -> Iterator[tuple[str, str, bool]]:
    """Each tool of a step with a pool that it still requires, and whether it is the undo's."""
    if isinstance(step, InvalidStep):
        return
    for action in (step, *step.fallbacks, step.undo):
        if action is not None and (tool := setting.tool(action.tool)):
            for name in tool.requires:
                pool = pool_of(tool.app, name)
                if pool not in setting.succeeded_pools:
                    yield action.tool, pool, action is step.undo


def _supplied(step: Step, bits: Mapping[str, int], setting: ValidationContext) -> int:
    if isinstance(step, InvalidStep):
        return _EVERY_POOL
    supplied = 0
    # What a child run calls is its own affair, and meets no prerequisite here.
    for name in (*[step.tool] * (kind_of(step) == "tool"), *[fallback.tool for fallback in step.fallbacks]):
        pool = pool_of(setting.app, name)
        supplied |= bits.get(pool, 0) if pool in setting.tools else _EVERY_POOL
    return supplied


def _supplied_by_past(name: str, bits: Mapping[str, int], setting: ValidationContext) -> int:
    past = setting.past.get(name)
    if past is None or past.state == "failed":
        return _EVERY_POOL
    return 0 if past.state == "tolerated" else _supplied(past.step, bits, setting)
