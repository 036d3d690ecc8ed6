"""Amounts as people read them."""

from planbus.common.cost import cost_parts
from planbus_schemas.outcomes import Cost


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    whole = round(seconds)
    for big, small, size, part in (("d", "h", 86_400, 3_600), ("h", "m", 3_600, 60)):
        if whole >= size:
            return f"{whole // size}{big}{whole % size // part:02}{small}"
    return f"{whole // 60}m{whole % 60:02}s"


def format_offset(seconds: float, whole: float) -> str:
    """A moment of a run that lasts `whole`, exact enough to tell it from its neighbours."""
    if whole < 60:
        return f"{seconds:6.3f}s"
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes // 60:{len(str(int(whole + 1) // 3600))}}:{minutes % 60:02}:{tenths / 10:04.1f}"


def format_share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole > 0 else "0%"


def format_cost(cost: Cost) -> str:
    return " and ".join(reversed(cost_parts(cost))) or "nothing"


def format_times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")
