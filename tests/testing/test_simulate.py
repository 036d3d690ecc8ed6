import asyncio
import gc
import threading

import pytest

from planbus import Answer, App, Ask, Context, PlanbusError, Retry, SyncContext, ToolError
from planbus.hosting.app import definition_of
from planbus.testing import Lost, TimedOut, simulate
from support.story import plan, step


@pytest.fixture
def ledger():
    return []


@pytest.fixture
def app(ledger):
    app = App("shop")

    def find_payment(usd: int) -> int:
        if usd not in ledger:
            raise ToolError("no such payment")
        return usd

    @app.tool(effect="read", timeout=60)
    async def double(n: int = 1) -> int:
        await asyncio.sleep(0)
        return 2 * n

    @app.tool(effect="read")
    def names() -> list[str]:
        return ["real"]

    @app.tool(effect="write", settle=find_payment)
    def pay(usd: int) -> int:
        ledger.append(usd)
        return usd

    @app.tool
    def mail(to: str) -> str:
        return asyncio.run(asyncio.sleep(0, f"mailed {to}"))

    return app


def one(tool, args=None, **fields):
    return plan(step("a", tool, args, **fields), answer="${a}")


async def test_plain_and_async_tools_run_from_inside_an_async_test(app):
    steps = plan(step("a", "double", {"n": 2}), step("b", "mail", {"to": "no. ${a}"}), answer="${b}")
    run = simulate(app, plan=steps).approve()
    assert (run.status, run.answer, run.results["a"]) == ("succeeded", "mailed no. 4", 4)


def test_delays_timeouts_and_back_offs_take_virtual_time(app):
    stubs = {"double": (TimedOut, Retry(after=3600), 5)}
    policy = {"retries": {"backoff": 2, "jitter": 0}}
    run = simulate(app, plan=one("double", delay=86_400), stubs=stubs, policy=policy)
    assert [call.at - 86_400 for call in run.calls] == [0, 62, 3662]
    assert len({call.idempotency_key for call in run.calls}) == 1
    assert (run.answer, run.elapsed) == (5, 86_400 + 3662)


def test_a_step_has_streamed_what_its_last_attempt_did(app):
    attempts = []

    @app.tool(effect="read")
    def tell(ctx: SyncContext) -> None:
        attempts.append(ctx)
        ctx.stream("Attempt ")
        ctx.stream(str(len(attempts)))
        if len(attempts) == 1:
            raise Retry(after=1)

    run = simulate(app, plan=plan(step("a", "tell"), step("b", "double"), answer="${b}"))
    assert run.streamed == {"a": "Attempt 2"}


def test_a_rate_limit_spaces_calls(app):
    run = simulate(app, plan=one("double", {"n": "${item}"}, for_each=[1, 2, 3]), policy={"rate": 0.5})
    assert ([call.at for call in run.calls], run.answer) == ([0, 2, 4], [2, 4, 6])


def test_time_stands_still_while_a_person_is_asked(app):
    run = simulate(app, plan=one("mail", {"to": "ann"}), policy={"approval_expires": 100})
    assert (run.status, run.elapsed) == ("waiting", 0)
    assert (run.advance(99).status, run.elapsed) == ("waiting", 99)
    assert (run.advance(5).error.code, run.elapsed, run.calls) == ("approval_expired", 100, [])


def test_questions_are_named_by_step_or_id(app):
    steps = [step(name, "mail", {"to": name}, optional=True) for name in "abc"]
    run = simulate(app, plan=plan(*steps, answer=["${a}", "${b}", "${c}"]))
    with pytest.raises(PlanbusError, match=r"q1 \(a\), q2 \(b\)"):
        run.approve()
    with pytest.raises(PlanbusError, match="takes no answer"):
        run.reply("false", "a")
    assert run.approve("c").deny("q1").approve(run.questions[0]).answer == [None, "mailed b", "mailed c"]
    with pytest.raises(PlanbusError, match="no open question"):
        run.approve()


def test_a_cancel_runs_the_undos(app, ledger):
    paid = step("a", "pay", {"usd": 5}, undo={"tool": "pay", "args": {"usd": -5}})
    run = simulate(app, plan=plan(paid, step("b", "mail", {"to": "x"}, after=["a"]))).cancel()
    assert (run.status, ledger) == ("cancelled", [5, -5])


def test_a_failure_withdraws_the_calls_queued_behind_it(app, ledger):
    steps = plan(step("a", "double"), step("b", "pay", {"usd": 1}))
    run = simulate(app, plan=steps, stubs={"double": ToolError("no")})
    assert (run.error.code, run.steps["b"].status, ledger) == ("tool_error", "cancelled", [])


@pytest.mark.parametrize("fault", [Lost, TimedOut])
@pytest.mark.parametrize(("took_effect", "attempts"), [(True, 1), (False, 2)])
def test_the_real_settle_finds_out_what_a_fault_left(app, ledger, fault, took_effect, attempts):
    stubs = {"pay": (fault(took_effect=took_effect), definition_of(app).tools["pay"].fn)}
    run = simulate(app, plan=one("pay", {"usd": 9}), stubs=stubs)
    assert (run.answer, ledger, len(run.calls)) == (9, [9], attempts)


async def spending(ctx):
    await ctx.spend(tokens=7)
    return 7


@pytest.mark.parametrize(
    ("stub", "answer"),
    [(3, 3), (lambda: 4, 4), (lambda n: n + 1, 6), (lambda **args: args["n"], 5), (spending, 7)],
)
def test_a_stub_is_a_value_or_a_function_of_the_arguments_it_names(app, stub, answer):
    run = simulate(app, plan=one("double", {"n": 5}), stubs={"double": stub})
    assert (run.answer, run.cost.tokens) == (answer, 7 if stub is spending else 0)


