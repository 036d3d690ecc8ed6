"""How one plan differs from another. The order of steps means nothing."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from planbus.common.json_values import KeyPath, same
from planbus.common.text import path_text, preview, printable
from planbus_schemas.plans import Plan, Step
from planbus_schemas.tools import tool_of

_ABSENT: Any = object()


class Change(Struct):
    """One value, such as `args.to[0]`. `old` is null where it was added, and `new` where it was removed."""

    path: str
    kind: Literal["added", "removed", "changed"]
    old: Any = None
    new: Any = None


class StepChange(Struct):
    id: str
    changes: list[Change]


class PlanDiff(Struct):
    """`plan` holds the changes of the goal and the answer. A diff is false when there is no difference."""

    added: list[Step] = []
    removed: list[Step] = []
    changed: list[StepChange] = []
    plan: list[Change] = []

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed or self.plan)


def diff(old: Plan, new: Plan) -> PlanDiff:
    before = {step.id: step for step in old.steps}
    after = {step.id: step for step in new.steps}
    return PlanDiff(
        added=[step for name, step in after.items() if name not in before],
        removed=[step for name, step in before.items() if name not in after],
        changed=[
            StepChange(name, changes)
            for name, step in after.items()
            if name in before and (changes := list(_changes(_fields(before[name]), _fields(step), ())))
        ],
        plan=list(_changes(_outline(old), _outline(new), ())),
    )


def _fields(step: Step) -> dict[str, Any]:
    fields = {**msgspec.to_builtins(step), "args": step.args}
    if step.after:
        fields["after"] = tuple(sorted(set(step.after)))
    return fields


def _outline(plan: Plan) -> dict[str, Any]:
    return {
        name: value for name, value in (("goal", plan.goal), ("answer", plan.answer)) if value is not None
    }


def _changes(old: Any, new: Any, path: KeyPath) -> Iterator[Change]:
    if old is _ABSENT:
        yield Change(path_text(path), "added", new=new)
    elif new is _ABSENT:
        yield Change(path_text(path), "removed", old=old)
    elif isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _changes(old.get(key, _ABSENT), new.get(key, _ABSENT), (*path, key))
    elif same(old, new):
        return
    elif isinstance(old, list) and isinstance(new, list):
        yield from _list_changes(old, new, path)
    else:
        yield Change(path_text(path), "changed", old, new)


def _list_changes(old: list[Any], new: list[Any], path: KeyPath) -> Iterator[Change]:
    # The common start and end are skipped, or one item put in front would show every other as changed.
    shorter = min(len(old), len(new))
    head = next((index for index in range(shorter) if not same(old[index], new[index])), shorter)
    rest = shorter - head
    tail = next((index for index in range(rest) if not same(old[-1 - index], new[-1 - index])), rest)
    for index in range(head, max(len(old), len(new)) - tail):
        was = old[index] if index < len(old) - tail else _ABSENT
        now = new[index] if index < len(new) - tail else _ABSENT
        yield from _changes(was, now, (*path, index))


def diff_lines(diff: PlanDiff) -> list[str]:
    """Plain lines, marked `+`, `-` or `~`. There are none if nothing differs."""
    shown = [_line(change) for change in diff.plan]
    for mark, steps in (("-", diff.removed), ("+", diff.added)):
        for step in steps:
            given = step.args or step.prompt or (step.wait and step.wait.fact)
            args = f" {preview(given)}" if given else ""
            shown.append(f"{mark} step {printable(step.id, 128)}: {printable(tool_of(step))}{args}")
    for changed in diff.changed:
        shown.append(f"~ step {printable(changed.id, 128)}")
        shown += [f"    {_line(change)}" for change in changed.changes]
    return shown


def _line(change: Change) -> str:
    old, new = change.old, change.new
    if change.kind == "added":
        return f"+ {change.path}: {preview(new)}"
    if change.kind == "removed":
        return f"- {change.path}: {preview(old)}"
    if isinstance(old, str) and isinstance(new, str):
        # Long texts are shown from near their first difference, which a preview could cut off.
        pairs = enumerate(zip(old, new, strict=False))
        common = next((index for index, (a, b) in pairs if a != b), min(len(old), len(new)))
        if common > 60:
            old, new = f"…{old[common - 20 :]}", f"…{new[common - 20 :]}"
    return f"~ {change.path}: {preview(old)} → {preview(new)}"
