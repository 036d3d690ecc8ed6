"""`show`."""

import time
from contextlib import aclosing

from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.cli.render.pages import emit_rows
from planbus.cli.render.questions import instructions
from planbus.cli.render.tree import Tree
from planbus.cli.run.results import answer_text, error_text, plan_made
from planbus.client.run_client import RunClient
from planbus.common.documents import yaml_text
from planbus.common.text import preview
from planbus.insight import display
from planbus.insight.narration import closing_text
from planbus.runs.state import Run
from planbus_schemas.codes import RunStatus
from planbus_schemas.events import QuestionAsked, QuestionClosed, Record
from planbus_schemas.outcomes import Question


def show(server: ConnectionOptions, run_id: str, *, events: bool, json: bool) -> None:
    if json and not events:
        output.emit_report(server.execute(lambda bus: RunClient(bus, run_id).status()))
        return
    run, records, retried_as = server.execute(lambda bus: _read(RunClient(bus, run_id)))
    if json:
        output.stream_json(records)
    elif events:
        for record in records:
            output.emit_json(record, indent=None)
    else:
        _page(server, run, records, retried_as)


async def _read(client: RunClient) -> tuple[Run, list[Record], str | None]:
    records: list[Record] = []
    async with aclosing(client.follow()) as following:
        while True:
            run, record = await anext(following)
            if record is None:
                return run, records, (await client.bus.indexes.retries_of([run.id])).get(run.id)
            records.append(record)


def _page(server: ConnectionOptions, run: Run, records: list[Record], retried_as: str | None) -> None:
    ended = (record.at for record in records if record.status.ended)
    tree = Tree()
    emit_rows(tree.fit(row, None) for row in tree.render(run, next(ended, time.time()), max_rows=None))
    sections = []
    if not records:
        sections.append("No router has seen this run yet.")
    if principal := run.submission.principal:
        sections.append(display.one_line(f"For: {output.as_json(principal, indent=None)}", 600))
    links = {"A retry of": run.submission.retry_of, "Retried as": retried_as}
    sections += [display.one_line(f"{link}: {other}", 600) for link, other in links.items() if other]
    if closed := _closed_questions(records):
        sections.append("\n".join(["Closed questions:", *closed]))
    if run.questions:
        sections.append(instructions(server, list(run.questions.values()), every=True))
    if run.end and run.end.error:
        sections.append(error_text(run, run.end.error))
    elif (plan := plan_made(run)) is not None:
        sections.append(
            f"Plan, of which nothing has run:\n{yaml_text(display.process_mask().document(plan))}"
        )
    elif run.end and run.status is RunStatus.SUCCEEDED:
        sections.append(f"Answer:\n{answer_text(run.end.answer)}")
    elif run.stop:
        sections.append(f"Stopping ({run.stop.error.code}): {run.stop.error.message}")
    for section in sections:
        output.emit("\n" + display.visible(section))


def _closed_questions(records: list[Record]) -> list[str]:
    asked: dict[str, Question] = {}
    lines = []
    for record in records:
        for event in record.events:
            if isinstance(event, QuestionAsked):
                asked[event.question.id] = event.question
            elif isinstance(event, QuestionClosed) and event.how != "void":
                when = output.local_time(record.at)
                about = _subject(asked[event.question])
                lines.append(
                    display.one_line(f"  {when}  {event.question} {closing_text(event)}: {about}", 600)
                )
    return lines


def _subject(question: Question) -> str:
    if question.tool and question.calls:
        args = display.process_mask().value(question.args)
        return f"{question.step}, {question.tool} {preview(args, 600)}"
    return question.text
