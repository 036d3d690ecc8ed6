"""What the lines, the tree and the questions say of fills and child runs."""

from planbus import App, Plan, Step
from planbus.cli.render.questions import describe
from planbus.cli.render.tree import Tree
from planbus.insight.narration import narrate
from planbus.testing import simulate


def test_a_fill_and_a_childs_question_are_shown_with_where_they_come_from():
    home, team = App(), App("team")
    home.tool(name="draft", effect="read")(lambda text: text)
    team.tool(name="send")(lambda: None)
    team.planner(lambda state: Plan([Step("out", "send")], answer="sent"))
    plan = Plan([Step("write", "draft", fill=["text"]), Step("job", app="team", goal="Send ${write}")])
    with simulate(home, plan=plan, apps=[team], fills={"write": {"text": "hi"}}) as simulation:
        run, records = simulation._harness.run, simulation._harness.records
        told = "\n".join(narrate(run, event, 0) or "" for record in records for event in record.events)
        (child,) = run.children
        assert 'write: filled {"text": "hi"}' in told
        assert f"job: starts child run {child} of app team" in told
        assert "job: its child run of app team asks q1" in told
        assert f"asked by:  app team, in child run {child}" in describe(simulation.questions[0])
        assert f"team:@run  child run {child}" in Tree().render(run, 0, max_rows=None)[-1].plain
