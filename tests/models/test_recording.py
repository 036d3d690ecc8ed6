import asyncio
import json
import re
from dataclasses import replace

import pytest

from manual.pages import snippets
from planbus.models.chat import ModelError, Prompt, Reply
from planbus.models.recording import Recorder, Replayer
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import Message
from planbus_schemas.outcomes import Cost


class Counting:
    def __init__(self):
        self.asked = 0

    async def ask(self, prompt):
        self.asked += 1
        return Reply(f"{prompt.turns[-1].content} {self.asked}", self.asked == 2, Cost(0.25, 7), "openai:own")


def about(goal, system="Plan.\nTools: add"):
    return Prompt(system, [Message("user", goal)], {"type": "object"})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "replies.json"


async def test_replies_come_again_in_their_order_and_then_the_last_repeats(path):
    recorder = Recorder(Counting(), path)
    live = [await recorder.ask(about(goal)) for goal in ("thé", "thé", "cake")]
    replayer = Replayer(path)
    again = [await replayer.ask(about(goal)) for goal in ("cake", "thé", "thé", "thé")]
    assert again == [live[2], live[0], live[1], live[1]]


async def test_recording_again_replaces_the_prompts_that_are_asked_and_keeps_the_rest(path):
    first, model = Recorder(Counting(), path), Counting()
    await first.ask(about("cake"))
    await first.ask(about("tea"))
    await Recorder(model, path).ask(about("tea"))
    assert [(await Replayer(path).ask(about(goal))).text for goal in ("cake", "tea")] == ["cake 1", "tea 1"]


async def test_recorders_that_share_a_file_lose_nothing(path):
    recorders = [Recorder(Counting(), path) for _ in range(2)]
    await asyncio.gather(*(recorders[n % 2].ask(about(str(n))) for n in range(8)))
    assert len(json.loads(path.read_text())["prompts"]) == 8


@pytest.mark.parametrize(
    ("prompt", "change"),
    [
        (about("tea", "Plan.\nTools: add, sum"), 'has "Tools: add" where this one has "Tools: add, sum"'),
        (about("tea\nhot"), 'has nothing where this one has "hot"'),
        (replace(about("tea"), schema={}), "the same text but another schema"),
    ],
)
async def test_a_miss_is_final_and_says_what_changed(path, prompt, change):
    recorder = Recorder(Counting(), path)
    await recorder.ask(about("cake"))
    await recorder.ask(about("tea"))
    with pytest.raises(ModelError, match=re.escape(change)) as caught:
        await Replayer(path).ask(prompt)
    assert caught.value.final


async def test_no_key_is_recorded_and_the_prompt_that_held_one_is_still_found(path, monkeypatch):
    monkeypatch.setenv("OWN_API_KEY", "sk-0123456789")
    await Recorder(Counting(), path).ask(about("use sk-0123456789"))
    assert "sk-0123456789" not in path.read_text()
    monkeypatch.delenv("OWN_API_KEY")
    assert (await Replayer(path).ask(about("use sk-0123456789"))).text == "use <OWN_API_KEY> 1"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"cases": []}', "some other kind of file"),
        ('{"planbus_recording": 2, "prompts": []}', "version 2"),
        ('{"planbus_recording": 1, "prompts": [{"key": "a"}]}', "missing required field `prompt`"),
        ('{"planbus_recording": 1, "pro', "not valid JSON"),
    ],
)
def test_a_file_that_is_no_recording_is_neither_replayed_nor_overwritten(tmp_path, text, cause):
    path = tmp_path / "replies.json"
    path.write_text(text)
    for use in (Replayer, lambda path: Recorder(Counting(), path)):
        with pytest.raises(BadInput, match=cause):
            use(path)
    assert path.read_text() == text


def test_a_path_that_cannot_be_written_is_found_before_a_model_is_asked(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BadInput, match="Cannot write the recording"):
        Recorder(Counting(), tmp_path / "file" / "replies.json")


async def test_the_recording_in_the_manual_replays(tmp_path):
    (recording,) = snippets("docs/models.md", "json", "### Recorded replies")
    (tmp_path / "replies.json").write_text(recording)
    reply = await Replayer(tmp_path / "replies.json").ask(Prompt("Be brief.", [Message("user", "2 + 2?")]))
    assert (reply.text, reply.cost.tokens) == ("4", 21)
