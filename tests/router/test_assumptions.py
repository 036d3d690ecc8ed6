"""`assumes` in the core, on the simulator's world."""

import pytest

from planbus import Answer, App, Plan, Retry, Step, SyncContext
from planbus.hosting.app import definition_of
from planbus.testing import simulate, sync_context

SOME = {"type": "integer", "minimum": 1}


@pytest.fixture
def app():
    app = App()

    @app.tool
    def book(flight: str = "a") -> str:
        return f"booked {flight}"

    @app.tool(effect="write")
    def stock(key: str, value: int, ctx: SyncContext) -> int:
        return ctx.world.put(key, value).version

    @app.tool(effect="write", idempotent=True)
    def take(ctx: SyncContext) -> int:
        left = ctx.world.update("seats", lambda n: n - 1).value
        app.takes += 1
        if app.takes == 1:
            raise Retry("again")
        return left

    app.takes = 0
    return app


def booking(**fields):
    return Plan([Step("b", "book", assumes={"seats": SOME}, **fields)], answer="${b}")


def planner_triggers(app, reply=None):
    triggers = []

    @app.planner
    def plan(state):
        triggers.extend(state.triggers)
        return reply(state) if reply else Answer({key: fact.value for key, fact in state.facts.items()})

    return triggers


@pytest.mark.parametrize(
    ("facts", "words"), [({"seats": 0}, "is 0 (last written by test)"), ({}, "is absent")]
)
def test_an_assumption_that_does_not_hold_fails_the_run_before_anyone_is_asked(app, facts, words):
    run = simulate(app, plan=booking(optional=True, fallbacks=[{"tool": "book"}]), facts=facts)
    assert (run.error.code, run.calls) == ("contradiction", [])
    assert words in run.error.message and "asks" not in run.transcript


def test_absent_reads_as_null(app):
    plan = Plan([Step("s", "stock", {"key": "k", "value": 1}, assumes={"k": {"type": "null"}})])
    assert simulate(app, plan=plan).status == "succeeded"


@pytest.mark.parametrize("policy", [{}, {"review_plan": True}])
@pytest.mark.parametrize("fields", [{}, {"for_each": [1]}])
def test_a_change_wakes_a_waiting_step_and_shows_the_planner_what_changed(app, policy, fields):
    triggers = planner_triggers(app)
    run = simulate(app, plan=booking(**fields), facts={"seats": 2}, policy=policy)
    assert run.status == "waiting"
    run.world.put("seats", 0)
    assert (run.advance(0).answer, run.calls, run.questions) == ({"seats": 0}, [], [])
    [trigger] = triggers
    change = trigger.change
    assert (trigger.reason, change.key, change.before.value, change.after.value) == (
        "contradiction",
        "seats",
        2,
        0,
    )
    assert "changed from 2 to 0 (last written by test)" in trigger.message


def test_a_deletion_names_who_made_it(app):
    run = simulate(app, plan=booking(), facts={"seats": 2})
    run.world.delete("seats")
    assert "changed from 2 to absent (deleted by test)" in run.advance(0).error.message


def test_a_change_that_still_fits_leaves_the_question_as_it_is(app):
    run = simulate(app, plan=booking(), facts={"seats": 2})
    [question] = run.questions
    run.world.put("seats", 1)
    assert run.advance(0).questions == [question]
    assert run.approve().answer == "booked a"
    [relied] = run._harness.run.tasks["b"].last_call.relied_on
    assert (relied.key, relied.version) == ("seats", 2)


def test_an_approval_that_beats_the_notification_of_a_change_is_void_all_the_same(app):
    planner_triggers(
        app,
        lambda state: (
            booking()
            if state.facts["seats"].value
            else Plan(
                [
                    Step("s", "stock", {"key": "seats", "value": 5}),
                    Step("b", "book", assumes={"seats": SOME}, after=["s"]),
                ],
                answer="${b}",
            )
        ),
    )
    run = simulate(app, plan=booking(), facts={"seats": 2})
    run.world.put("seats", 0)
    run.approve()
    assert [call.step for call in run.calls] == ["s"]
    assert [question.step for question in run.questions] == ["b"]


