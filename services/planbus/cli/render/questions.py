"""Questions as text, with all that a person needs in order to answer them."""

import json
import time
from textwrap import indent
from typing import Any

from planbus.cli.connection import ConnectionOptions
from planbus.insight.display import counted, escape_char, process_mask, visible
from planbus_schemas.codes import QuestionKind
from planbus_schemas.outcomes import Question, Reviewed

_MAX_LISTED, _MAX_CHARACTERS = 20, 4 << 20
_MAX_INLINE_LENGTH = 70


def exact_json(value: Any) -> str:
    """The complete value as JSON, with invisible and unprintable characters escaped."""
    text = json.dumps(value, ensure_ascii=False)
    if len(text) > _MAX_INLINE_LENGTH:
        text = json.dumps(value, ensure_ascii=False, indent=2)
    lines = text.split("\n")
    return "\n".join(
        line if line.isprintable() else "".join(c if c.isprintable() else escape_char(c) for c in line)
        for line in lines
    )


def _field(name: str, text: str) -> str:
    return f"  {name + ':':<11}{indent(text, ' ' * 13).lstrip()}"


def _unstated(call: Reviewed) -> str:
    names = ", ".join(map(exact_json, call.unstated))
    return f"the tool's own defaults, which are not shown, for {names}"


def describe(question: Question) -> str:
    # The text may come from a planner. Its continuation lines are marked, so that they cannot be mistaken for
    # fields.
    text = visible(question.text).replace("\n", "\n  | ")
    lines = [f"Question {question.id} ({question.kind.replace('_', ' ')}): {text}"]
    if child := question.child:
        lines.append(_field("asked by", f"app {child.app}, in child run {child.run_id}"))
    if question.kind is not QuestionKind.CLARIFICATION and question.tool:
        lines += [
            _field("effect", str(question.effect)),
            _field("tool", question.tool),
            _field("arguments", exact_json(process_mask().value(question.args or {}))),
            *(_field("and", _unstated(call)) for call in question.calls if call.unstated),
        ]
    elif question.kind is QuestionKind.APPROVAL:
        for call in question.calls:
            caveat = "" if call.digest else " (not covered: its arguments are not known yet)"
            lines.append(f"  {call.step}: {call.effect} call to {call.tool}{caveat}")
            lines.append(indent(exact_json(process_mask().value(call.args)), "      "))
            lines += [f"      and {_unstated(call)}"] if call.unstated else []
    elif question.step:
        lines.append(_field("step", question.step))
    if question.kind is QuestionKind.UNKNOWN_OUTCOME:
        lines.append(
            _field("answer", 'succeeded, failed, retry, or {"outcome": "succeeded", "value": RESULT}')
        )
    elif question.schema is not None:
        lines.append(_field("schema", exact_json(question.schema)))
    if question.expires_at is not None:
        lines.append(_field("expires", time.strftime("%F %T %Z", time.localtime(question.expires_at))))
    return "\n".join(lines)


def _commands(server: ConnectionOptions, question: Question) -> list[str]:
    ids = question.run_id, question.id
    if question.kind is QuestionKind.APPROVAL:
        return [server.command("approve", *ids), server.command("deny", *ids)]
    if question.kind is QuestionKind.UNKNOWN_OUTCOME:
        return [server.command("answer", *ids, word) for word in ("succeeded", "failed", "retry")]
    return [server.command("answer", *ids, "VALUE")]


def instructions(server: ConnectionOptions, questions: list[Question], *, every: bool = False) -> str:
    """Each question, with the commands that answer it."""
    blocks, size = list[str](), 0
    for question in questions if every else questions[:_MAX_LISTED]:
        commands = (f"    {command}" for command in _commands(server, question))
        blocks.append("\n".join([describe(question), "  Respond with:", *commands]))
        if (size := size + len(blocks[-1])) > _MAX_CHARACTERS:
            break
    if rest := len(questions) - len(blocks):
        show = server.command("show", questions[0].run_id) + " --json" * (size > _MAX_CHARACTERS)
        blocks.append(f"`{show}` has {counted(rest, 'more question')}.")
    return "\n\n".join(blocks)
