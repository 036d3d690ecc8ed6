import threading

import planbus
from planbus import Plan, Step
from support.services import asked


async def test_a_write_that_runs_past_its_timeout_is_not_fallen_back_from_and_its_late_result_counts(nats):
    app, release, charged = planbus.App(), threading.Event(), []

    @app.tool(effect="write", idempotent=True, timeout=0.05)
    def first() -> str:
        release.wait(60)
        return "first"

    @app.tool(effect="write")
    def second() -> None:
        charged.append("second")

    plan = Plan([Step("a", "first", fallbacks=[planbus.Action(tool="second")])], answer="${a}")
    async with app.serve(policy={"retries": {"attempts": 1}}), planbus.connect() as client:
        run = await client.submit(plan=plan)
        (question,) = await asked(run)
        release.set()
        assert (question.kind, (await run.result()).answer, charged) == ("unknown_outcome", "first", [])
