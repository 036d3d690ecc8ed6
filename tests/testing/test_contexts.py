import pytest

from planbus import Context, PlanbusError, SyncContext, ToolError
from planbus.app.context import OnceInterrupted
from planbus.testing import Asking, context, sync_context


async def test_an_async_tool_gets_a_real_context_that_records_what_it_reports():
    async def tool(ctx: Context):
        await ctx.progress("half", done=1, total=2)
        await ctx.spend(usd=0.1, tokens=3)
        await ctx.spend(usd=0.2)
        ctx.stream("So far, ")
        ctx.stream("so good")
        await ctx.replan("there are two")
        return ctx.principal, ctx.deps, ctx.idempotency_key, await ctx.ask("which?")

    ctx = context(principal={"tier": "free"}, deps="db", answers=["left"], idempotency_key="k")
    assert isinstance(ctx, Context)
    assert await tool(ctx) == ({"tier": "free"}, "db", "k", "left")
    assert (ctx.progress_reports, ctx.streamed) == ([("half", 1, 2)], "So far, so good")
    assert (ctx.cost.usd, ctx.cost.tokens) == (0.3, 3)
    assert (ctx.replan_reason, ctx.question) == ("there are two", None)


def test_an_effect_in_once_happens_once_over_two_questions():
    effects = []

    def tool(ctx: SyncContext):
        held = ctx.once("hold", lambda: effects.append("hold") or [7])
        held.append(8)
        return held, ctx.ask("seat?"), ctx.ask("meal?")

    ctx = sync_context()
    for text, value in [("seat?", "12A"), ("meal?", "fish")]:
        with pytest.raises(Asking):
            tool(ctx)
        assert ctx.question.text == text
        ctx.answer(value)
    assert tool(ctx) == ([7, 8], "12A", "fish")
    assert effects == ["hold"]


def test_once_may_be_tried_again_after_a_tool_error_but_not_after_a_crash():
    def refuse():
        raise ToolError("no")

    ctx = sync_context()
    with pytest.raises(ToolError):
        ctx.once("pay", refuse)
    with pytest.raises(ZeroDivisionError):
        ctx.once("pay", lambda: 1 / 0)
    with pytest.raises(OnceInterrupted):
        ctx.once("pay", lambda: 1)


def test_an_answer_needs_a_question_that_it_fits():
    ctx = sync_context()
    with pytest.raises(PlanbusError, match="no open question"):
        ctx.answer(1)
    with pytest.raises(Asking):
        ctx.ask("how many?", {"type": "integer"})
    with pytest.raises(PlanbusError, match="does not fit"):
        ctx.answer("three")
    with pytest.raises(PlanbusError, match="is a list"):
        sync_context(answers="yes")


def test_a_context_can_be_cancelled():
    ctx = context()
    assert not ctx.cancelled
    ctx.cancel()
    assert ctx.cancelled
