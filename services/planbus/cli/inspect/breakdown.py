"""Where a run's time and money went, as lines of text."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import nlargest
from itertools import groupby

from rich.cells import cell_len
from rich.text import Text

from planbus.cli.render.pages import COLOURS, cropped, wrapped
from planbus.common.cost import dollars
from planbus.insight.critical_path import Family, Part
from planbus.insight.delays import totals
from planbus.insight.display import counted, one_line
from planbus.insight.explanation import Explanation, Spending
from planbus.insight.formatting import format_cost, format_duration, format_share
from planbus.insight.spans import Kind
from planbus.runs.tasks import step_id_of

_MAX_SEGMENTS, _MAX_COST_LINES = 10, 8
_LABELS = {
    Kind.QUEUE: "queued",
    Kind.THROTTLE: "throttled",
    Kind.INBOX: "awaiting a router",
    Kind.ATTEMPT: "in a call",
    Kind.BACKOFF: "back-off",
    Kind.QUESTION: "awaiting an answer",
    Kind.WAIT: "awaiting a fact",
    Kind.LOOK: "reading the world",
}


@dataclass(slots=True)
class _Segment:
    name: str
    parts: list[Part] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return sum(part.seconds for part in self.parts)


def _segments(family: Family, found: Explanation, everything: bool) -> list[_Segment]:
    """Groups the path by step, or by tool if the steps that fit would cover under half of the time."""

    def step_of(part: Part) -> tuple[str, bool]:
        span, run = family[part.run_id].spans[part.span], family[part.run_id].run
        name = step_id_of(span.step) if span.step else span.name.replace("planner: ", "consulted on ")
        while run.id != found.run_id and (parent := run.submission.parent):
            name, run = f"{parent.step}/{name}", family[parent.run_id].run
        # Waiting for a person is a separate segment, or its hours would hide the step's own seconds.
        return name, part.kind in (Kind.QUESTION, Kind.WAIT)

    segments = [_Segment(name, list(parts)) for (name, _), parts in groupby(found.critical_path, step_of)]
    if (
        everything
        or sum(nlargest(_MAX_SEGMENTS, (segment.seconds for segment in segments))) >= found.seconds / 2
    ):
        return segments
    by_tool: dict[str, _Segment] = {}
    for part in found.critical_path:
        span = family[part.run_id].spans[part.span]
        name = f"all calls of {span.name}" if span.kind is Kind.ATTEMPT else f"every {span.kind}"
        by_tool.setdefault(name, _Segment(name)).parts.append(part)
    return list(by_tool.values())


def time_lines(family: Family, found: Explanation, width: int, everything: bool) -> Iterator[Text]:
    if not found.critical_path:
        return
    segments = _segments(family, found, everything)
    longest = nlargest(
        len(segments) if everything else _MAX_SEGMENTS, segments, key=lambda segment: segment.seconds
    )
    shown = set(map(id, longest))
    yield Text(f"Critical path, {format_duration(found.seconds)}", "bold")
    column = min(max(cell_len(one_line(segment.name)) for segment in longest), width // 3)
    for segment in segments:
        if id(segment) in shown:
            layer = next(iter(totals(segment.parts, lambda part: part.layer)))
            kinds = totals(segment.parts, lambda part: part.kind).items()
            texts = [
                f"{format_duration(s)} {_LABELS.get(kind, kind)}"
                for kind, s in kinds
                if s >= segment.seconds / 20
            ]
            name = one_line(segment.name)
            text = f"{name}{' ' * (column - cell_len(name))}  {', '.join(texts)}"
            line = (
                Text(_amount(segment.seconds, found.seconds))
                .append(f"{layer:<10}", COLOURS[layer])
                .append(text)
            )
            yield cropped(line, width)
    if rest := [segment.seconds for segment in segments if id(segment) not in shown]:
        yield from wrapped(counted(len(rest), "shorter part"), width, _amount(sum(rest), found.seconds))
    layers = sorted(found.layers.items(), key=lambda each: -each[1])
    texts = [f"{layer} {format_duration(s)} ({format_share(s, found.seconds)})" for layer, s in layers if s]
    yield from wrapped(", ".join(texts), width, "  By layer: ")


def _amount(seconds: float, total: float) -> str:
    return f"  {format_duration(seconds):>6} {format_share(seconds, total):>4}  "


def cost_lines(cost: Spending, width: int, everything: bool) -> Iterator[Text]:
    spent = cost.total.usd or cost.total.tokens
    yield from wrapped(f"Cost: {format_cost(cost.total) if spent else 'none reported'}", width, style="bold")
    if cost.planner.usd or cost.planner.tokens:
        yield from wrapped(f"planner: {format_cost(cost.planner)}", width, "  ")
    for noun, costs in (("step", cost.steps), ("child run", cost.children)):
        costliest = sorted(costs.items(), key=lambda each: (-each[1].usd, -each[1].tokens)) if spent else []
        for name, each in costliest if everything else costliest[:_MAX_COST_LINES]:
            note = ", counted in its step" * (costs is cost.children)
            yield from wrapped(f"{noun} {name}: {format_cost(each)}{note}", width, "  ")
        if not everything and len(costliest) > _MAX_COST_LINES:
            yield Text(f"  and {counted(len(costliest) - _MAX_COST_LINES, f'other {noun}')}")
    if cost.limits:
        texts = [
            _usage_text(name, used, bound)
            for name, used in cost.used.items()
            if (bound := getattr(cost.limits, name)) is not None
            and (name in ("usd", "tokens") or used >= bound / 10 or everything)
        ]
        yield from wrapped(
            ", ".join(texts) or "no limit on cost, and far from the others", width, "  Budget: "
        )


def _usage_text(name: str, used: float, bound: float) -> str:
    if name in ("usd", "seconds"):
        write = dollars if name == "usd" else format_duration
        return f"{write(used)} of {write(bound)}"
    return f"{used:,.0f} of {bound:,.0f} {name}"
