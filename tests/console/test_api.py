import json
import re
from itertools import islice
from pathlib import Path

import pytest

from console.harness import at, step
from support.servers import until


def open_questions(api, *runs):
    found, page = [], {"next": 0}
    while page["next"] is not None:
        page = api.get("v1/questions", limit=2, cursor=page["next"])
        found += [question for question in page["questions"] if question["run_id"] in runs]
    return found


@pytest.mark.slow
def test_a_plan_is_submitted_approved_and_followed_to_its_end(api):
    text = "steps:\n  - {id: pay, tool: send, args: {value: '${input.usd}'}, why: it is owed}\nanswer: ${pay}"
    with api.events("v1/questions/events") as questions:
        run = api.start(plan=text, goal="Pay Ann", input={"usd": 2**70}, principal={"tier": "free"})
        position, question = next(each for each in questions if each[1]["run_id"] == run)
    told = [question[name] for name in ("effect", "args", "why", "goal", "principal")]
    assert told == ["irreversible", {"value": 2**70}, "it is owed", "Pay Ann", {"tier": "free"}]
    assert open_questions(api, run) == [question]
    with api.events(f"{at(run)}/events") as events:
        api.post(f"{at(run)}/questions/{question['id']}/approve", 204, by="ada", reason="checked")
        events = list(events)
    assert [number for number, _ in events] == list(range(1, len(events) + 1))
    data = {event["kind"]: event["data"] for _, event in events}
    assert (data["question_closed"]["by"], data["run_ended"]["answer"]) == ("ada", 2**70)
    with api.events(f"{at(run)}/events", after=3) as rest:
        assert list(rest) == events[3:]
    assert open_questions(api, run) == []
    api.asked(later := api.start(step("pay", "send")))
    with api.events("v1/questions/events", after=position) as questions:
        assert next(questions)[1]["run_id"] == later


def test_a_wrong_response_is_distinguished_from_a_late_one(api):
    asking = step("size", "ask", {"text": "How many?", "schema": {"type": "integer"}})
    question = api.asked(run := api.start(asking, answer="${size}"))
    assert "does not fit" in api.post(f"{question}/answer", 400, value="many")
    assert "no approval" in api.post(f"{question}/approve", 400)
    assert "has no question" in api.post(f"{at(run)}/questions/q99/answer", 404, value=1)
    for _ in range(2):
        api.post(f"{question}/answer", 204, value=3, by="ada")
    assert "already answered by ada" in api.post(f"{question}/answer", 409, value=4)
    assert api.until(run, "succeeded")["answer"] == 3


def test_a_denial_and_a_cancel(api):
    denied, cancelled = (api.start(step("pay", "send")) for _ in range(2))
    api.post(f"{api.asked(denied)}/deny", 204, reason="too much")
    assert "too much" in api.until(denied, "failed")["error"]["message"]
    question = api.asked(cancelled)
    assert api.http.post(f"{at(cancelled)}/cancel").status_code == 202
    api.until(cancelled, "cancelled")
    assert "no longer asked" in api.post(f"{question}/approve", 409)


@pytest.mark.parametrize("run_id", ["a/b?c#d%2F", "<é>", ".."])
def test_any_run_id_can_be_addressed(api, run_id):
    assert api.start(step("a", "echo"), run_id=run_id) == api.start(step("a", "echo"), run_id=run_id)
    assert "another submission" in api.post("v1/runs", 409, goal="else", run_id=run_id)
    assert api.until(f" {run_id}" if run_id == ".." else run_id, "succeeded")["run_id"] == run_id


def test_runs_are_filtered_and_paged(api):
    runs = []
    for number in range(5):
        tool, status = ("fail", "failed") if number % 2 else ("shaky", "succeeded")
        runs.insert(0, api.start(step("a", tool, {"text": "no"}), goal=f"Paged {number}"))
        api.until(runs[0], status)
    pages = [api.get("v1/runs", text="paGED", limit=2)]
    api.until(api.start(step("a", "echo"), goal="Paged, but later"), "succeeded")
    while pages[-1]["next"] is not None:
        pages.append(api.get("v1/runs", text="paGED", limit=2, cursor=pages[-1]["next"]))
    assert [[run["run_id"] for run in page["runs"]] for page in pages] == [runs[:2], runs[2:4], runs[4:]]
    assert [run["run_id"] for run in api.get("v1/runs", text="paged", status="failed")["runs"]] == runs[1::2]
    assert api.get("v1/runs", text="paged", app="other")["runs"] == []


