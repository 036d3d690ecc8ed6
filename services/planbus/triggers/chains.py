"""How many triggered runs led to a write of the world.

The count is in the trace id of a triggered run. Its child runs, its disputes and the clients in its tools all
write under that id, so the count needs no read, and outlives the run's deletion.
"""

from planbus.common.json_values import digest

#: A fact that the last of this many runs writes fires nothing.
MAX_CHAIN = 8


def trace_id_for(seed: str, depth: int) -> str:
    """`depth` is 1 for a run that no triggered run led to. Samplers use the end, so that stays random."""
    rest = digest(seed)[:22]
    return f"{_prefix(depth, rest)}{rest}"


def depth_of(trace_id: str) -> int:
    """0 for a trace that is not a triggered run's."""
    depths = range(1, MAX_CHAIN + 1)
    return next((depth for depth in depths if trace_id[:10] == _prefix(depth, trace_id[10:])), 0)


def _prefix(depth: int, rest: str) -> str:
    return digest([depth, rest])[:10]
