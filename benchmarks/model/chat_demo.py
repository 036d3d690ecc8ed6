"""Have a model hold two chats with the refunds example's tools, and check the calls of each turn.

python benchmarks/model/chat_demo.py MODEL
"""

import runpy
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from planbus import ModelPlanner
from planbus.hosting.app import definition_of
from planbus.testing import simulate

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/refunds"
APPROVE = "/approve"
# What the user types, the run's status after it, and the orders whose refunds then wait for approval.
Turn = tuple[str, str, list[int]]
FIVE_TURNS: list[Turn] = [
    ("Hi", "succeeded", []),
    ("How much was order 17?", "succeeded", []),
    ("And order 99?", "failed", []),
    ("Please refund 40 USD of order 17", "waiting", [17]),
    (APPROVE, "succeeded", []),
    ("Thanks, bye", "succeeded", []),
]
CHANGE_OF_MIND: list[Turn] = [
    ("Refund 20 USD of order 17", "waiting", [17]),
    ("No, order 18", "waiting", [18]),
    (APPROVE, "succeeded", []),
]


def chat(model: str, turns: list[Turn], calls: list[tuple[str, int]]) -> list[str]:
    """What went wrong. `calls` are those that must be made, and no other refund may be."""
    app, faults = runpy.run_path(str(EXAMPLE / "app.py"))["app"], []
    definition_of(app).planner = ModelPlanner(model)
    options = {"thread": "t", "principal": {"tenant": "acme"}, "policy": EXAMPLE / "policy.yaml"}
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        simulate(app, turns[0][0], **options) as run,
    ):
        for number, (text, status, waiting) in enumerate(turns):
            if number and text != APPROVE:
                run.send(text)
            elif number and run.questions:
                run.approve()
            asked = [question.args for question in run.questions]
            print(f"> {text}\n{asked or run.messages[-1].content}", flush=True)
            if (run.status, [args.get("order") for args in asked]) != (status, waiting):
                faults.append(f'After "{text}" the run is {run.status}, with {asked} to approve.')
        made = [(call.tool, call.args.get("order")) for call in run.calls]
    if set(calls) - set(made) or [each for each in made if each[0] == "refund"] != calls[-1:]:
        faults.append(f"The calls were {made}, and should be {calls}.")
    return faults


def main(model: str) -> str | None:
    faults = chat(model, FIVE_TURNS, [("find_order", 17), ("find_order", 99), ("refund", 17)])
    faults += chat(model, CHANGE_OF_MIND, [("refund", 18)])
    return "\n".join(faults) or None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
