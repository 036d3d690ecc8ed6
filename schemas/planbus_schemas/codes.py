"""The enums of the contract. docs/codes.md describes each value."""

from enum import StrEnum
from typing import Literal

Effect = Literal["read", "write", "irreversible"]
EFFECTS: tuple[Effect, ...] = ("read", "write", "irreversible")


class Layer(StrEnum):
    PLANNER = "planner"
    ROUTER = "router"
    EXECUTOR = "executor"


class Code(StrEnum):
    """Why a step or a run failed."""

    TOOL_ERROR = "tool_error"
    RETRY = "retry"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    LOST = "lost"
    UNKNOWN_OUTCOME = "unknown_outcome"
    INVALID_RESULT = "invalid_result"
    TOO_LARGE = "too_large"
    UNAVAILABLE = "unavailable"
    NOT_GRANTED = "not_granted"
    TOOL_CHANGED = "tool_changed"

    INVALID_PLAN = "invalid_plan"
    INVALID_ARGUMENTS = "invalid_arguments"
    BAD_REFERENCE = "bad_reference"
    PREREQUISITE = "prerequisite"
    CONTRADICTION = "contradiction"
    NO_PLANNER = "no_planner"
    PLANNER_ERROR = "planner_error"
    GAVE_UP = "gave_up"
    NO_PROGRESS = "no_progress"
    FILL_FAILED = "fill_failed"
    PROMPT_FAILED = "prompt_failed"
    CHILD_FAILED = "child_failed"
    REPEATS_EFFECT = "repeats_effect"

    DENIED = "denied"
    APPROVAL_EXPIRED = "approval_expired"
    BUDGET_EXCEEDED = "budget_exceeded"
    CANCELLED = "cancelled"
    INVALID_SUBMISSION = "invalid_submission"
    INTERNAL = "internal"


LAYERS: dict[Code, Layer] = {
    **dict.fromkeys(Code, Layer.EXECUTOR),
    **dict.fromkeys(
        (
            Code.INVALID_PLAN,
            Code.INVALID_ARGUMENTS,
            Code.BAD_REFERENCE,
            Code.PREREQUISITE,
            Code.CONTRADICTION,
            Code.NO_PLANNER,
            Code.PLANNER_ERROR,
            Code.GAVE_UP,
            Code.NO_PROGRESS,
            Code.FILL_FAILED,
            Code.PROMPT_FAILED,
            Code.CHILD_FAILED,
            Code.REPEATS_EFFECT,
        ),
        Layer.PLANNER,
    ),
    **dict.fromkeys(
        (
            Code.DENIED,
            Code.APPROVAL_EXPIRED,
            Code.BUDGET_EXCEEDED,
            Code.CANCELLED,
            Code.INVALID_SUBMISSION,
            Code.INTERNAL,
        ),
        Layer.ROUTER,
    ),
}


class Reason(StrEnum):
    """Why a planner is consulted. Where several apply, `State.reason` is the first in this order."""

    REJECTED = "rejected"
    MESSAGE = "message"
    ANSWERED = "answered"
    CONTRADICTION = "contradiction"
    FAILURE = "failure"
    REPLAN = "replan"
    OBSERVATION = "observation"
    FINISHED = "finished"
    DISPUTE = "dispute"
    START = "start"


class RunStatus(StrEnum):
    PLANNING = "planning"
    RUNNING = "running"
    WAITING = "waiting"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return self in (RunStatus.SUCCEEDED, RunStatus.FAILED, RunStatus.CANCELLED)


class StepStatus(StrEnum):
    PENDING = "pending"
    DELAYED = "delayed"
    WAITING = "waiting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    UNKNOWN = "unknown"
    CANCELLED = "cancelled"
    UNDONE = "undone"
    SKIPPED = "skipped"


class QuestionKind(StrEnum):
    APPROVAL = "approval"
    CLARIFICATION = "clarification"
    UNKNOWN_OUTCOME = "unknown_outcome"
