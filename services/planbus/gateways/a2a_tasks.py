"""A run as an A2A task, and an A2A message as a thread's."""

from fnmatch import fnmatchcase
from typing import Any

from a2a import types as a2a
from a2a.types import TaskState
from a2a.utils.errors import ContentTypeNotSupportedError

from planbus.a2a.parts import MAX_NESTING, SCHEMA, as_json, from_json, has_content, part_of, text_of
from planbus.common.json_values import find_flaw
from planbus.gateways.common import WITHHELD, awaits_operator, clarification_of, failure_of, is_withheld
from planbus.plans.secrets import Mask
from planbus.runs.conversation import said_in
from planbus.runs.state import Run
from planbus.runs.views import reply_of
from planbus_schemas.codes import Code, RunStatus
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import MAX_POST_LENGTH
from planbus_schemas.names import thread_of

#: The artifact that holds the answer, and the text that is streamed before it.
ANSWER = "answer"
INPUT_MODES = [
    *("text/*", "image/*", "audio/*", "video/*", "application/vnd.*"),
    *(f"application/{each}" for each in ("json", "xml", "yaml", "pdf", "zip", "gzip", "octet-stream")),
]
ENDED = {
    RunStatus.SUCCEEDED: TaskState.TASK_STATE_COMPLETED,
    RunStatus.FAILED: TaskState.TASK_STATE_FAILED,
    RunStatus.CANCELLED: TaskState.TASK_STATE_CANCELED,
}
_SHOWN_LENGTH = 4_000


def post_of(message: a2a.Message) -> tuple[str, dict[str, Any]]:
    """The text for the conversation, and the message whole as its input."""
    for part in message.parts:
        kind = part.media_type.partition(";")[0].strip().lower()
        if kind and not any(fnmatchcase(kind, each) for each in INPUT_MODES):
            raise ContentTypeNotSupportedError(f"Send {kind!r:.100} as application/octet-stream.")
    if not has_content(message.parts):
        raise BadInput("Each part of a message needs one of `text`, `data`, `raw` and `url`.")
    if find_flaw(whole := as_json(message), nesting=MAX_NESTING):
        raise BadInput(f"The message is nested over {MAX_NESTING} levels deep. Send its data as text.")
    lines = [text_of(part) for part in message.parts]
    if len("\n".join(lines)) > MAX_POST_LENGTH:
        note = "[data that is too long to show here]"
        pairs = zip(lines, message.parts, strict=True)
        lines = [
            note if part.HasField("data") and len(line) > _SHOWN_LENGTH else line for line, part in pairs
        ]
    return "\n".join(lines), {"message": whole}


def status_of(run: Run, mask: Mask, at: float | None) -> a2a.TaskStatus:
    """`at` is the time of the run's last record, if it has one."""
    state, parts, name = TaskState.TASK_STATE_WORKING, list[a2a.Part](), "status"
    if run.end:
        error = run.end.error
        is_declined = error and error.code is Code.GAVE_UP and not run.tasks
        state = TaskState.TASK_STATE_REJECTED if is_declined else ENDED[run.end.status]
        text = failure_of(run, error) if error else WITHHELD if is_withheld(run) else reply_of(run)
        parts, name = [a2a.Part(text=mask.text(text))] if text else [], f"m{len(run.planning.conversation)}"
        parts = list(whole.parts) if (whole := message_of(run, mask)) else parts
    elif question := clarification_of(run):
        state, name = TaskState.TASK_STATE_INPUT_REQUIRED, question.id
        parts = [a2a.Part(text=mask.text(question.text))]
        parts += [] if question.schema is None else [part_of(mask.value(question.schema), SCHEMA)]
    elif why := awaits_operator(run):
        state, parts = TaskState.TASK_STATE_AUTH_REQUIRED, [a2a.Part(text=why)]
    elif at is None:
        state = TaskState.TASK_STATE_SUBMITTED
    status = a2a.TaskStatus(state=state, message=agent_message(run.id, name, parts) if parts else None)
    if at is not None:
        status.timestamp.FromMilliseconds(int(at * 1000))
    return status


def agent_message(run_id: str, name: str, parts: list[a2a.Part]) -> a2a.Message:
    return a2a.Message(
        message_id=f"{run_id}/{name}",
        task_id=run_id,
        context_id=thread_of(run_id),
        role=a2a.Role.ROLE_AGENT,
        parts=parts,
    )


def message_of(run: Run, mask: Mask) -> a2a.Message | None:
    """The answer, if it has the form of a message."""
    if run.end and isinstance(answer := run.end.answer, dict) and answer.keys() == {"message"}:
        given = from_json(mask.value(answer["message"]), a2a.Message())
        if given and has_content(given.parts) and len(answer["message"]) == 1:
            return agent_message(run.id, "answer", list(given.parts))
    return None


def artifacts_of(run: Run, mask: Mask) -> list[a2a.Artifact]:
    if not run.end or is_withheld(run) or message_of(run, mask):
        return []
    if isinstance(answer := mask.value(run.end.answer), dict) and answer.keys() <= {"artifacts", "text"}:
        task = from_json({"artifacts": answer.get("artifacts")}, a2a.Task()) or a2a.Task()
        for number, each in enumerate(task.artifacts, 1):
            each.artifact_id = each.artifact_id or f"artifact-{number}"
        if task.artifacts and all(has_content(each.parts) for each in task.artifacts):
            return list(task.artifacts)
    return [] if answer in (None, "") else [a2a.Artifact(artifact_id=ANSWER, parts=[part_of(answer)])]


def history_of(run: Run, mask: Mask) -> list[a2a.Message]:
    history = []
    for index, (said, shown) in enumerate(zip(run.planning.conversation, said_in(run, mask), strict=False)):
        message = agent_message(run.id, f"m{index}", [a2a.Part(text=shown.content)])
        if said.role == "user":
            message.role = a2a.Role.ROLE_USER
            whole = from_json(mask.value((said.input or {}).get("message")), a2a.Message())
            if whole and has_content(whole.parts):
                message, whole.task_id, whole.context_id = whole, run.id, thread_of(run.id) or ""
        history.append(message)
    return history


def task_of(run: Run, mask: Mask, status: a2a.TaskStatus) -> a2a.Task:
    return a2a.Task(
        id=run.id,
        context_id=thread_of(run.id),
        status=status,
        artifacts=artifacts_of(run, mask),
        history=history_of(run, mask),
    )
