import json

from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.cli.render import questions
from planbus.common.threads import run_loop
from planbus_schemas.codes import QuestionKind
from planbus_schemas.outcomes import Question


def asking(count, body):
    fields = {"run_id": "r", "kind": QuestionKind.APPROVAL, "text": "Send?", "tool": "mail"}
    return [Question(id=f"q{number}", args={"body": body}, **fields) for number in range(count)]


def test_text_stops_after_a_few_large_questions_and_says_where_the_others_are():
    text = questions.instructions(ConnectionOptions(None, None), asking(1000, "x" * 2_000_000), every=True)
    assert text.count("Respond with") == 3
    assert text.endswith("`planbus show r --json` has 997 more questions.")


def test_json_is_written_a_question_at_a_time(monkeypatch):
    pieces = []
    monkeypatch.setattr(output, "_write", lambda _, data: pieces.append(data))
    output.stream_json({"questions": asking(10, body := "x" * 100_000)})
    assert max(map(len, pieces)) < 2 * len(body)
    assert [each["args"] for each in json.loads(b"".join(pieces))["questions"]] == [{"body": body}] * 10


def test_what_a_command_has_read_is_never_turned_into_text_on_the_way_out():
    shown = []

    class Large:
        def __repr__(self):
            shown.append(self)
            return "large"

    async def read():
        return Large()

    assert isinstance(run_loop(read()), Large) and shown == []
