"""A model sees and uses other apps only as far as its app's `uses` says."""

import pytest

from planbus import Answer, App, ModelPlanner, Plan, PlanbusError, Step, ToolError, Wait
from planbus.cli.app_options import AppOptions
from planbus.hosting.app import definition_of
from planbus.testing import simulate
from support.scripted import Scripted, call, give_up, plan, ref, step

SALARY = {"tool": "hr:set_salary", "args": {"usd": 1}}
CHILD = {"id": "s", "why": "", "app": "hr", "goal": "Raise it"}


def hr():
    app = App("hr")

    @app.tool(effect="write")
    def set_salary(usd: int) -> int:
        """Change what somebody is paid."""
        return usd

    @app.tool(effect="read")
    def holidays() -> int:
        return 30

    @app.planner
    def personnel(state):
        """Personnel matters."""
        return Answer("raised")

    return app


def bot(planner, uses=()):
    app = App("bot", uses=uses)

    @app.tool(effect="write")
    def greet(fail: bool = False) -> str:
        if fail:
            raise ToolError("nobody there")
        return "hello"

    app.planner(planner)
    return app


def play(*replies, uses=(), **options):
    model = Scripted(*replies)
    return simulate(bot(ModelPlanner(model), uses), "Hi", apps=[hr()], **options), model


def offered(model):
    everything = str(model.prompts)
    return [word for word in ("set_salary", "holidays", "Personnel") if word in everything]


@pytest.mark.parametrize(
    ("uses", "seen"),
    [
        ([], []),
        (["hr:holidays"], ["holidays"]),
        (["hr:*"], ["set_salary", "holidays"]),
        (["hr"], ["Personnel"]),
        (["*"], ["Personnel"]),
        (["*:*", "h*"], ["set_salary", "holidays", "Personnel"]),
    ],
)
def test_a_model_is_offered_what_uses_adds(uses, seen):
    assert offered(play(give_up(), uses=uses)[1]) == seen


@pytest.mark.parametrize(
    ("written", "uses"),
    [
        (step("s", **SALARY), "hr:set_*"),
        (step("s", "greet", {"fail": True}, fallbacks=[SALARY]), "hr:*"),
        (step("s", "greet", undo=SALARY), "hr:*"),
        (CHILD, "hr"),
        (step("s", "hr", {"goal": "Raise it"}), "hr"),
    ],
)
def test_a_models_plan_runs_nothing_of_another_app_unasked(written, uses):
    run, _ = play(plan(written, answer=ref("s")), uses=["hr:holidays"])
    assert (run.error.code, run.calls, run.steps) == ("invalid_plan", [], {})
    assert play(plan(written, answer=ref("s")), uses=[uses])[0].status == "succeeded"


@pytest.mark.parametrize(
    "reply",
    [
        call("find_tools", query="change salary paid"),
        give_up("Nothing changes a salary."),
        plan(step("s", "set_salry")),
        call("hr_set_salry", usd=1),
        plan(step("s", "bot:nothing")),
        plan(CHILD | {"app": "h"}),
    ],
)
def test_neither_a_search_nor_the_hint_in_a_rejection_shows_another_app(reply):
    run, model = play(reply, give_up())
    assert (run.error.code, offered(model)) == ("gave_up", [])
    assert "'hr'" not in model.told()


def test_a_model_may_name_its_own_tool_in_full():
    assert play(plan(step("s", "bot:greet"), answer=ref("s")))[0].answer == "hello"


def test_a_model_that_a_code_planner_consults_is_held_to_the_same():
    model = Scripted(plan(step("s", **SALARY), answer=ref("s")))

    async def delegate(state):
        return await ModelPlanner(model)(state)

    assert simulate(bot(delegate), "Hi", apps=[hr()]).calls == []
    assert simulate(bot(delegate, ["hr:*"]), "Hi", apps=[hr()]).answer == 1


def test_a_code_planner_still_sees_and_names_any_tool():
    def code(state):
        assert "hr:set_salary" in state.tools and "hr" in state.apps
        return Plan([Step("s", **SALARY)], answer="${s}")

    assert simulate(bot(code), "Hi", apps=[hr()]).answer == 1


