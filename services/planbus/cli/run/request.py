"""From the flags of `run` to a submission."""

from dataclasses import dataclass

from planbus.cli.plan_files import BadPlan, located, read_plan
from planbus.cli.values import pairs, text_of
from planbus.client.submission import make_submission
from planbus.plans.parse import parse_plan
from planbus.policy.policy import Policy
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Submit
from planbus_schemas.names import checked
from planbus_schemas.plans import ANY_SIZE, Limits


@dataclass(frozen=True)
class RunRequest:
    goal: str | None
    plan_file: str | None
    inputs: list[str]
    to: str | None
    run_id: str | None
    principal: list[str]
    limits: list[str]
    tools: list[str] | None
    plan_only: bool = False
    follows: str | None = None

    def submission(self) -> Submit:
        """Needs no server and no app, so a mistake in the flags is reported at once."""
        if self.plan_file is None and not (self.goal and self.goal.strip()):
            raise BadInput('There is nothing to run. Give a goal, as in `planbus run "…"`, or --plan FILE.')
        if self.run_id is not None:
            checked("run id", self.run_id)
        if self.follows is not None:
            checked("run id", self.follows)
        if self.plan_only and self.plan_file is not None:
            raise BadInput(
                "--plan-only makes a plan of a goal. To validate a file, use `planbus check FILE`."
            )
        plan = None
        if self.plan_file is not None:
            self._parse(plan := read_plan(self.plan_file), ANY_SIZE)
        return make_submission(
            self.goal and text_of(self.goal),
            plan,
            pairs("--input", self.inputs),
            "default" if self.to is None else self.to,
            pairs("--principal", self.principal),
            pairs("--limit", self.limits),
            self.tools and [text_of(pattern) for pattern in self.tools],
            plan_only=self.plan_only,
        )

    def check_size(self, submission: Submit, policy: Policy) -> None:
        if submission.plan is not None:
            self._parse(submission.plan, policy.limits_for(submission.principal, submission.limits))

    def _parse(self, plan: object, limits: Limits) -> None:
        if problems := parse_plan(plan, limits)[1]:
            raise BadPlan(located(self.plan_file or "plan", problems))
