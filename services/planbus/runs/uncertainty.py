"""What is not known about whether a task's calls took effect."""

from dataclasses import dataclass, field

from planbus_schemas.events import Dispatched
from planbus_schemas.messages import CallResult, Failed, Returned

_MIN_OVERRUN_SECONDS = 10.0


@dataclass(slots=True, frozen=True)
class UncertainAttempt:
    running: bool = False
    #: Its own result, if that came while a later attempt was under way.
    result: Returned | None = None


@dataclass(slots=True, eq=False)
class Uncertainty:
    #: By call, the attempts of an idempotent write that may have taken effect, until a retry succeeds.
    #: While a task has one, it can only be retried or succeed. Anything else makes its outcome unknown.
    attempts: dict[str, UncertainAttempt] = field(default_factory=dict)
    #: By call, the attempts that ran on after their timeout, and until when an undo waits for each.
    overruns: dict[str, float] = field(default_factory=dict)
    # About the latest unknown outcome. A restore resets `fallback_index`.
    still_running: bool = False
    settle_tried: bool = False
    fallback_index: int | None = None
    #: How many attempts the task had made when an unknown outcome of it was last resolved.
    cleared: int = 0

    def add_overrun(self, call: Dispatched, at: float) -> None:
        self.overruns[call.call] = at + max(call.timeout, _MIN_OVERRUN_SECONDS)

    def on_late_result(self, result: CallResult) -> None:
        self.overruns.pop(result.call, None)
        if result.call not in self.attempts:
            return
        if isinstance(result, Failed) and result.took_effect == "no":
            del self.attempts[result.call]
        else:
            returned = result if isinstance(result, Returned) else None
            self.attempts[result.call] = UncertainAttempt(result=returned)

    @property
    def late_success(self) -> Returned | None:
        return next((attempt.result for attempt in self.attempts.values() if attempt.result), None)