def test_an_expiry_is_noticed_at_dispatch(app):
    run = simulate(app, plan=booking(), facts={"seats": 2})
    run.world.put("seats", 2, ttl=10)
    assert run.advance(11).approve().error.code == "contradiction"


@pytest.mark.parametrize("fields", [{}, {"for_each": [1]}])
def test_a_change_ends_a_delay(app, fields):
    steps = [
        Step("b", "book", assumes={"seats": SOME}, delay=1000, **fields),
        Step("s", "stock", {"key": "seats", "value": 0}, delay=5),
    ]
    run = simulate(app, plan=Plan(steps), facts={"seats": 2})
    assert (run.error.code, run.elapsed) == ("contradiction", 5)


def test_an_assumption_may_come_true_during_a_delay(app):
    steps = [
        Step("b", "book", assumes={"seats": SOME}, delay=10),
        Step("s", "stock", {"key": "seats", "value": 1}, delay=5),
    ]
    assert simulate(app, plan=Plan(steps), facts={"seats": 0}).approve().status == "succeeded"


def test_a_change_withdraws_a_queued_call(app):
    steps = [
        Step("first", "book"),
        Step("queued", "book", assumes={"seats": SOME}),
        Step("s", "stock", {"key": "seats", "value": 0}, delay=1),
    ]
    run = simulate(
        app,
        plan=Plan(steps),
        facts={"seats": 2},
        policy={"rules": [{"tool": "book", "review": "allow", "rate": 0.1}]},
    )
    assert "changed from 2 to 0" in run.error.message
    assert [call.step for call in run.calls] == ["first", "s"]


def test_keys_may_hold_references_and_only_the_item_that_is_wrong_is_contradicted(app):
    step = Step("b", "book", {"flight": "${item}"}, for_each=["x", "y"], assumes={"seats/${item}": SOME})
    run = simulate(app, plan=Plan([step]), facts={"seats/x": 1, "seats/y": 1})
    run.approve("b[0]")
    run.world.put("seats/x", 0)
    assert run.advance(0).status == "waiting"
    run.world.put("seats/y", 0)
    assert run.advance(0).error.step == "b[1]"


def test_a_retry_is_not_contradicted_by_its_own_write_and_does_not_repeat_it(app):
    run = simulate(
        app, plan=Plan([Step("t", "take", assumes={"seats": SOME})], answer="${t}"), facts={"seats": 1}
    )
    assert (run.answer, len(run.calls), run.world.get("seats").version) == (0, 2, 2)


def test_more_items_than_the_window_each_get_their_fact_read(app):
    step = Step(
        "s", "stock", {"key": "k${item}", "value": 1}, for_each=list(range(700)), assumes={"seats": SOME}
    )
    run = simulate(app, plan=Plan([step]), facts={"seats": 1})
    assert (run.status, len(run.calls)) == ("succeeded", 700)
    assert run.transcript.count("look at") == 700


@pytest.mark.parametrize(
    ("assumes", "words"),
    [
        ({"k": {"minimun": 1}}, "minimum"),
        ({"${nope}": True}, "nope"),
        ({"": True}, "empty key"),
        (["k"], "world keys"),
    ],
)
def test_a_faulty_assumption_rejects_the_plan(app, assumes, words):
    error = simulate(app, plan={"steps": [{"id": "b", "tool": "book", "assumes": assumes}]}).error
    assert error.code == "invalid_plan" and words in error.message


def test_a_tool_alone_has_a_world_in_memory(app):
    ctx = sync_context(facts={"k": 1})
    assert definition_of(app).tools["stock"].fn("k", 5, ctx) == 2
    assert [fact.value for fact in ctx.world.history("k")] == [1, 5]


@pytest.mark.parametrize("field", [{"assumes": {"oncall": True}}, {"expect": True}])
def test_a_bare_true_is_refused_as_it_would_test_nothing(app, field):
    assert (
        '{"const": true}'
        in simulate(app, plan={"steps": [{"id": "b", "tool": "book", **field}]}).error.message
    )
