"""Budgets over time, which runs share through the ledger."""

import pytest

from planbus.policy.ledger import window_at
from planbus.policy.policy import Policy
from planbus_schemas import events as e
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import Answer
from planbus_schemas.outcomes import Cost
from support.story import Replayed, Story, step

ACME, GLOBEX = {"tenant": "acme"}, {"tenant": "globex"}
DAY = 86_400


class Runs:
    def __init__(self, *budgets, **options):
        budgets = [{"per": "tenant", "window": "day"} | each for each in budgets]
        self.bench = Replayed({"budgets": budgets}, **options)

    def start(self, *steps, principal=ACME, **more):
        bench = self.bench.for_run(f"run{len(self.bench.runs)}")
        return Story(*steps, bench=bench, principal=principal, **more)

    def costing(self, usd, principal=ACME):
        return self.start(step("a", estimate={"usd": usd}), principal=principal)

    def spend(self, usd, principal=ACME):
        s = self.costing(usd, principal)
        s.returns("a", cost=Cost(usd))
        return s


def test_a_refusal_names_the_budget_its_use_and_its_reset():
    runs = Runs({"usd": 1})
    runs.spend(0.4), runs.spend(0.4)
    refused = runs.costing(0.4)
    assert (refused.ending, refused.sent) == (("failed", "budget_exceeded"), [])
    assert refused.report.error.message == (
        'The budget of $1.00 per day for tenant "acme" (budgets[0].usd) is spent: $0.80 used, '
        "and the next call is expected to take $0.40. It resets at 1970-01-02 00:00 UTC."
    )


def test_each_tenant_has_its_own_and_it_resets():
    runs = Runs({"usd": 1})
    runs.spend(1)
    assert runs.costing(1, GLOBEX).in_flight == ["a"]
    assert runs.costing(1).ending[1] == "budget_exceeded"
    runs.bench.move_to(DAY)
    assert runs.costing(1).in_flight == ["a"]


@pytest.mark.parametrize(("spent", "ending"), [(0.1, "running"), (0.6, "failed")])
def test_a_call_waits_for_the_reservations_that_stand_in_its_way(spent, ending):
    runs = Runs({"usd": 1})
    first, second = runs.costing(0.6), runs.costing(0.6)
    second.wait(30)
    assert (second.sent, len(second.all(e.AwaitingBudget))) == ([], 1)
    assert len(second.all(e.TimerSet)) < 20
    first.returns("a", cost=Cost(spent))
    second.wait(5)
    assert second.ending[0] == ending


def test_the_calls_of_one_run_reserve_too():
    s = Runs({"usd": 1}).start(step("a", for_each=[*range(9)], estimate={"usd": 0.3}))
    assert len(s.in_flight) == 3


def test_a_cancelled_runs_reservation_is_released():
    runs = Runs({"usd": 1})
    first, second = runs.costing(1), runs.costing(1)
    first.cancel()
    first.withdrawals_finish()
    second.wait(1)
    assert second.in_flight == ["a"]


def test_with_no_estimate_one_call_finds_the_price_and_the_rest_reserve_it():
    runs = Runs({"usd": 1})
    first, *rest = [runs.start(step("a")) for _ in range(6)]
    assert [len(each.sent) for each in (first, *rest)] == [1, 0, 0, 0, 0, 0]
    first.returns("a", cost=Cost(0.25))
    for each in rest:
        each.wait(0.5)
    assert [len(each.sent) for each in rest] == [1, 1, 1, 0, 0]


def test_a_probe_that_hangs_holds_the_next_back_only_for_a_while():
    runs = Runs({"usd": 1})
    _, second = runs.start(step("a")), runs.start(step("a"))
    second.wait(20)
    assert second.in_flight == ["a"]


def test_a_probe_that_hangs_counts_at_the_price_that_another_call_finds():
    runs = Runs({"usd": 1})
    _, second = runs.start(step("a")), runs.start(step("a"))
    second.wait(20)
    second.returns("a", cost=Cost(0.25))
    assert [len(runs.start(step("a")).sent) for _ in range(3)] == [1, 1, 0]


def test_a_tool_that_costs_nothing_is_never_held_back_again():
    runs = Runs({"usd": 1})
    runs.start(step("a", "cache")).returns("a")
    runs.spend(1)
    assert len(runs.start(step("a", "cache", for_each=[*range(9)])).in_flight) == 9


def test_another_tenants_costly_calls_refuse_nothing():
    runs = Runs({"principal": GLOBEX, "usd": 100}, {"usd": 1})
    runs.spend(50, GLOBEX)
    assert runs.start(step("a")).in_flight == ["a"]


def test_one_costly_call_does_not_refuse_the_cheap_ones_after_it():
    runs = Runs({"usd": 1})
    runs.spend(0.1), runs.spend(0.7)
    first, second = runs.start(step("a")), runs.start(step("a"))
    assert (first.in_flight, second.in_flight, second.ending[0]) == (["a"], [], "running")


