"""One turn of the core: the run, its environment, and the events decided so far."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import msgspec

from planbus.common.json_values import digest
from planbus.common.jsonschema.costs import CheckMeter
from planbus.common.jsonschema.keywords import as_field
from planbus.plans.references import BadReference, references_in, resolve, resolve_part
from planbus.policy.budgets import NO_BALANCES
from planbus.policy.policy import Policy
from planbus.policy.rule import RuleInput
from planbus.policy.settings import Retries
from planbus.runs.apply import apply
from planbus.runs.private import queue_of, visible_pools
from planbus.runs.state import Run
from planbus.runs.tasks import InFlightCall, Task
from planbus_schemas import events as e
from planbus_schemas.budgets import Demand
from planbus_schemas.codes import Code, QuestionKind
from planbus_schemas.messages import Submit
from planbus_schemas.outcomes import Failure, Question, Work
from planbus_schemas.plans import Limits
from planbus_schemas.tools import PLANNER, RUN, PrivateApp, ToolSpec, among, prompt_spec

_TURN_STEPS = 1_000_000
# One value of the largest size leaves room for other questions.
_MAX_QUESTION_BYTES = 80 << 20
_LARGE_BYTES = 16 << 10


class TooLarge(BadReference):
    pass


def require_size(template: Any, lookup: Callable[[str], Any], most: int) -> None:
    """Each result is bounded, but a plan may refer to it many times. This counts before anything is built."""
    total = 0
    for reference in references_in(template):
        try:
            value = resolve_part(reference, lookup)
        except BadReference:
            value = None
        if (total := total + len(msgspec.json.encode(value))) > most:
            raise TooLarge(
                f"the references up to {reference} come to {total} bytes, and limits.value_bytes is {most}. "
                "Pass less, such as the path of a file, or raise that limit in the policy"
            )


def failure_of(error: BadReference) -> Failure:
    return Failure(Code.TOO_LARGE if isinstance(error, TooLarge) else Code.BAD_REFERENCE, str(error))


class Environment(Protocol):
    """What the shell knows of the rest of the deployment."""

    @property
    def pools(self) -> Mapping[str, ToolSpec]: ...

    def policy_refusal(self, submission: Submit) -> str | None:
        """Why the policy that a submission brings cannot govern its run."""

    def served_at(self, pool: str) -> float:
        """The last time at which a process may have been serving the pool."""

    def paused_at(self, pool: str) -> float:
        """The last time at which the pool was paused, or 0."""

    def only_refused(self, pool: str, within: float) -> bool:
        """Whether a live executor's grant leaves the pool out, and none has served it lately."""


class Slots(Protocol):
    """The slots of executors that this router may fill with direct calls."""

    def assign(self, queue: str) -> str | None:
        """The executor for one more call, or None if that is to be queued."""

    def must_wait(self, queue: str) -> bool:
        """Whether the queue's next call is better left for a slot in the next turn."""


class _PrivateEnvironment:
    """The environment of a run whose app is hosted by a command, such as `planbus run --app`."""

    def __init__(self, shared: Environment, run: Run, private: PrivateApp, now: float) -> None:
        self._shared, self._run, self._private, self._now = shared, run, private, now
        self.pools = visible_pools(private, shared.pools)

    def policy_refusal(self, submission: Submit) -> str | None:
        return self._shared.policy_refusal(submission)

    def served_at(self, pool: str) -> float:
        queue = queue_of(self._private, pool)
        # A command comes and goes, so its absence is no fault. `queue_seconds` bounds the wait for it.
        awaited = queue != pool and pool in self.pools and not (self._run.stop or self.only_refused(pool, 0))
        return self._now if awaited else self._shared.served_at(queue)

    def paused_at(self, pool: str) -> float:
        return self._shared.paused_at(queue_of(self._private, pool))

    def only_refused(self, pool: str, within: float) -> bool:
        return self._shared.only_refused(queue_of(self._private, pool), within)


