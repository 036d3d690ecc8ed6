import pytest

import planbus
from planbus.runs.conversation import MAX_CONVERSATION_LENGTH, MAX_MESSAGE_LENGTH
from support.services import asked


async def test_a_follow_up_is_given_the_earlier_runs_of_its_own_principal_once_they_have_ended(nats):
    app, heard, replies = planbus.App(), {}, {}

    @app.planner
    async def plan(state):
        heard[state.goal] = [(message.role, message.content) for message in state.messages]
        if state.goal == "book" and not state.answers:
            return planbus.Ask("Where to?")
        if state.goal == "cheaper":
            return planbus.GiveUp("nothing is cheaper")
        return planbus.Answer({"usd": 90} if state.goal == "book" else "x" * 50_000)

    ann = {"user": "ann"}
    async with app.serve(), planbus.connect() as client:
        run = await client.submit("book", principal=ann)
        (question,) = await asked(run)
        with pytest.raises(planbus.PlanbusError, match="Wait for it to end"):
            await client.submit("cheaper", principal=ann, follows=run.id)
        await run.answer(question, "Oslo")
        await run.result()
        with pytest.raises(planbus.PlanbusError, match="another principal"):
            await client.submit("cheaper", principal={"user": "bob"}, follows=run.id)
        with pytest.raises(planbus.PlanbusError, match="no run"):
            await client.submit("cheaper", follows="missing")
        for goal in ["cheaper", "why", "2", "3", "4", "5", "last"]:
            run = await client.submit(goal, principal=ann, follows=run.id)
            replies[goal] = (await run.result()).reply

    assert replies["cheaper"] == "nothing is cheaper"
    assert heard["cheaper"] == [
        ("user", "book"),
        ("assistant", "Where to?"),
        ("user", "Oslo"),
        ("assistant", '{"usd":90}'),
        ("user", "cheaper"),
    ]
    assert heard["why"][-2] == ("assistant", "nothing is cheaper")
    *earlier, goal = heard["last"]
    assert goal == ("user", "last") and ("user", "book") not in earlier
    assert MAX_MESSAGE_LENGTH < sum(len(text) for _, text in earlier) <= MAX_CONVERSATION_LENGTH
    assert earlier[-1][1].endswith("it had 50000 characters)")
