"""A goal in plain words, a model and an MCP file: no code of the user's."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from cli.harness import APP, calls
from planbus.cli.run import advice
from support.model_server import ModelServer, Says, Status
from support.scripted import give_up, ref
from support.scripted import plan as planning


def echoing(value):
    return planning(step("say", "echo", value=value), answer=ref("say"))


def step(id, tool, /, **args):
    return {"id": id, "why": "it is needed", "tool": tool, "args": args}


def hint(said, verb):
    return next(shlex.split(line)[1:] for line in said.err.splitlines() if f"  planbus {verb} " in line)


@pytest.fixture
def model():
    with ModelServer() as server:
        yield server


@pytest.fixture
def mcp():
    notes = {"command": sys.executable, "args": ["-S", str(Path(__file__).with_name("notes_server.py"))]}
    Path("my mcp.json").write_text(json.dumps({"mcpServers": {"notes": notes}}))
    return ["--mcp", "my mcp.json"]


@pytest.mark.slow
def test_a_goal_is_repaired_left_waiting_and_resumed_by_the_printed_commands(nats, command, model, mcp):
    Path("house.md").write_text("Write in capitals.")
    update = step("put", "notes.update", id=ref("get.id")) | {"fill": ["text"]}
    model.script = [
        planning(step("get", "notes.fnid", title="milk")),
        planning(step("get", "notes.find", title="milk"), update),
        {"text": "OAT MILK"},
        "It is done.",
    ]
    flags = ["--model", f"{model.name},price=1/2", "--fill-model", model.named("small"), *mcp]
    parked = command("run", "Fix my note", *flags, "--instructions", "house.md", "--to", "desk", code=3)
    for words in (
        'plan rejected: step "get"',
        'put: filled {"text": "OAT MILK"}',
        "cost: 360 tokens, $0.00028",
    ):
        assert words in parked.err
    assert calls() == []

    command(*hint(parked, "approve"))
    assert command(*hint(parked, "wait")).out == "It is done.\n"
    assert calls() == ["17 OAT MILK"]
    assert [asked.body["model"] for asked in model.requests] == ["scripted", "scripted", "small", "scripted"]
    assert "Write in capitals." in model.requests[-1].text


@pytest.mark.slow
def test_a_model_replaces_the_code_planner_falls_back_and_is_given_the_run_that_it_follows(
    nats, command, model
):
    model.script = [Status(401), echoing("Paris"), echoing("Two million")]
    flags = [*APP, "--model", model.name]
    assert (
        command("run", "The capital?", *flags, "--model", model.named("spare"), "--id", "r").out == "Paris\n"
    )
    assert model.requests[1].body["model"] == "spare"
    assert command("run", "How many live there?", *flags, "--follows", "r").out == "Two million\n"
    assert "The capital?" in model.requests[2].text
    assert "Paris" in model.requests[2].text


@pytest.mark.slow
@pytest.mark.parametrize(("name", "form"), [("plan.yaml", []), ("plan.json", ["--json"])])
def test_a_plan_that_was_only_made_is_checked_and_run_as_it_was_printed(nats, command, model, name, form):
    odd = ["no", "007", "a: b # c", "two\nlines\n", " \x1b\u202e\U000e0041", {"<<": None, "": 1e-7}]
    steps = step("mark", "add", a=1), step("say", "echo", value=odd)
    model.script = [planning(*steps, answer=ref("say"))]
    made = command("run", "Say: this", *APP, "--model", model.name, "--plan-only", "--id", "r", *form)
    assert calls() == []
    assert "echo" not in [tool["function"]["name"] for tool in model.requests[0].body["tools"]]
    assert made.out.startswith("{" if form else "goal: 'Say: this'\nsteps:\n  - id: mark\n    tool: add\n")
    assert "Plan, of which nothing has run:" in command("show", "r").out
    Path(name).write_text(made.out)
    command("check", name, *APP)
    assert json.loads(command(*(name if word == "FILE" else word for word in hint(made, "run"))).out) == odd
    assert calls() == ["add 1"]


def test_an_answer_that_needs_no_tool_is_still_printed_as_a_plan(nats, command):
    Path("wise.py").write_text(
        "import planbus as p\napp = p.App()\napp.planner(lambda _: p.Answer('Write ${name}.'))"
    )
    Path("plan.yaml").write_text(command("run", "How?", "--app", "wise.py", "--plan-only").out)
    assert command("run", "--plan", "plan.yaml", *APP).out == "Write ${name}.\n"


@pytest.mark.slow
def test_a_model_is_not_offered_what_an_earlier_command_left_in_the_registry(command, model, mcp):
    model.then = give_up("No tool fits.")
    command("run", "Look", *APP, "--model", model.name, code=1)
    command("run", "Look", *mcp, "--model", model.name, code=1)
    assert ["Add two numbers" in asked.text for asked in model.requests] == [True, False]
    assert "notes_find" in model.requests[1].text
    assert "has no planner" in command("run", "Look", *mcp, code=2).err


def test_the_tools_of_an_mcp_file_are_listed_and_checked_against_with_no_server(command, mcp, tmp_path):
    listed = [tool["name"] for tool in json.loads(command("tools", *APP, *mcp, "--json").out)]
    assert {"add", "notes.find", "notes.update"} <= set(listed)
    Path("plan.json").write_text(json.dumps({"steps": [step("a", "notes.find", titel="x")]}))
    assert 'Did you mean "title"?' in command("check", "plan.json", *mcp, code=2).err
    assert not (tmp_path / "planbus-home").exists()


def test_a_goal_that_nothing_would_plan_is_refused_with_the_ways_out(nats, command, monkeypatch):
    monkeypatch.setattr("planbus.cli.run.planners.GRACE_SECONDS", 0)
    error = json.loads(command("run", "Fix my note", "--json", code=2).out)["error"]
    assert error["code"] == "no_planner"
    for way in ("--model NAME", "--mcp FILE", "--app FILE", "--plan FILE"):
        assert way in error["message"]
    assert json.loads(command("runs", "--json").out) == []


def test_a_model_that_its_server_does_not_know_is_bad_input(nats, command, model):
    model.script = [Status(404, "The model `scripted` does not exist")]
    assert "does not exist" in command("run", "go", *APP, "--model", model.name, code=2).err
    assert len(model.requests) == 1


KEYED = ["--model", "openai:m,url=http://127.0.0.1:9/v1,key_env=ABSENT_KEY"]


@pytest.mark.parametrize(
    ("arguments", "saying"),
    [
        (["run", "go", "--model", "gpt"], "names no model"),
        (["run", "go", *KEYED], "ABSENT_KEY"),
        (["planner", *KEYED], "ABSENT_KEY"),
        (["run", "go", *APP, "--instructions", "a.md"], "--instructions goes with the model"),
        (["run", "go", *APP, "--planning", "ahead"], "--planning goes with the model"),
        (["run", "go", *KEYED, "--planning", "later"], '"ahead" or "stepwise"'),
        (["run", "go", *KEYED, "--instructions", "a.md"], "a.md"),
        (["run", "go", "--mcp", "mcp.json"], "no such file"),
        (["run", "go", *KEYED, "--grant", "grant.yaml"], "--mcp FILE"),
        (["run", "--plan", "plan.yaml", "--plan-only"], "planbus check"),
        (["planner"], "--model NAME"),
        (["executor"], "--mcp FILE"),
        (["up", "--to", "desk"], "only a router"),
        (["up", *APP, "--to", "desk"], "Leave out --to"),
    ],
)
def test_a_mistake_is_reported_before_any_server_starts(command, tmp_path, arguments, saying):
    assert saying in command(*arguments, code=2).err
    assert not (tmp_path / "planbus-home").exists()


@pytest.mark.slow
def test_eval_scores_a_model_over_mcp_tools_and_replays_it_without_one(command, model, mcp, tmp_path):
    cases = [
        {"name": "alone", "goal": "Fix it", "expect": {"order": ["notes.find", "notes.update"]}},
        {
            "name": "whole",
            "goal": "Fix it now",
            "run": {"stubs": {"notes.update": "faked"}},
            "expect": {"answer": "faked", "uses": {"tool": "notes.update", "args": {"id": 17}}},
        },
        {"name": "wary", "goal": "Fix it or not", "expect": {"uses_none": "notes.update"}},
    ]
    Path("cases.json").write_text(json.dumps(cases))
    update = step("put", "notes.update", id=ref("get.id"), text="x")
    model.then = planning(step("get", "notes.find", title="milk"), update, answer=ref("put"))
    report = command("eval", "cases.json", *mcp, "--model", model.name, "--record", "tape.json", code=1).out
    assert report.startswith("pass  alone  (120 tokens)\npass  whole  (120 tokens)\nFAIL  wary")
    assert report.endswith("2 of 3 passed (66.6%). Cost: 360 tokens.\n")

    replay = ["eval", "cases.json", *mcp, "--replay", "tape.json"]
    card = json.loads(command(*replay, "--case", "w*", "--threshold", "0.5", "--json").out)
    assert [(trial["case"], trial["passed"]) for trial in card["trials"]] == [
        ("whole", True),
        ("wary", False),
    ]
    assert "ERROR alone" in command(*replay, *APP, code=2).out
    assert 'Did you mean "alone"?' in command(*replay, "--case", "aloen", code=2).err
    assert (len(model.requests), calls(), (tmp_path / "planbus-home").exists()) == (3, [], False)


@pytest.mark.slow
def test_a_model_is_not_silently_passed_over_for_a_planner_that_is_running(nats, command, start, model):
    start("up", *APP).expect("ready")
    model.script = [planning(step("say", "echo", value="mine"), answer=ref("say"))]
    assert command("run", "Say it", "--model", model.name).out == "mine\n"
    model.requests.clear()

    model.script = [give_up("I cannot.")]
    model.then = planning(step("say", "default:echo", value="heard"), answer=ref("say"))
    flags = ["run", "Say it", "--model", model.name, "--to", "trial", "--json"]
    reports = command(*flags, code=1), command(*flags, "--uses", "default:*")
    assert [json.loads(each.out)["reply"] for each in reports] == ["I cannot.", "heard"]
    assert ["default_echo" in asked.text for asked in model.requests] == [False, True]


@pytest.mark.parametrize(
    ("flags", "offered"),
    [
        (["--planning", "stepwise"], {"echo"}),
        (["--planning", "ahead"], {"plan"}),
        (["--plan-only"], {"plan"}),
    ],
)
def test_the_flags_decide_how_a_model_plans(nats, command, model, flags, offered):
    model.script = [give_up("No.")]
    command("run", "Say it", *APP, "--model", model.name, *flags, code=1)
    assert {each["function"]["name"] for each in model.requests[0].body["tools"]} & {
        "echo",
        "plan",
    } == offered


@pytest.mark.parametrize("app", [[], APP])
def test_a_plan_file_needs_only_a_models_name_for_its_prompts(nats, command, model, app, monkeypatch):
    monkeypatch.setattr(advice, "_DELAY_SECONDS", 0)
    Path("plan.yaml").write_text('steps: [{id: p, prompt: "Greet ${input.name}"}]\nanswer: ${p}')
    model.then = Says("Hello", delay=1)
    said = command("run", "--plan", "plan.yaml", "--input", "name=Ada", "--fill-model", model.name, *app)
    assert said.out == "Hello\n" and "none is running" not in said.err