class Turn:
    def __init__(self, run: Run, now: float, policy: Policy, env: Environment) -> None:
        self.run = run
        self.now = now
        self.policy = policy
        self._shared = env
        self.env = self._environment()
        self.slots: Slots | None = None
        #: Whether a ready task has been left for a slot in the next turn.
        self.awaits_slots = False
        self.events: list[e.Event] = []
        self.wake_by: float | None = None
        #: The tasks that have read the world in this turn.
        self.read_facts: set[Task] = set()
        #: By queue, the calls that wait for budget.
        self.awaiting_budget: dict[str, Demand] = {}
        #: The budgets that the run shares with others, and the queues whose calls wait for those.
        self.balances = NO_BALANCES
        self.awaiting_balance: set[str] = set()
        #: The pool for which the parent has just allowed an overdraft.
        self.overdraft: str | None = None
        #: The size of the arguments that this turn has worked on, and of those in questions as it began.
        self.args_bytes = self.question_bytes = 0
        # By identity, the sizes of the large arguments that `_args_to_show` has let through.
        self._shown: dict[int, int] = {}
        self.meter = CheckMeter()
        self._limits: Limits | None = None

    @property
    def exhausted(self) -> bool:
        """Whether its schema checks have held the router's other runs for long enough, some 40 ms."""
        return self.meter.steps > _TURN_STEPS

    @property
    def question_capacity(self) -> int:
        return _MAX_QUESTION_BYTES - self.question_bytes

    def _environment(self) -> Environment:
        private = self.run.submission.private
        return _PrivateEnvironment(self._shared, self.run, private, self.now) if private else self._shared

    def emit(self, event: e.Event) -> None:
        """Each event is applied at once, so that the next decision sees it and no state is copied."""
        submission = (run := self.run).submission
        apply(run, event, self.now)
        self.events.append(event)
        if run.submission is not submission:
            self.env = self._environment()

    def check_at(self, at: float) -> None:
        """Have the run's timer fire no later than `at`."""
        if self.wake_by is None or at < self.wake_by:
            self.wake_by = at

    @property
    def limits(self) -> Limits:
        # Before Python 3.12, `cached_property` takes a lock, and nearly every turn is a first use.
        if self._limits is None:
            self._limits = self.policy.limits_for(self.run.submission.principal, self.run.submission.limits)
        return self._limits

    @property
    def needs_price(self) -> bool:
        """Whether only a model with a known price may be asked."""
        return self.limits.usd is not None or any(each.cap.unit == "usd" for each in self.balances.each)

    @property
    def has_planner(self) -> bool:
        # A run that has had a planner keeps waiting for it, whatever the registry says now.
        return self.run.planning.planned or (not self.run.submission.as_given and self.app_has(PLANNER))

    def app_has(self, role: str, app: str | None = None) -> bool:
        return f"{app or self.run.app}:{role}" in self.env.pools

    def spec_of(self, task: Task, pool: str) -> ToolSpec | None:
        """To policy and review, a child run is a tool that writes, and a prompt one that reads."""
        if (kind := task.kind) == "prompt":
            return prompt_spec(self.run.app)
        if kind == "child":
            planner = self.env.pools.get(f"{task.step.app}:{PLANNER}")
            args = as_field("input", planner.args) if planner and planner.args else {}
            return ToolSpec(name=RUN, app=task.step.app or "", effect="write", args=args)
        return self.env.pools.get(pool)

    def setting(self, name: str, pool: str | None = None) -> tuple[Any, str]:
        """A setting for the run, or for one of its pools whatever the arguments."""
        if found := self.policy.uniform.get(name):
            return found
        spec = self.env.pools.get(pool) if pool and ":@" not in pool else None
        return self.policy.setting(name, RuleInput(self.run.submission.principal, spec))

    def setting_for(self, name: str, task: Task) -> tuple[Any, str]:
        if found := self.policy.uniform.get(name):
            return found
        spec = prompt_spec(self.run.app) if task.kind == "prompt" else self.env.pools.get(self.run.pool(task))
        args = self.args_of(task) if self.policy.tests_args else None
        return self.policy.setting(name, RuleInput(self.run.submission.principal, spec, args))

    def resolve(self, template: Any, task: Task | None = None) -> Any:
        """Raises BadReference, also for references that come to more than one value may."""
        require_size(template, lookup := self.run.scope(task), self.limits.value_bytes)
        return resolve(template, lookup)

    def items_of(self, task: Task) -> Any:
        """One reference yields a list that is there already, however large, and builds nothing."""
        template = task.step.for_each
        return (self.run.resolve if isinstance(template, str) else self.resolve)(template, task)

    def args(self, task: Task) -> dict[str, Any]:
        """Raises BadReference, as `resolve` does."""
        require_size(task.template(task.fallback_index), self.run.scope(task), self.limits.value_bytes)
        return self.run.args(task)

    def args_of(self, task: Task) -> dict[str, Any] | None:
        try:
            return self.args(task)
        except BadReference:
            return None

    def _args_to_show(self, task: Task) -> dict[str, Any] | None:
        if (args := self.args_of(task)) is None:
            return None
        shown = dict(args)
        for name, value in args.items():
            if id(value) not in self._shown and (size := len(msgspec.json.encode(value))) >= _LARGE_BYTES:
                if size + sum(self._shown.values()) > self.question_capacity:
                    shown[name] = f"({size:,} bytes, left out)"
                else:
                    self._shown[id(value)] = size
        return shown

    def allows(self, pool: str) -> bool:
        app, asked = self.run.app, self.run.submission.tools
        return among(app, pool, asked) and among(app, pool, self.setting("allowed_tools")[0])

    def backoff(self, retries: Retries, failures: int, seed: str) -> float:
        """Jitter comes from a hash, so it differs between runs and steps and needs no randomness."""
        pause = min(retries.backoff * 2.0 ** min(failures, 60), retries.max_backoff)
        draw = int(digest([self.run.nonce, seed, failures])[:8], 16) / 16**8
        return pause * (1 - retries.jitter * draw)

    def request_retry(self, failures: int, request: str, final: bool, after: float | None) -> float | str:
        """When to repeat a failed request to a planner, or else the rule that ends its retries."""
        retries, rule = self.setting("retries")
        if final or failures + 1 >= retries.attempts:
            return "not retried" if final else f"{rule}: attempts used up"
        pause = self.backoff(retries, failures, request)
        return self.now + max(pause, min(after or 0.0, self.limits.seconds))

    def record_work(self, request: str, work: Work | None) -> None:
        if work:
            if len(work.agent) > 200:
                work = msgspec.structs.replace(work, agent=work.agent[:200])
            self.emit(e.Worked(request=request, work=work))

    def ask(self, kind: QuestionKind, text: str, rule: str, **details: Any) -> None:
        number = self.run.questions.asked + 1
        question = Question(id=f"q{number}", run_id=self.run.id, kind=kind, text=text, **details)
        self.emit(e.QuestionAsked(question=question, rule=rule))

    def ask_about_call(
        self, task: Task, kind: QuestionKind, text: str, rule: str, schema: Any, **details: Any
    ) -> None:
        """About the call that the task has made. Unlike an approval, it cannot wait for free capacity."""
        assert task.last_call
        args, effect = self._args_to_show(task), task.last_call.effect
        self.ask(
            kind,
            text,
            rule,
            step=task.key,
            tool=task.tool,
            args=args,
            effect=effect,
            schema=schema,
            **details,
        )

    def void(self, question: Question | str | None) -> None:
        if question is not None:
            name = question if isinstance(question, str) else question.id
            self.emit(e.QuestionClosed(question=name, how="void"))

    def cancel_waits(self, *, ending: bool) -> None:
        for wait in list(self.run.waits):
            if event := wait.cancel(ending=ending):
                self.emit(event)

    def withdraw(self, calls: list[str], why: e.Why) -> None:
        if calls:
            self.emit(e.Withdrawing(calls=calls, why=why))

    def withdraw_queued(self, which: Callable[[InFlightCall], object], why: e.Why) -> None:
        calls = self.run.calls.in_flight
        self.withdraw([call for call, sent in calls.items() if sent.withdrawable and which(sent)], why)