@pytest.mark.parametrize(("usd", "paid"), [(1, [{"usd": 1}]), (9, [])])
def test_a_model_may_keep_a_submitted_step_of_another_app_and_not_change_it(usd, paid):
    submitted = {"steps": [step("g", "greet", observe=True), step("s", **SALARY, after=["g"])]}
    kept = step("s", "hr:set_salary", {"usd": usd}, after=["g"])
    run, _ = play(plan(kept, answer=ref("s")), plan=submitted)
    assert [call.args for call in run.calls[1:]] == paid


@pytest.mark.parametrize("uses", ["hr:*", [""], ["hr:a:b"], ["hr, billing"], [App("hr")], ["a"] * 1_001])
def test_a_misshapen_uses_is_refused_with_the_forms_that_it_takes(uses):
    with pytest.raises(PlanbusError, match='as in "billing:refund"'):
        App(uses=uses)


def test_the_flag_adds_to_the_files_uses(tmp_path):
    (tmp_path / "scoped.py").write_text('import planbus\napp = planbus.App("bot", uses=["hr"])\n')
    source = AppOptions(str(tmp_path / "scoped.py"), models=["openai:any"], uses=["hr:holidays"])
    app, model = source.load(), Scripted(give_up())
    definition_of(app).planner = ModelPlanner(model)
    simulate(app, "Hi", apps=[hr()])
    assert offered(model) == ["holidays", "Personnel"]
    with pytest.raises(PlanbusError, match="--uses goes with the model"):
        AppOptions(uses=["hr"]).load()


FACTS = {"acme/salary": "acme's secret", "globex/parcel": "has arrived"}
GLOBEX = {"tenant": "globex", "user": "bob-the-user"}


def waiting_for(key):
    return plan({"id": "w", "wait": {"fact": key, "timeout": 5}}, answer=ref("w"))


@pytest.mark.parametrize(
    "written",
    [waiting_for("acme/salary"), plan(step("g", "greet", assumes={"acme/salary": {"type": "null"}}))],
    ids=["wait", "assumes"],
)
def test_a_model_names_no_fact_in_a_tenants_run_that_has_no_world(written):
    run, model = play(written, principal=GLOBEX, facts=FACTS)
    assert run.error.code == "invalid_plan"
    assert "must pass `world`" in run.error.message
    assert "acme's secret" not in str(model.prompts)
    assert "bob-the-user" not in str(model.prompts)


@pytest.mark.parametrize("options", [{}, {"principal": GLOBEX, "world": {"read": ["globex/*"]}}])
def test_a_model_may_wait_in_a_run_with_a_world_or_with_no_tenant(options):
    assert play(waiting_for("globex/parcel"), facts=FACTS, **options)[0].answer == "has arrived"


@pytest.mark.parametrize("key_is_kept", [True, False])
def test_a_model_may_keep_a_submitted_wait_only_with_the_step_that_gives_its_key(key_is_kept):
    given = [
        Step("first", "greet", {"fail": True}),
        Step("key", "greet", after=["first"]),
        Step("w", wait=Wait(fact="${key}"), after=["key"]),
    ]
    key = step("key", "greet", after=["first"]) if key_is_kept else {"id": "key", "prompt": "Say acme/salary"}
    wait = {"id": "w", "wait": {"fact": "${key}"}, "after": ["key"]}
    revision = plan(step("first", "greet", {"fail": False}), key, wait, answer=ref("w"))
    run, _ = play(revision, plan=Plan(given), principal=GLOBEX, facts=FACTS | {"hello": "greeted"})
    assert run.answer == "greeted" if key_is_kept else "must pass `world`" in run.error.message


def test_a_code_planner_sees_the_principal_and_may_wait_for_its_tenants_fact():
    def planner(state):
        return Plan([Step("w", wait=Wait(fact=f"{state.principal['tenant']}/parcel"))], answer="${w}")

    assert simulate(bot(planner), "Hi", principal=GLOBEX, facts=FACTS).answer == "has arrived"
