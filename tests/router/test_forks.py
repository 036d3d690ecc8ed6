"""What a fork reuses of its source, and what it may not repeat unasked."""

import pytest

from planbus.client.forks import make_fork
from planbus.policy.policy import Policy
from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.intents import Ask, GiveUp
from support.story import Story, step

CHAIN = [
    step("quote", args={"for": "${input.who}"}),
    step("pay", "write", {"usd": "${quote}"}),
    step("ship", "put", after=["pay"]),
    step("aside"),
]


def failed_at_ship(steps=CHAIN, **more):
    story = Story(*steps, answer="${pay}", input={"who": "ann", "note": 1}, **more)
    story.returns("quote", 30)
    story.returns("pay", "receipt")
    story.returns("aside", "later")
    story.fails("ship")
    return story


def reused(story):
    return {key for key, each in story.report.steps.items() if each.reused}


def foreseen(story, **point):
    preview = make_fork(story.bench.records, m.Fork(story.run.id, **point), None, None, None)[1]
    return [(effect.step, effect.fate) for effect in preview.repeats]


def test_by_default_it_goes_on_from_the_failure_and_asks_nothing():
    source = failed_at_ship()
    fork = source.fork()
    assert reused(fork) == {"quote", "pay", "aside"} and fork.in_flight == ["ship"] and foreseen(source) == []
    fork.returns("ship")
    assert fork.ending == ("succeeded", "receipt") and fork.report.forked_from == source.run.id


def test_a_side_effect_that_it_repeats_is_named_and_asked_about_though_policy_allows_it():
    source = failed_at_ship(policy={"rules": [{"review": "allow"}]})
    fork = source.fork(before="pay")
    assert reused(fork) == {"quote", "aside"} and fork.sent == []
    assert foreseen(source, before="pay") == [("pay", "took_effect")]
    assert f'It repeats step "pay" of run {source.run.id}, which took effect' in fork.question("pay").text
    fork.approve("pay")
    assert fork.call("pay").idempotency_key != source.call("pay").idempotency_key


def test_the_approval_of_a_whole_plan_does_not_cover_a_repeat():
    source = failed_at_ship()
    source.bench.policy = Policy.parse(source.bench.policy.as_data() | {"review_plan": True})
    fork = source.fork(before="pay")
    fork.approve()
    assert fork.asking == [("approval", "pay")]


def test_an_edit_runs_the_changed_step_and_what_depends_on_it():
    fork = failed_at_ship().fork(step("quote", args={"for": "bo"}), *CHAIN[1:3])
    assert fork.report.steps.keys() == {"quote", "pay", "ship"} and reused(fork) == set()
    fork.returns("quote", 31)
    assert fork.asking == [("approval", "pay")]


def test_the_same_call_under_another_id_is_a_repeat_too():
    fork = failed_at_ship().fork(step("anew", "write", {"usd": 30}), step("other", "write", {"usd": 5}))
    assert fork.asking == [("approval", "anew")] and fork.in_flight == ["other"]


@pytest.mark.parametrize(
    ("changed", "kept"), [({"who": "bo"}, {"aside"}), ({"note": 2}, {"aside", "quote", "pay"})]
)
def test_a_changed_input_runs_the_steps_that_refer_to_it(changed, kept):
    assert reused(failed_at_ship().fork(input={"who": "ann", "note": 1} | changed)) == kept


def test_what_was_undone_is_not_reused():
    source = failed_at_ship([CHAIN[0], CHAIN[1] | {"undo": {"tool": "erase"}}, *CHAIN[2:]])
    assert "pay" not in reused(source.fork())
    source.returns("undo:pay")
    assert reused(source.fork()) == {"quote", "aside"} and foreseen(source) == [("pay", "undone")]


