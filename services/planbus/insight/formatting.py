"""Formats durations, fractions, costs and counts for people."""

from planbus.common.cost import cost_parts
from planbus_schemas.outcomes import Cost


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    rounded = round(seconds)
    for big, small, size, part in (("d", "h", 86_400, 3_600), ("h", "m", 3_600, 60)):
        if rounded >= size:
            return f"{rounded // size}{big}{rounded % size // part:02}{small}"
    return f"{rounded // 60}m{rounded % 60:02}s"


def format_offset(seconds: float, total: float) -> str:
    """A time since the start of a run that lasts `total` seconds, precise enough for that length."""
    if total < 60:
        return f"{seconds:6.3f}s"
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes // 60:{len(str(int(total + 1) // 3600))}}:{minutes % 60:02}:{tenths / 10:04.1f}"


def format_share(part: float, total: float) -> str:
    return f"{part / total:.0%}" if total > 0 else "0%"


def format_cost(cost: Cost) -> str:
    return " and ".join(reversed(cost_parts(cost))) or "nothing"


def format_times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")
