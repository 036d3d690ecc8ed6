import asyncio

import pytest

from planbus.hosting.app import definition_of
from planbus.hosting.lifespan import lifespan_context
from support.calls import one_step, question_of, serving
from support.fake_mcp import READ, FakeServer, Step, tool

eras = pytest.mark.parametrize("era", ["legacy", "modern"])
ANN, BOB = {"name": "Ann"}, {"name": "Bob"}


@eras
async def test_prompt_answers_go_on_from_where_the_call_stopped(tmp_path, era):
    fake = FakeServer(tmp_path, tool("ask"), era=era)
    async with lifespan_context(definition_of(fake.app)):
        step = Step(fake.app, "s.ask", {"questions": ["Who?", "Who?", "And?"]})
        assert (await step.call()).text.startswith("Who?\n(This tool is not idempotent")
        assert (await step.call(ANN)).text.startswith("Who?")
        assert (await step.call(ANN, BOB)).text.startswith("And?")
        assert (await step.call(ANN, BOB, None)).value == ["Ann", "Bob", None]
    assert len(fake.noted("began")) == len(fake.noted("did")) == 1


@eras
async def test_a_late_answer_starts_the_call_again_but_only_answers_its_own_question(tmp_path, era):
    fake = FakeServer(tmp_path, tool("ask"), era=era)
    same, changed, declined = (Step(fake.app, "s.ask", {"questions": ["Drop 3?"]}, key=key) for key in "abc")
    async with lifespan_context(definition_of(fake.app)):
        for step in same, changed, declined:
            assert (await step.call()).text.startswith("Drop 3?")
    async with lifespan_context(definition_of(fake.app)):
        assert (await same.call(ANN)).value == ["Ann"]
        assert "not started again" in (await declined.call(None)).failure.message
        assert (len(fake.noted("began")), len(fake.noted("did"))) == (4, 1)
        (tmp_path / "wording").write_text("Drop 300?")
        assert (await changed.call(ANN)).text.startswith("Drop 300?")
        assert (await changed.call(ANN, BOB)).value == ["Bob"]


async def test_an_older_server_s_questions_are_never_given_to_the_wrong_call(tmp_path):
    fake = FakeServer(tmp_path, tool("ask", READ))
    async with lifespan_context(definition_of(fake.app)):
        steps = [Step(fake.app, "s.ask", {"questions": [key], "together": 3}, key=key) for key in "abc"]
        assert [each.text for each in await asyncio.gather(*(step.call() for step in steps))] == [*"abc"]
        results = await asyncio.gather(*(step.call({"name": step.key}) for step in reversed(steps)))
    assert [each.value for each in results] == [["c"], ["b"], ["a"]]


async def test_ambiguously_asking_calls_that_are_not_idempotent_are_not_repeated(tmp_path):
    fake = FakeServer(tmp_path, tool("ask_a"), tool("ask_b"))
    async with lifespan_context(definition_of(fake.app)):
        steps = [Step(fake.app, f"s.ask_{key}", {"questions": [key], "together": 2}, key=key) for key in "ab"]
        results = await asyncio.gather(*(step.call() for step in steps))
    assert [(each.failure.code, each.took_effect) for each in results] == [("lost", "maybe")] * 2
    assert (len(fake.noted("began")), len(fake.noted("did"))) == (2, 0)


@eras
async def test_a_question_holds_no_worker(tmp_path, nats, era):
    fake = FakeServer(tmp_path, tool("ask"), era=era)
    async with serving(fake.app, concurrency=1) as client:
        runs = [await client.submit(plan=one_step("s.ask", {"questions": [text]})) for text in "ab"]
        questions = [await question_of(run) for run in runs]
        assert [(each.kind, each.text[0]) for each in questions] == [("clarification", text) for text in "ab"]
        for run, question, answer in zip(runs, questions, (ANN, BOB), strict=True):
            await run.answer(question, answer)
            assert (await run.result(60)).answer == [answer["name"]]
    assert len(fake.noted("began")) == 2