def test_a_list_is_one_result_and_the_last_of_a_tuple_repeats(app):
    run = simulate(app, plan=one("names", for_each=[1, 2, 3]), stubs={"names": (["a", "b"], [])})
    assert run.answer == [["a", "b"], [], []]


def test_a_stub_is_held_to_the_result_schema(app):
    assert simulate(app, plan=one("double"), stubs={"double": "two"}).error.code == "invalid_result"


@pytest.mark.parametrize(
    ("stubs", "message"),
    [
        ({"duble": 1}, 'Did you mean "double"'),
        ({"double": ()}, "is empty"),
        ({"double": [Retry(), 1]}, "write a tuple"),
        ({"double": lambda m: 1}, 'takes "m", which the tool does not'),
    ],
)
def test_a_stub_that_cannot_work_is_refused_with_the_fix(app, stubs, message):
    with pytest.raises(PlanbusError, match=message):
        simulate(app, plan=one("double"), stubs=stubs)


@pytest.mark.parametrize(
    "tools", [{"double": {}}, {"pay": {"args": {"properties": {"usd": {"maximum": 5}}}}}]
)
def test_the_grant_binds(app, ledger, tools):
    run = simulate(app, plan=one("pay", {"usd": 6}), grant={"tools": tools})
    assert (run.error.code, run.calls, ledger) == ("not_granted", [], [])


def test_a_plan_file_meets_the_apps_checks_and_the_submissions_bounds(app, tmp_path):
    app.check(lambda plan: "too long" if len(plan.steps) > 1 else None)
    (path := tmp_path / "plan.yaml").write_text(
        'steps: [{id: a, tool: double, args: {n: "${input.n}"}}]\nanswer: ${a}'
    )
    assert simulate(app, plan=path, input={"n": 4}).answer == 8
    assert "may not use" in simulate(app, plan=path, input={"n": 4}, tools=["pay"]).error.message
    assert simulate(app, plan=path, input={"n": 4}, limits={"steps": 0}).error.code == "invalid_plan"
    assert "too long" in simulate(app, plan=plan(step("a", "double"), step("b", "double"))).error.message


def test_an_async_planner_asks_and_receives_the_reply(app):
    @app.planner
    async def planner(state):
        return Answer(state.answers[0]) if state.answers else Ask("how many?", {"type": "integer"})

    run = simulate(app, "count")
    with pytest.raises(PlanbusError, match="does not fit"):
        run.reply("many")
    assert run.reply(3).answer == 3


def test_once_outlasts_a_question_and_tools_see_the_principal():
    app, effects = App(), []

    @app.tool(effect="write")
    def book(ctx: SyncContext) -> str:
        ctx.once("hold", lambda: effects.append(ctx.principal["user"]))
        return ctx.ask("seat?")

    run = simulate(app, plan=one("book"), principal={"user": "ann"}).reply("12A")
    assert (run.answer, effects) == ("12A", ["ann"])


def test_a_tool_that_really_hangs_times_out():
    app = App()

    @app.tool(effect="read", timeout=0.01)
    async def hang() -> None:
        await asyncio.Event().wait()

    run = simulate(app, plan=one("hang"))
    assert (run.error.code, len(run.calls)) == ("timeout", 3)


@pytest.mark.parametrize("way_out", ["end", "close", "forget"])
def test_the_lifespan_spans_the_run_on_the_loop_of_its_tools(way_out):
    left = threading.Event()

    async def lifespan():
        yield asyncio.get_running_loop()
        left.set()

    app = App(lifespan=lifespan)

    @app.tool
    async def same_loop(ctx: Context) -> bool:
        return ctx.deps is asyncio.get_running_loop()

    run = simulate(app, plan=one("same_loop"))
    assert not left.is_set()
    if way_out == "end":
        assert run.approve().answer is True
    elif way_out == "close":
        with run:
            pass
        with pytest.raises(PlanbusError, match="closed"):
            run.approve()
    else:
        del run
        gc.collect()
        left.wait(30)
    assert left.is_set()


def test_a_lifespan_that_fails_raises_in_the_test():
    def lifespan():
        raise ConnectionError("no database")

    with pytest.raises(PlanbusError, match="no database"):
        simulate(App(lifespan=lifespan), "anything")


def test_the_clock_stops_when_the_run_ends(app):
    stubs = {"double": TimedOut(), "names": ToolError("no")}
    run = simulate(app, plan=plan(step("a", "double"), step("b", "names")), stubs=stubs)
    assert (run.status, run.elapsed, run.steps["a"].status) == ("failed", 0, "running")


def test_a_question_whose_await_was_forgotten_is_not_taken_for_a_yes():
    app, done = App(), []

    @app.tool(effect="read")
    async def wipe(ctx: Context) -> None:
        if ctx.ask("Really?"):
            done.append("wiped")

    run = simulate(app, plan={"steps": [{"id": "a", "tool": "wipe"}]})
    assert "has to be awaited" in run.error.message and done == []


def test_a_misspelt_name_in_a_policy_or_a_grant_is_named():
    app = App()

    @app.tool(effect="write")
    def refund(usd: int) -> None: ...

    refunding = plan(step("a", "refund", args={"usd": 1}))
    with pytest.raises(PlanbusError, match=r'policy.*"refnud" matches no tool.*Did you mean "refund"'):
        simulate(app, plan=refunding, policy={"rules": [{"tool": "refnud", "review": "deny"}]})
    with pytest.warns(UserWarning, match='grant.*"refnud" matches no tool'):
        simulate(app, plan=refunding, grant={"tools": {"refnud": {}}})