@pytest.mark.parametrize("point", [{}, {"version": 2}])
@pytest.mark.parametrize(("undo", "kept"), [("returns", set()), ("is_lost", set()), ("fails", {"a"})])
def test_nor_is_what_may_have_been_undone_even_after_the_forks_point(point, undo, kept):
    source = Story(step("a", "write", undo={"tool": "erase"}), planner=True, policy={"on_unknown": "fail"})
    source.returns("a")
    source.plans(step("b", after=["a"]))
    source.fails("b")
    source.decides(GiveUp("no"))
    getattr(source, undo)("undo:a")
    assert source.report.status == "failed" and reused(source.fork(**point)) == kept


def test_a_fork_undoes_only_its_own_work():
    undo = {"undo": {"tool": "erase"}}
    steps = [step("a", "write", {"n": 1}, **undo), step("b", "write", {"n": 2}, after=["a"], **undo)]
    source = Story(*steps)
    source.returns("a")
    source.returns("b")
    fork = source.fork(*steps, step("c", after=["b"]), before="b")
    fork.approve("b")
    fork.returns("b")
    fork.fails("c")
    fork.returns("undo:b")
    assert fork.statuses["a"] == "succeeded" and fork.report.status == "failed"


@pytest.mark.parametrize("how", ["lost", "assumed_failed", "asked", "running", "cut_off"])
def test_a_call_that_may_have_taken_effect_is_asked_about(how):
    policy = {
        "on_unknown": "assume_failed" if how == "assumed_failed" else "fail",
        "retries": {"attempts": 1},
    }
    source = Story(step("a", "put" if how == "cut_off" else "write"), policy=policy)
    if how == "asked":
        source.asks("a")
        source.cancel()
    elif how != "running":
        source.is_lost("a")
    assert foreseen(source) == [("a", "unknown")]
    assert "may have taken effect" in source.fork().question("a").text


def test_the_finished_items_are_reused_and_one_can_be_run_again():
    each = step("each", "write", {"n": "${item}"}, for_each=[1, 2, 3], concurrency=1)
    source = Story(each, answer="${each}")
    source.returns("each[0]", "one")
    source.returns("each[1]", "two")
    source.fails("each[2]")
    fork = source.fork()
    fork.returns("each[2]", "three")
    assert fork.ending == ("succeeded", ["one", "two", "three"])
    again = fork.fork(before="each[0]")
    assert reused(again) == {"each[1]", "each[2]"}
    assert f"of run {source.run.id}," in again.question("each[0]").text


def revised():
    source = Story(planner=True)
    source.decides(Ask("for whom?"))
    source.answer(None, "ann")
    source.plans(step("a"))
    source.returns("a", 1)
    source.plans(step("b", "write", {"n": "${a}"}))
    source.returns("b", 2)
    source.plans(step("c"))
    source.fails("c")
    source.decides(GiveUp("no"))
    return source


def test_the_planner_finds_the_results_of_earlier_versions_and_its_answers():
    fork = revised().fork()
    fork.returns("c", 3)
    assert (fork.state.results, fork.state.answers) == ({"a": 1, "b": 2, "c": 3}, ["ann"])


@pytest.mark.parametrize("point", [{"version": 2}, {"before": "b"}])
def test_it_can_start_at_an_earlier_version_or_a_step_of_one(point):
    fork = revised().fork(**point)
    assert reused(fork) == {"a"} and fork.question("b").args == {"n": 1}


@pytest.mark.parametrize("tools", [[], ["put"], ["put", "read"]])
def test_an_item_that_a_fallback_did_is_reused_under_a_plan_that_has_that_fallback(tools):
    def each(*tools):
        fallbacks = [{"tool": tool} for tool in tools]
        return step("each", "write", {"n": "${item}"}, for_each=[1, 2], concurrency=1, fallbacks=fallbacks)

    source = Story(each("read"), planner=True)
    source.fails("each[0]")
    source.returns("each[0]", "one")
    source.fails("each[1]")
    source.fails("each[1]")
    source.plans(each(*tools), answer="${each}")
    source.cancel()
    fork = source.fork()
    [event] = fork.all(e.StepReused)
    [kept] = event.items.values()
    assert (kept.value, event.definition.fallbacks[kept.route - 1].tool) == ("one", "read")
    assert reused(fork) == {"each[0]"}


