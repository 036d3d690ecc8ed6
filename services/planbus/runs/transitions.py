"""Every move that a run or a step may make. Any other is a bug, and raises."""

from enum import StrEnum

from planbus_schemas import events as e
from planbus_schemas.codes import StepStatus


class IllegalMove(Exception):
    pass


class Phase(StrEnum):
    NEW = "new"
    PLANNING = "planning"
    RUNNING = "running"
    STOPPING = "stopping"
    ENDED = "ended"


_PLANNING = (e.Consulted, e.ConsultFailed, e.IntentOutdated, e.PlanProposed, e.PlanRejected, e.Reconsidering)
_STARTING = (e.StepSkipped, e.StepDelayed, e.StepExpanded, e.StepHeld, e.Filling, e.WaitBegan)

#: Events that are listed for no phase, such as a call's result, are legal in all but NEW and change none.
RUN_MOVES: dict[Phase, dict[type, Phase]] = {
    Phase.NEW: {e.RunStarted: Phase.PLANNING},
    Phase.PLANNING: {
        **dict.fromkeys(_PLANNING, Phase.PLANNING),
        **dict.fromkeys((e.Checkpointed, e.MessageReceived, e.Forked, e.StepReused), Phase.PLANNING),
        e.PlanAccepted: Phase.RUNNING,
        e.Continued: Phase.RUNNING,
        e.Concluded: Phase.RUNNING,
        e.RunStopping: Phase.STOPPING,
    },
    Phase.RUNNING: {
        **dict.fromkeys(_STARTING, Phase.RUNNING),
        e.MessageReceived: Phase.RUNNING,
        e.Reconsidering: Phase.PLANNING,
        e.RunStopping: Phase.STOPPING,
        e.RunEnded: Phase.ENDED,
    },
    Phase.STOPPING: {e.RunStopping: Phase.STOPPING, e.UndoBegan: Phase.STOPPING, e.RunEnded: Phase.ENDED},
    Phase.ENDED: {},
}
# The records before a tombstone are removed, so a reader may meet it in any phase.
for _moves in RUN_MOVES.values():
    _moves[e.RunDeleted] = Phase.ENDED
_BOUND_TO_PHASES = {event for moves in RUN_MOVES.values() for event in moves}


def next_phase(phase: Phase, event: type) -> Phase:
    if event not in _BOUND_TO_PHASES and phase is not Phase.NEW:
        return phase
    try:
        return RUN_MOVES[phase][event]
    except KeyError:
        raise IllegalMove(f"{event.__name__} cannot happen while a run is {phase}") from None


class Move(StrEnum):
    DELAY = "delay"
    WAKE = "wake"
    START = "start"
    WITHDRAW = "withdraw"
    SKIP = "skip"
    ASK = "ask"
    WAIT = "wait"
    RESUME = "resume"
    SUCCEED = "succeed"
    RETRY = "retry"
    FALL_BACK = "fall back"
    FAIL = "fail"
    MARK_UNKNOWN = "mark unknown"
    CANCEL = "cancel"
    UNDO = "undo"


_S = StepStatus
_OUTCOMES = {
    Move.SUCCEED: _S.SUCCEEDED,
    Move.RETRY: _S.DELAYED,
    Move.FALL_BACK: _S.PENDING,
    Move.FAIL: _S.FAILED,
    Move.CANCEL: _S.CANCELLED,
}

STEP_MOVES: dict[StepStatus, dict[Move, StepStatus]] = {
    # A pending or delayed step succeeds when a late result overtakes its retry.
    # Its outcome is unknown when an attempt may have taken effect and the retry cannot start.
    _S.PENDING: {
        **_OUTCOMES,
        Move.DELAY: _S.DELAYED,
        Move.START: _S.RUNNING,
        Move.SKIP: _S.SKIPPED,
        Move.ASK: _S.WAITING,
        Move.WAIT: _S.WAITING,
        Move.MARK_UNKNOWN: _S.UNKNOWN,
    },
    _S.DELAYED: {
        Move.MARK_UNKNOWN: _S.UNKNOWN,
        Move.WAKE: _S.PENDING,
        Move.SUCCEED: _S.SUCCEEDED,
        Move.FAIL: _S.FAILED,
        Move.CANCEL: _S.CANCELLED,
    },
    # The end of a question resumes a step. The end of a `wait` is its outcome.
    _S.WAITING: {
        Move.RESUME: _S.PENDING,
        Move.SUCCEED: _S.SUCCEEDED,
        Move.FALL_BACK: _S.PENDING,
        Move.FAIL: _S.FAILED,
        Move.CANCEL: _S.CANCELLED,
    },
    _S.RUNNING: {**_OUTCOMES, Move.WITHDRAW: _S.PENDING, Move.ASK: _S.WAITING, Move.MARK_UNKNOWN: _S.UNKNOWN},
    _S.UNKNOWN: {**_OUTCOMES, Move.ASK: _S.WAITING},
    _S.SUCCEEDED: {Move.UNDO: _S.UNDONE},
    # A call whose result was unwanted still took effect.
    _S.FAILED: {Move.UNDO: _S.UNDONE},
    _S.CANCELLED: {},
    _S.UNDONE: {},
    _S.SKIPPED: {},
}


def next_status(key: str, status: StepStatus, move: Move) -> StepStatus:
    try:
        return STEP_MOVES[status][move]
    except KeyError:
        raise IllegalMove(f'step "{key}" cannot {move} while it is {status}') from None
