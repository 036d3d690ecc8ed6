"""`why`, as a tree."""

from collections.abc import Iterator
from typing import NamedTuple

from planbus.cli import output
from planbus.cli.values import text_of
from planbus.cli.world import wording
from planbus.cli.world.reads import absent
from planbus.cli.world.target import Absent, Opened
from planbus.common.text import preview
from planbus.insight import display
from planbus.world import provenance
from planbus.world.provenance import FactTrail, StepTrail
from planbus_schemas.errors import BadInput

_STOPS = {
    "seen": "shown above",
    "depth": "not followed: raise --depth",
    "size": "not followed: the tree is too large, so ask about a fact further down",
    "absent": "it was absent",
    "gone": "its run's log is gone",
    "unreadable": "its run's log cannot be read, and `planbus show` says why",
    "unknown_step": "its run's log has no call of that step",
}


class _Node(NamedTuple):
    title: str
    details: list[str]
    children: list["_Node"]


async def why(opened: Opened, key: str, version: int | None, at: int | None, depth: int) -> None:
    reader, key = opened.reader, text_of(key)
    if version is not None and at is not None:
        raise BadInput("--version and --at each pick a version. Give one of them.")
    if (last := await reader.last_version(key, at)) is None:
        raise await absent(reader, key, at)
    wanted = version if at is None else last.version
    trail = await provenance.why(reader.store, opened.log, reader.scope, key, wanted, depth=depth)
    if trail is None:
        raise Absent(
            f"{preview(key)} has no version {version}: its last is {last.version}. "
            "`planbus world history` shows its versions."
        )
    opened.emit_result(trail, "\n".join(_draw(_fact(trail, ""))))


def _draw(node: _Node, lead: str = "", rail: str = "") -> Iterator[str]:
    bar, tee, corner = ("│  ", "├─ ", "└─ ") if output.unicode_terminal() else ("|  ", "|- ", "`- ")
    yield lead + node.title
    for detail in node.details:
        yield f"{rail}{bar if node.children else '   '}{detail}"
    for place, child in enumerate(node.children, 1):
        last = place == len(node.children)
        yield from _draw(child, rail + (corner if last else tee), rail + ("   " if last else bar))


def _fact(trail: FactTrail, role: str) -> _Node:
    title = role + wording.name(trail.key) + (f" of run {wording.name(trail.scope)}" if trail.scope else "")
    if (fact := trail.fact) is None:
        stop = "it is no longer stored" if trail.stop == "gone" else _STOPS[trail.stop or "seen"]
        return _Node(f"{title}{f', version {trail.version}' if trail.version else ''} ({stop})", [], [])
    details = [
        f"version {fact.version} (revision {fact.revision}), by {wording.name(fact.author)} "
        f"at {output.local_time(fact.at)}, trace {wording.name(fact.trace_id)}",
        *wording.grounds(fact),
        *([] if fact.expires_at is None else [f"holds until {output.local_time(fact.expires_at)}"]),
        *([wording.dispute_text(fact)] if fact.disputed else []),
    ]
    children = [
        _Node(
            f"{wording.side(fact, side.belief)}, at {output.local_time(side.belief.at)}",
            wording.grounds(side.belief),
            [_step(side.step, "from ", None)] if side.step else [],
        )
        for side in trail.sides
    ]
    role = "written by " if provenance.source_of(fact) is fact else "the value is from "
    children += [_step(trail.step, role, None)] if trail.step else []
    state = "is deleted" if fact.deleted else f"= {preview(fact.value, 200)}"
    return _Node(f"{title} {state}", details, children)


def _step(trail: StepTrail, role: str, within: str | None) -> _Node:
    title = f"{role}step {wording.name(trail.step)}"
    title += "" if within else f" of run {wording.name(trail.run_id)}"
    title += f": {wording.name(trail.tool)}" if trail.tool else ""
    if trail.stop:
        return _Node(f"{title} ({_STOPS[trail.stop]})", [], [])
    details = [f"goal: {display.one_line(trail.goal)}"] if trail.goal and not within else []
    details += [f"why: {display.one_line(trail.why)}"] if trail.why else []
    details += [f"args: {preview(trail.args, 400)}"] if trail.args else []
    if approval := trail.approval:
        reason = f": {display.one_line(approval.reason)}" if approval.reason else ""
        by = wording.name(approval.by or "somebody")
        details.append(f"approved by {by} at {output.local_time(approval.at)}{reason}")
    details.append(f"{trail.status}" + (f": {trail.result}" if trail.result else ""))
    children = [
        *(_fact(fact, "relied on ") for fact in trail.relied_on),
        *(_step(step, "after ", trail.run_id) for step in trail.inputs),
        *(_step(item, "", trail.run_id) for item in trail.items),
        *(
            [_Node(f"and {display.counted(trail.more_items, 'more item')}", [], [])]
            if trail.more_items
            else []
        ),
    ]
    return _Node(title, details, children)