def test_the_planners_spending_counts_and_is_refused():
    runs = Runs({"tokens": 1000}, planner=True)
    runs.start().decides(Answer("hi"), cost=Cost(tokens=600), model="m")
    refused = runs.start()
    assert (refused.ending[1], refused.consult) == ("budget_exceeded", None)
    assert "600 tokens used" in refused.report.error.message
    [entry] = [each for each in runs.bench.ledger.entries.values() if each.spending]
    assert [(each.model, each.used.tokens) for each in entry.spending if each.model] == [("m", 600)]


def test_under_a_budget_in_dollars_a_model_needs_a_price():
    assert Runs({"usd": 1}, planner=True).start().last(e.Consulted).needs_price
    assert not Runs({"tokens": 1}, planner=True).start().last(e.Consulted).needs_price


def test_a_budget_of_runs_counts_each_once_and_not_the_refused():
    runs = Runs({"runs": 2})
    for _ in range(2):
        s = runs.start(step("a"), step("b", after=["a"]))
        s.returns("a")
        assert s.in_flight == ["b"]
    for _ in range(2):
        assert "2 runs per day" in (message := runs.start(step("a")).report.error.message)
        assert "2 runs used" in message


def test_an_undo_is_never_refused():
    runs = Runs({"usd": 1})
    pay = step("a", "write", estimate={"usd": 1}, undo={"tool": "erase"})
    s = runs.start(pay, step("b", "write", after=["a"], estimate={"usd": 1}))
    s.returns("a", cost=Cost(1))
    assert s.in_flight == ["undo:a"]


def test_runs_with_no_tenant_share_one_budget():
    runs = Runs({"usd": 1})
    runs.spend(1, {})
    assert "for runs with no tenant" in runs.costing(1, {"user": "kim"}).report.error.message


def test_a_number_and_its_text_are_one_tenant():
    runs = Runs({"usd": 1})
    runs.spend(1, {"tenant": 42})
    assert runs.costing(1, {"tenant": "42"}).ending[1] == "budget_exceeded"


def test_users_of_two_tenants_do_not_share_a_budget_and_are_not_named_in_the_ledger():
    runs = Runs({"per": "user", "usd": 1})
    runs.spend(1, ACME | {"user": "kimberly"})
    assert runs.costing(1, ACME | {"user": "kimberly"}).ending[1] == "budget_exceeded"
    assert runs.costing(1, GLOBEX | {"user": "kimberly"}).in_flight == ["a"]
    assert "kimberly" not in repr(runs.bench.ledger.entries)


def test_the_first_budget_for_a_window_and_unit_holds_and_those_of_others_add_to_it():
    runs = Runs({"principal": ACME, "usd": 5}, {"usd": 1}, {"per": "region", "window": "month", "usd": 6})
    runs.spend(5)
    assert "budgets[1]" in runs.costing(2, GLOBEX).report.error.message
    runs.spend(1, GLOBEX)
    assert (
        "$6.00 per month for runs with no region (budgets[2].usd)"
        in runs.costing(1, {"tenant": "new"}).report.error.message
    )


def test_a_principal_that_nearly_matches_gets_the_stricter_of_the_two():
    policy = Policy.parse(
        {
            "budgets": [
                {"per": "tenant", "window": "day", "usd": usd} | more
                for usd, more in [(5, {"principal": ACME}), (1, {})]
            ]
        }
    )
    assert [cap.limit for cap in policy.caps({"tenant": "acme "})] == [5, 1]


@pytest.mark.parametrize(
    ("window", "at", "start", "end"),
    [
        ("week", 1798869064, 1798416000, 1799020800),  # Saturday 2 January 2027, from Monday to Monday.
        ("month", 1835395200, 1832976000, 1835481600),  # 29 February 2028.
        ("day", DAY, DAY, 2 * DAY),
    ],
)
def test_windows_follow_the_calendar(window, at, start, end):
    assert window_at(window, at) == (start, end)


@pytest.mark.parametrize(
    ("budget", "why"),
    [
        ({"window": "day"}, "sets nothing"),
        ({"usd": 1}, "window"),
        ({"window": "daily", "usd": 1}, "day"),
        ({"window": "day", "usd": -1}, "usd"),
        ({"window": "day", "usd": float("nan")}, "usd"),
        ({"window": "day", "dollars": 1}, "dollars"),
        ({"window": "day", "usd": 1, "principal": ACME}, "Add `per`"),
    ],
)
def test_a_bad_budget_is_refused(budget, why):
    with pytest.raises(BadInput, match=why):
        Policy.parse_new({"budgets": [budget]})


@pytest.mark.parametrize(("per", "meant"), [("tennant", "tenant"), ("Tenant", "tenant"), ("users", "user")])
def test_a_misspelt_per_is_refused_as_all_runs_would_count_as_one(per, meant):
    for policy in (
        {"budgets": [{"per": per, "window": "day", "usd": 1}]},
        {"rules": [{"per": per, "rate": 1}]},
    ):
        with pytest.raises(BadInput, match=f'Did you mean "{meant}"'):
            Policy.parse_new(policy)
    assert Policy.parse_new({"rules": [{"per": f"{meant}_id", "rate": 1}]}).rules
