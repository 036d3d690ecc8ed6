"""What people have decided about a step's calls."""

from dataclasses import dataclass, field

from planbus_schemas.codes import Effect
from planbus_schemas.events import QuestionClosed
from planbus_schemas.outcomes import Reviewed


@dataclass(slots=True, frozen=True)
class Approval:
    step: str
    effect: Effect
    idempotent: bool
    until: float | None
    defaults: str | None


@dataclass(slots=True, eq=False)
class Review:
    """A step holds this for itself and for its items."""

    #: By the digest of the call.
    approvals: dict[str, Approval] = field(default_factory=dict)
    plan_approved: bool = False
    #: The refusal of a plan that listed the step. Its calls fail with it when they are due to start.
    refusal: QuestionClosed | None = None

    def approve(self, call: Reviewed, until: float | None, *, with_plan: bool) -> None:
        self.plan_approved |= with_plan
        if call.digest:
            approval = Approval(call.step, call.effect, call.idempotent, until, call.defaults)
            self.approvals[call.digest] = approval

    def void(self) -> None:
        """The facts behind the approvals have changed, so neither an item nor a redefinition may use them."""
        self.approvals, self.plan_approved = {}, False
