"""Have a model sort the triage example's letters, and compare the tokens of `prompt` with a call by hand.

python benchmarks/model/triage_demo.py MODEL

The tokens are counted by the server's own template and tokenizer, so that part needs llama-server.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from copy import copy
from pathlib import Path

from ruamel.yaml import YAML

from planbus import ModelPlanner
from planbus.hosting.loading import load_app
from planbus.models.chat import Reply
from planbus.testing import simulate
from planbus_schemas.outcomes import Cost

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples/triage"
COMPLAINTS = ["charged-twice.txt", "missing-refund.txt", "wrong-invoice.txt"]
DOCUMENTS, BYTES, MAX_RATIO = 200, 1_500, 1.2
VERDICT = json.dumps({"quote": "", "billing": False})


def sorts_the_letters(model, plan):
    """Without the wait and what follows it, so that the command ends."""
    short = {"steps": plan["steps"][:4], "answer": {"report": "${report}", "tickets": "${ticket}"}}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "plan.json")).write_text(json.dumps(short))
        command = [
            sys.executable,
            "-m",
            "planbus",
            "run",
            "--app",
            EXAMPLE / "app.py",
            "--plan",
            path,
            "--json",
        ]
        command += [
            "--fill-model",
            model,
            "--input",
            f"inbox={EXAMPLE / 'inbox'}",
            "--input",
            f"out={folder}/out",
        ]
        own = {name: value for name, value in os.environ.items() if name != "NATS_URL"}
        printed = subprocess.run(command, env=own | {"PLANBUS_HOME": folder}, stdout=subprocess.PIPE).stdout
        if not (answer := json.loads(printed)["answer"]):
            return False
        print(Path(answer["report"]).read_text(), end="")
    return answer["tickets"] == COMPLAINTS


class Counter:
    """Stands in for the model, and counts what the server would read and write."""

    def __init__(self, server):
        self.server = server

    def count(self, messages):
        prompt = self._post("apply-template", messages=messages)["prompt"]
        return len(self._post("tokenize", content=prompt + VERDICT)["tokens"])

    async def ask(self, prompt):
        turns = [{"role": turn.role, "content": turn.content} for turn in prompt.turns]
        tokens = self.count([{"role": "system", "content": prompt.system}, *turns])
        return Reply(VERDICT, False, Cost(0, tokens), "counter")

    def _post(self, path, **body):
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(f"{self.server}/{path}", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=600) as response:
            return json.load(response)


def token_ratio(server, plan):
    """The documents are pieces of the manual."""
    manual = "".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md")))
    texts = [manual[at : at + BYTES] for at in range(0, DOCUMENTS * BYTES, BYTES)]
    assert len(texts[-1]) == BYTES
    counter, app = Counter(server), copy(load_app(str(EXAMPLE / "app.py")))
    app.planner(ModelPlanner(counter))
    with tempfile.TemporaryDirectory() as folder:
        for number, text in enumerate(texts):
            Path(folder, f"{number}.txt").write_text(text)
        run = simulate(app, plan=plan, input={"inbox": folder, "out": f"{folder}/out"})
    assert (run.status, run.steps["verdict"].attempts) == ("succeeded", DOCUMENTS), run.transcript
    question = plan["steps"][1]["prompt"]
    # With no system message at all, the template would put in a longer one of its own.
    system = {"role": "system", "content": "."}
    asked = (question.replace("${item.text}", text) for text in texts)
    by_hand = sum(counter.count([system, {"role": "user", "content": each}]) for each in asked)
    ratio = run.cost.tokens / by_hand
    print(f"{DOCUMENTS} documents: {run.cost.tokens:,} tokens, and {by_hand:,} by hand: {ratio:.3f} times")
    return ratio


def main(model):
    plan, failed = YAML(typ="safe").load(EXAMPLE / "plan.yaml"), []
    if (local := re.search(r"url=(http://127\.0\.0\.1:\d+)/v1", model)) and token_ratio(
        local[1], plan
    ) > MAX_RATIO:
        failed.append(f"The prompts take over {MAX_RATIO} times the tokens.")
    if not sorts_the_letters(model, plan):
        failed.append(f"The tickets should be {COMPLAINTS}.")
    sys.exit(" ".join(failed) or None)


if __name__ == "__main__":
    main(sys.argv[1])
