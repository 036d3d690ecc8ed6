"""Draws the state diagrams of docs/architecture.md from the router's tables. `make diagrams` writes them."""

import re
from pathlib import Path

from planbus.runs.transitions import RUN_MOVES, STEP_MOVES

PAGE = Path(__file__).parents[2] / "docs/architecture.md"


def diagram(table):
    """The table's first state is the initial one. Moves between the same two states share an arrow."""
    lines = [f"[*] --> {next(iter(table))}"]
    for state, moves in table.items():
        arrows = {}
        for move, target in moves.items():
            label = move.__struct_config__.tag if isinstance(move, type) else move
            arrows.setdefault(target, []).append(label)
        lines += [f"{state} --> {target}: {'<br>'.join(labels)}" for target, labels in arrows.items()]
    return "```mermaid\nstateDiagram-v2\n" + "".join(f"    {line}\n" for line in lines) + "```"


def redrawn(page):
    before, between, after = re.split(r"```mermaid\n.*?```", page, flags=re.S)
    return before + diagram(RUN_MOVES) + between + diagram(STEP_MOVES) + after


if __name__ == "__main__":
    PAGE.write_text(redrawn(PAGE.read_text()))
