import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

APP = Path(__file__).parents[1] / "support/forking_app.py"


@pytest.mark.slow
def test_a_tools_children_handle_signals_as_they_do_outside_planbus(tmp_path, nats):
    names = ["in_a_thread", "on_the_loop", "isolated", "in_new_interpreters"]
    steps = [{"id": name, "tool": name, "after": names[:index]} for index, name in enumerate(names)]
    plan = {"steps": steps, "answer": [f"${{{name}}}" for name in names]}
    (path := tmp_path / "plan.json").write_text(json.dumps(plan))
    command = [sys.executable, "-m", "planbus", "run", "--app", APP, "--plan", path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    *forking, fresh = json.loads(done.stdout)
    assert fresh == {"spawn": -signal.SIGTERM, "forkserver": -signal.SIGTERM}
    for found in forking:
        assert set(found["ended"].values()) == {-signal.SIGTERM}, found
        assert (found["pool"], found["usual"]) == (3, True)
