"""Where each step stands in the tree: under the last of the steps that it waits for."""

from typing import NamedTuple

from planbus.runs.state import Run, Task

# A chain of thousands of steps must not walk off the screen.
_MAX_DEPTH = 6


class Node(NamedTuple):
    task: Task
    #: For each level from the first below the top: whether a sibling is still to come.
    rails: tuple[bool, ...]
    #: Whether other steps are drawn one level below it.
    branches: bool = False


def lay_out(run: Run) -> list[Node]:
    steps = [task for task in run.tasks.values() if task.parent is None]
    depths = _depths(steps)
    children: dict[Task | None, list[Task]] = {}
    for task in steps:
        sources = [] if task.undoes else [source for source in task.inputs.values() if source in depths]
        children.setdefault(max(reversed(sources), key=depths.__getitem__, default=None), []).append(task)
    nodes = []
    stack = [Node(task, ()) for task in reversed(children.get(None, []))]
    while stack:
        task, rails, _ = stack.pop()
        below = children.get(task, [])
        flat = len(rails) == _MAX_DEPTH
        nodes.append(Node(task, (*rails[:-1], True) if flat and below else rails, bool(below) and not flat))
        for index, child in enumerate(reversed(below)):
            stack.append(Node(child, (*rails[:-1], rails[-1] or index > 0) if flat else (*rails, index > 0)))
    return nodes


def _depths(steps: list[Task]) -> dict[Task, int]:
    """The length of the longest chain that leads to each step, found without recursion."""
    known = set(steps)
    depths: dict[Task, int] = {}
    entered: set[Task] = set()
    stack = list(steps)
    while stack:
        task = stack[-1]
        sources = [source for source in task.inputs.values() if source in known]
        if task not in entered:
            entered.add(task)
            stack += [source for source in sources if source not in entered]
        elif stack.pop() not in depths:
            depths[task] = 1 + max((depths.get(source, 0) for source in sources), default=0)
    return depths