def test_a_revised_run_with_a_child_is_shown_whole(api):
    run = api.start(goal="mend it", limits={"usd": 2})
    child = api.until(run, "waiting")["steps"]["pass_on"]["child"]
    [question] = until(lambda: open_questions(api, run, child))
    assert question["child"]["run_id"] == child
    api.post(f"{at(run)}/questions/{question['id']}/approve", 204)
    api.until(run, "succeeded")
    page = at(run, "page")
    overview = api.get(page)
    assert {node["step"]: node.get("needs") for node in overview["nodes"]} == {
        "try": None,
        "pass_on": ["try"],
    }
    assert (overview["cost"]["used"]["usd"], overview["cost"]["limits"]["usd"]) == (0.5, 2)
    detail = api.get(f"{page}/step", step="try")
    assert (detail["arguments"]["value"], detail["result"]["value"]) == ({"text": "mend it"}, "mend it")
    calls = [
        [span["outcome"] for span in each["attempts"] if span["kind"] == "attempt"]
        for each in (*detail["earlier"], detail)
    ]
    assert calls == [["tool_error"], ["retry", "ok"]]
    versions = api.get(f"{page}/versions")
    assert versions["versions"][1]["triggers"][0]["reason"] == "failure"
    assert versions["changes"]["changed"][0]["changes"][0]["new"] == "shaky"
    assert "tool: fail" in api.get(f"{page}/versions", version=1)["text"]
    bars = api.get(f"{page}/waterfall")["bars"]
    assert {bar["run_id"] for bar in bars} == {run, child}
    assert all(0 <= bar["left"] <= bar["right"] <= 100 for bar in bars)
    assert "plan v2" in [entry["text"] for entry in api.get(f"{at(run)}/explanation")["story"]]


def test_items_are_counted_in_one_node_and_paged(api):
    each = step("each", "shaky", {"text": "${item}"}, for_each="${input.all}", optional=True)
    api.until(run := api.start(each, input={"all": [*"x" * 24, 7]}), "succeeded")
    [node] = api.get(at(run, "page"))["nodes"]
    assert node["items"] == {"succeeded": 24, "failed": 1}
    path = f"{at(run, 'page')}/step"
    assert [item["step"] for item in api.get(path, step="each", offset=23)["items"]] == [
        "each[23]",
        "each[24]",
    ]
    assert [item["step"] for item in api.get(path, step="each", status="failed")["items"]] == ["each[24]"]
    assert api.get(path, step="each[3]")["arguments"]["value"] == {"text": "x"}


def test_a_fork_is_previewed_and_started(api):
    steps = step("a", "echo", {"value": 1}), step("b", "shaky", {"text": "${input.text}"}, after=["a"])
    api.until(run := api.start(*steps, answer="${b}", input={"text": "old"}), "succeeded")
    preview = api.post(f"{at(run)}/fork/preview", 200, before="b")
    assert (preview["reused"], preview["to_run"]) == (["a"], ["b"])
    assert "nope" in api.post(f"{at(run)}/fork", 400, before="nope")
    report = api.until(api.post(f"{at(run)}/fork", 202, input={"text": "new"})["run_id"], "succeeded")
    assert (report["answer"], report["forked_from"], report["steps"]["a"]["reused"]) == ("new", run, True)
    assert report["reply"] == "new"


