"""What SmolLM3-3B really replied, replayed over the logsearch example's own tools.

After a change to the prompt, record again with `python tests/examples/test_logsearch_model.py MODEL`.
"""

import runpy
import sys
from contextlib import chdir
from pathlib import Path

from planbus import ModelPlanner
from planbus.hosting.app import definition_of
from planbus.models.calling import Model
from planbus.models.guidance import read_guidance
from planbus.models.recording import Recorder, Replayer
from planbus.testing import simulate

REPLIES = Path(__file__).resolve().with_name("logsearch_replies.json")
DEMO = runpy.run_path(str(REPLIES.parents[2] / "benchmarks/model/logsearch_demo.py"))
sys.path.insert(0, str(DEMO["EXAMPLE"]))


def run_with(model):
    with chdir(DEMO["EXAMPLE"]):
        app = runpy.run_path("app.py")["app"]
        definition_of(app).planner = ModelPlanner(model, **read_guidance("instructions.yaml"))
        return simulate(app, DEMO["GOAL"], input={"root": "sample"})


def test_a_real_models_plan_counts_the_matches_in_every_log():
    run = run_with(Replayer(REPLIES))
    assert run.error is None
    assert [call.tool for call in run.calls] == ["find_sources"] + ["search"] * 6
    assert DEMO["shortcoming"](run.status, run.answer) is None
    assert DEMO["shortcoming"](run.status, run.answer[1:])


if __name__ == "__main__":
    REPLIES.unlink(missing_ok=True)
    recorded = run_with(Recorder(Model(sys.argv[1]), REPLIES))
    sys.exit(DEMO["shortcoming"](recorded.status, recorded.answer))
