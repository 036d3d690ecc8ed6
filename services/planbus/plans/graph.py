"""Topological order of steps. Nothing here recurses, and each edge is visited a fixed number of times."""

from collections.abc import Iterator, Mapping

Needs = Mapping[str, list[str]]


def in_order(needs: Needs) -> list[str]:
    """The steps, each after those that it needs. Those that are in a cycle, or need one, are left out.

    A need that is not itself a key counts as met.
    """
    unmet = dict.fromkeys(needs, 0)
    dependents: dict[str, list[str]] = {}
    for name, needed in needs.items():
        for other in needed:
            if other in unmet:
                unmet[name] += 1
                dependents.setdefault(other, []).append(name)
    ordered = [name for name, count in unmet.items() if not count]
    for name in ordered:
        for dependent in dependents.get(name, ()):
            unmet[dependent] -= 1
            if not unmet[dependent]:
                ordered.append(dependent)
    return ordered


def cycles(needs: Needs, ordered: list[str]) -> Iterator[list[str]]:
    """Cycles that share no step, among those that `in_order` left out. Each step needs the next."""
    unordered = needs.keys() - ordered
    visited: set[str] = set()
    for name in needs:
        trail: list[str] = []
        while name in unordered and name not in visited:
            visited.add(name)
            trail.append(name)
            name = next(other for other in needs[name] if other in unordered)
        if name in trail:
            yield trail[trail.index(name) :]