def test_the_world_is_listed_with_history_disputes_and_provenance(api):
    notes = [("w/b", 1, None), ("w/b", 2, None), ("w/b", 3, None), ("w/a?", 1, "ann"), ("w/a?", 2, "bob")]
    steps = [
        step(f"n{i}", "note", {"key": key, "value": value, "author": by}, after=[f"n{i - 1}"] * bool(i))
        for i, (key, value, by) in enumerate(notes)
    ]
    api.until(run := api.start(*steps), "succeeded")
    first = api.get("v1/world/facts", prefix="w/", limit=1)
    api.until(api.start(step("n", "note", {"key": "w/0", "value": 0})), "succeeded")
    second = api.get("v1/world/facts", prefix="w/", offset=1, at=first["revision"])
    assert [fact["key"] for page in (first, second) for fact in page["facts"]] == ["w/a?", "w/b"]
    [disputed] = api.get("v1/world/facts", prefix="w/", disputed=True)["facts"]
    assert [belief["author"] for belief in disputed["beliefs"]] == ["ann", "bob"]
    history = api.get("v1/world/history", key="w/b", limit=2)
    older = api.get("v1/world/history", key="w/b", cursor=history["next"])
    assert [fact["value"] for fact in history["versions"] + older["versions"]] == [3, 2, 1]
    writer = api.get("v1/world/why", key="w/b", version=2)["step"]
    assert (writer["run_id"], writer["step"], writer["inputs"][0]["step"]) == (run, "n1", "n0")
    assert api.get("v1/world/facts", run=run)["facts"] == []


def test_agents_and_tools(api):
    def census():
        """A heartbeat may be late on a busy machine."""
        found = api.get("v1/agents")
        return len(found["agents"]) == 3 and found

    found = until(census)
    assert {agent["role"] for agent in found["agents"]} == {"router", "planner", "executor"}
    assert {pool["name"]: pool["alive"] for pool in found["pools"]}["desk:send"] == 1
    assert {tool["name"]: tool["effect"] for tool in api.get("v1/tools")["tools"]}["send"] == "irreversible"
    assert api.get("page/deployment")["planners"] == ["desk"]


def test_changes_name_the_run(api):
    with api.events("page/changes") as changes:
        next(changes)
        run = api.start(step("n", "note", {"key": "changed", "value": 1}), step("pay", "send"))
        heard = set()
        for _, changed in islice(changes, 100):
            heard |= {*changed["runs"], *(name for name in ("world", "questions") if changed[name])}
            if heard >= {run, "world", "questions"}:
                return
    pytest.fail(f"heard only of {heard}")


def test_a_running_step_has_its_latest_progress(api):
    with api.events("page/changes"):
        run = api.start(step("a", "toil", {"text": "half way"}))
        [word] = until(
            lambda: [it["progress"] for it in api.get(at(run, "page"))["nodes"] if "progress" in it]
        )
    api.post(f"{at(run)}/cancel")
    assert (word["message"], word["done"], word["total"]) == ("half way", 1, 4)


def test_a_failure_is_attributed_to_its_root_cause(api):
    api.until(run := api.start(step("a", "fail", {"text": "no"})), "failed")
    overview = api.get(at(run, "page"))
    assert (overview["error"]["layer"], overview["failure"]["layer"]) == ("planner", "executor")


def test_no_route_shows_a_secret(api):
    secret = "hunter2-the-password"
    steps = step("in", "login", {"password": secret}), step("out", "fail", {"text": "no ${in.echo}"})
    run = api.start(*steps, goal=f"Log in with {secret}", input={"copy": secret})
    question, page = api.asked(run), at(run, "page")
    seen = [open_questions(api, run), api.get(page), api.get(f"{page}/step", step="in")]
    assert seen[0][0]["args"] == {"password": "***"}
    api.post(f"{question}/approve", 204)
    seen += [api.until(run, "failed"), api.get(f"{at(run)}/explanation"), api.get("v1/runs", text=run)]
    seen += [api.get(f"{page}{tail}") for tail in ("", "/waterfall", "/versions")]
    seen += [
        api.get(f"{page}/step", step=key, whole=whole) for key in ("in", "out") for whole in (True, False)
    ]
    seen += [api.get(f"v1/world/{name}", key="leak/login") for name in ("history", "why")]
    seen += [api.get("v1/world/facts", prefix="leak/"), api.post(f"{at(run)}/fork/preview", before="in")]
    with api.events(f"{at(run)}/events") as events:
        seen.append(list(events))
    for document in seen:
        assert "***" in json.dumps(document) and secret[:5] not in json.dumps(document)
    assert api.get("v1/runs", text=secret)["runs"] == []
    as_shown = api.get(f"{page}/versions")["text"]
    assert "those very characters" in api.post(f"{at(run)}/fork", 400, plan=as_shown)


