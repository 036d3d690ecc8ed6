"""An argument that a model had to guess is written again once its source has run."""

import pytest
from pydantic import BaseModel

from planbus import App, ModelPlanner
from planbus.testing import simulate
from support.scripted import Scripted, call, plan, step


class Bill(BaseModel):
    table: str
    total: float
    invoice_id: str


class Converted(BaseModel):
    amount: float


def play(goal, *replies, thread=None):
    app, model = App(), Scripted(*replies)

    @app.tool(effect="read")
    def bill(table: str) -> Bill:
        return Bill(table=table, total=87.5, invoice_id="inv-41")

    @app.tool(effect="read")
    def convert(usd: float) -> Converted:
        return Converted(amount=usd * 2)

    @app.tool(effect="write")
    def pay(usd: float, invoice: str = "", note: str = "", table: str = "", tip: float = 15) -> str:
        return "paid"

    app.planner(ModelPlanner(model, instructions="The fee is 33."))
    return simulate(app, goal, thread=thread), model


GUESSED = {"usd": 64.2, "invoice": "INV-1", "note": "Thanks!"}


@pytest.mark.parametrize(
    "both",
    [
        call("bill", table="A") + call("pay", **GUESSED),
        plan(step("b", "bill", {"table": "A"}, for_each="null", fill=[]), step("p", "pay", GUESSED)),
    ],
)
def test_a_made_up_sum_and_id_never_reach_the_tool(both):
    run, model = play("Pay the bill of table A", both, {"usd": "87.5", "invoice": "inv-41"}, "Paid.")
    assert (run.answer, run.calls[1].args) == ("Paid.", {"usd": 87.5, "invoice": "inv-41", "note": "Thanks!"})
    assert "87.5" in model.told(1) and "Unless the user gave usd" in model.told(1)
    assert [each.name for each in model.prompts[2].turns[-1].calls] == ["bill", "pay"]


@pytest.mark.parametrize(
    ("goal", "args"),
    [
        ("Pay $1,250.50 on INV-7", {"usd": 1250.5, "invoice": "inv-7"}),
        ("Pay two dollars and a tip of 18%", {"usd": 2, "tip": 0.18}),
        ("Pay the fee", {"usd": 33, "tip": 15}),
        ("Pay 20", {"usd": 20, "note": "Words of my own", "table": "B"}),
    ],
)
def test_a_value_that_the_model_was_given_or_that_no_result_could_give_stays(goal, args):
    run, model = play(goal, call("bill", table="A") + call("pay", **args), "Paid.")
    assert (run.calls[1].args, len(model.prompts)) == (args, 2)


def test_a_value_that_the_model_works_out_after_seeing_the_result_stays():
    run, _ = play("Pay half", call("bill", table="A"), call("pay", usd=43.75), "Paid.")
    assert run.calls[1].args == {"usd": 43.75}


def test_a_guess_at_the_result_of_a_step_that_was_itself_guessed_waits_for_that_step():
    both = call("bill", table="A") + call("convert", usd=64.2) + call("pay", usd=58.9)
    run, model = play("Pay the bill of table A in euros", both, {"usd": 87.5}, {"usd": 175}, "Paid.")
    assert [each.args for each in run.calls[1:]] == [{"usd": 87.5}, {"usd": 175}]
    assert "175" in model.told(2)


def test_a_result_of_an_earlier_run_of_the_thread_is_no_guess():
    both = call("convert", usd=3) + call("pay", usd=87.5)
    run, _ = play("Find the bill", call("bill", table="A"), "Found.", both, "Paid.", thread="t")
    assert run.send("Convert 3, and pay that bill").calls[-1].args == {"usd": 87.5}
