"""What a later version of a plan may do with a step that has started."""

from planbus.common.json_values import same
from planbus.plans.context import PastStep
from planbus.plans.fields import InvalidStep
from planbus.plans.problems import Report
from planbus_schemas.plans import Step

_BINDING = tuple(name for name in Step.__struct_fields__ if name not in ("why", "estimate", "after"))
_WHY_FIXED = {
    "running": "is already running",
    "succeeded": "has already succeeded",
    "unknown": "has an unknown outcome",
}


def changed_fields(a: Step, b: Step) -> list[str]:
    changed = [name for name in _BINDING if not same(getattr(a, name), getattr(b, name))]
    return changed if set(a.after) == set(b.after) else [*changed, "after"]


def unchanged(a: Step, b: Step) -> bool:
    """Whether two steps do the same. `why`, `estimate` and the order of `after` make no difference."""
    return not changed_fields(a, b)


def starts_anew(step: Step, past: PastStep, report: Report) -> bool:
    """Whether the step would run again. One that may not, and yet has changed, is reported."""
    if past.state == "failed":
        return True
    changed = changed_fields(past.step, step)
    if past.state == "tolerated":
        return bool(changed)
    if changed and not isinstance(step, InvalidStep):
        report.add(
            "changed_step",
            f"this step {_WHY_FIXED[past.state]}, so its {', '.join(changed)} cannot change. "
            "Repeat it unchanged or leave it out, and use a new id for new work.",
            step.id,
        )
    return False