@pytest.mark.parametrize(
    ("body", "saying"),
    [
        (b"", "Give a goal"),
        (b"goal=x", "Send a JSON object"),
        (b'{"gaol": "x"}', "gaol"),
        (b'{"goal": "\xff"}', "Cannot read the body"),
        (b'{"goal": "x", "input": {"a": ' + b"[" * 100_000, "Cannot read the body"),
        (b'{"goal": "x", "app": "a b"}', "cannot be an app name"),
        (b'{"goal": "x", "run_id": "a b"}', "cannot be a run id"),
        (b'{"goal": "x", "limits": {"ussd": 1}}', "usd"),
        (b'{"plan": "steps:\\n  - [\\n"}', "Cannot read the plan, line"),
        (b'{"plan": {"steps": [{"id": "a", "tool": "t", "arg": 1}]}}', 'step "a"'),
    ],
    ids=range(10),
)
def test_a_bad_submission_is_refused_with_its_cause(api, body, saying):
    response = api.http.post("v1/runs", content=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "bad_input")
    assert saying in response.json()["error"]["message"]


def test_bad_parameters_and_missing_things_are_named(api):
    assert 'Did you mean "status"' in api.get("v1/runs", 400, staus="failed")
    assert "`status` cannot be" in api.get("v1/runs", 400, status="done")
    assert "<= 500" in api.get("v1/runs", 400, limit=501)
    assert "`key`" in api.get("v1/world/history", 400)
    assert "no key" in api.get("v1/world/why", 404, key="null")
    for tail in ("", "/events", "/explanation"):
        assert 'no run "nope"' in api.get(f"v1/runs/nope{tail}", 404)
    assert 'no run "nope"' in api.post("v1/runs/nope/cancel", 404)
    assert api.http.get("v1/nope").json()["error"]["code"] == "not_found"
    assert api.http.delete("v1/runs").headers["allow"] == "GET, POST"


def test_the_manual_lists_exactly_the_routes_that_are_kept(api):
    manual = (Path(__file__).parents[2] / "docs/http-api.md").read_text()
    described = {
        (method.upper(), path.removeprefix("/api/v1"))
        for path, operations in api.description["paths"].items()
        for method, operation in operations.items()
        if operation["tags"] == ["v1"]
    }
    assert set(re.findall(r"^\| `(GET|POST|PUT|DELETE) (\S+)`", manual, re.M)) == described


def test_a_closed_question_says_who_closed_it_and_hides_a_secret_answer(api):
    schema = {"type": "object", "properties": {"pin": {"type": "string", "format": "password"}}}
    path = api.asked(run := api.start(step("a", "ask", {"text": "Who?", "schema": schema})))
    state = f"{at(run, 'page')}/questions/q1"
    assert api.get(state)["closed"] is None
    api.post(f"{path}/answer", value={"user": "ann", "pin": "7310"}, by="ada")
    closed = {"question": "q1", "how": "answered", "by": "ada", "value": {"user": "ann", "pin": "***"}}
    assert api.get(state)["closed"] == closed
    assert "no question" in api.get(f"{at(run, 'page')}/questions/q2", 404)


def test_a_submission_has_the_plan_that_was_given_and_none_of_the_planner(api):
    api.asked(planned := api.start(goal="child: hello"))
    api.post(f"{at(planned)}/cancel")
    api.until(given := api.start(step("a", "echo")), "succeeded")
    plans = [api.get(f"{at(run, 'page')}/submission")["plan"] for run in (planned, given)]
    assert plans == [None, "steps:\n  - id: a\n    tool: echo\nanswer: done\n"]