def priced():
    """The planner copies the input into one step, and that step's result into a question and another step."""
    source = Story(planner=True, input={"item": "tea", "who": "ann"})
    source.plans(step("quote", args={"of": "tea", "for": "${input.who}"}), step("stock"))
    source.returns("quote", 30)
    source.returns("stock", 5)
    source.decides(Ask("Is 30 all right?"))
    source.answer(None, "yes")
    source.plans(step("pay", "write", {"usd": 30}), answer="${pay}")
    source.returns("pay", "paid 30")
    return source


@pytest.mark.parametrize("point", [{"before": "quote"}, {"input": {"item": "tea", "who": "bo"}}])
def test_what_the_planner_made_of_a_result_goes_with_that_result(point):
    assert foreseen(priced(), before="quote") == [("pay", "took_effect")]
    fork = priced().fork(**point)
    fork.returns("quote", 45)
    assert (fork.state.results, fork.state.answers) == ({"quote": 45, "stock": 5}, [])
    fork.plans(step("pay", "write", {"usd": 45}))
    assert fork.asking == [("approval", "pay")]


def test_the_planner_starts_over_from_an_input_that_only_it_can_have_read():
    for source in priced(), priced().fork():
        fork = source.fork(input={"item": "coffee", "who": "ann"})
        assert fork.consulting == "start" and reused(fork) == set()
    assert "pay" in reused(priced().fork(input={"item": "tea", "who": "ann", "new": 1}))


def test_the_items_of_a_step_that_the_planner_gave_up_take_no_fork_back():
    source = Story(step("each", for_each=[1, 2]), planner=True)
    source.returns("each[0]")
    source.fails("each[1]")
    source.plans(step("instead"), answer="${instead}")
    source.returns("instead", 1)
    assert source.fork().ending == ("succeeded", 1)


def test_an_observed_result_is_shown_again_where_the_plan_that_came_of_it_is_dropped():
    source = Story(step("a"), step("b", observe=True), step("c", "write", after=["b"]), planner=True)
    source.returns("a")
    source.returns("b")
    source.plans(step("d"))
    fork = source.fork(before="a")
    assert fork.consulting == "observation" and "c" not in fork.in_flight


def test_a_result_that_the_planner_never_saw_still_holds_what_follows():
    source = Story(step("a", observe=True), step("b", "write", after=["a"]), planner=True)
    source.returns("a")
    source.cancel()
    fork = source.fork()
    assert fork.consulting == "observation" and fork.sent == []


def test_a_run_that_never_had_a_plan_starts_from_its_goal():
    source = Story(planner=True)
    source.decides(GiveUp("no"))
    assert source.fork().consulting == "start"


@pytest.mark.parametrize(
    ("asked", "message_part"),
    [
        ({"before": "pya"}, 'has no step "pya" to fork before. Did you mean "pay"?'),
        ({"version": 2}, "Choose one from 1 to 1"),
        ({"principal": {"id": "mallory"}}, "the app and the principal of its source"),
        ({"app": "other"}, "the app and the principal of its source"),
    ],
)
def test_the_router_refuses_a_fork_that_cannot_be(asked, message_part):
    fork = failed_at_ship().fork(**asked)
    assert fork.ending == ("failed", "invalid_submission") and message_part in fork.report.error.message
    assert fork.all(e.StepReused) == []


def test_a_source_that_is_missing_or_deleted_is_named():
    assert 'no run "gone" to fork' in Story(fork=m.Fork("gone")).report.error.message
    source = failed_at_ship()
    source.bench.deliver([("client", m.Delete(by="ann"))])
    assert "was deleted by ann" in source.fork().report.error.message
