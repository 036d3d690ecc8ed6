"""Runs the trials of each case. All cases are validated before the first paid request to a model."""

import time
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any

import msgspec

from planbus.app.definition import AppDefinition
from planbus.client.submission import make_submission
from planbus.common.cost import total_cost
from planbus.common.text import preview
from planbus.evals.app_under_test import File, app_under_test
from planbus.evals.cases import Case, load_cases, parse_case, require_unique_names
from planbus.evals.expectations import unmet_expectations
from planbus.evals.planner_eval import PlannerTrial
from planbus.evals.run_eval import RunTrial
from planbus.evals.scorecard import Scorecard, Trial
from planbus.evals.validation import validate_case
from planbus.hosting.app import App
from planbus.models.planner import engine_of
from planbus.policy.files import Document, load_grant, load_policy
from planbus.policy.grant import Grant
from planbus.policy.policy import Policy
from planbus.testing.runtime import AppRuntime
from planbus_schemas.codes import Code
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import Message

MAX_REPEATS = 1000
# This many errors in a row mean a missing model or a bad key, so the remaining trials are skipped.
_MAX_ERRORS = 3


def evaluate(
    app: App,
    cases: Iterable[Case | Mapping[str, Any]] | File,
    *,
    repeats: int = 1,
    threshold: float = 1.0,
    policy: Document | None = None,
    grant: Document | None = None,
    record: File | None = None,
    replay: File | None = None,
    on_case: Callable[[list[Trial]], None] | None = None,
) -> Scorecard:
    """Try each case `repeats` times. `threshold` is the share of all trials that must pass.

    `record` and `replay` name a file of a model's replies. `on_case` is given each case's trials as they end.
    """
    if type(repeats) is not int or not 1 <= repeats <= MAX_REPEATS:
        raise BadInput(f"Repeats are a whole number from 1 to {MAX_REPEATS}, not {preview(repeats)}.")
    if type(threshold) not in (int, float) or not 0 < threshold <= 1:
        raise BadInput(f"A threshold is a share above 0 and up to 1, such as 0.9, not {preview(threshold)}.")
    parsed = _cases(cases)
    loaded_policy = load_policy({} if policy is None else policy)
    loaded_grant = None if grant is None else load_grant(grant)
    trials: list[Trial] = []
    with app_under_test(app, record, replay) as (tested, runtime):
        runner = _TrialRunner(tested, runtime, loaded_policy, loaded_grant)
        if faults := [f"case {preview(str(c), 60)}, {fault}" for c in parsed for fault in runner.validate(c)]:
            raise BadInput("\n".join(faults[:20]))
        for case in parsed:
            start = len(trials)
            while len(trials) < start + repeats and not _model_is_down(trials):
                trials.append(runner.run(case))
            if on_case and trials[start:]:
                on_case(trials[start:])
    passed, planned = sum(trial.passed for trial in trials), len(parsed) * repeats
    return Scorecard(
        ok=passed / planned >= threshold and not any(trial.error for trial in trials),
        passed=passed,
        total=planned,
        pass_rate=passed / planned,
        threshold=threshold,
        cost=total_cost(trial.cost for trial in trials),
        trials=trials,
    )


def assert_case(app: App, case: Case | Mapping[str, Any] | str, /, **more: Any) -> Trial:
    """Raise AssertionError, with the plan, unless the case passes. Returns its last trial.

    Keywords are `evaluate`'s options. If the case is a goal, they also give its other keys and `expect`'s.
    """
    __tracebackhide__ = True
    options = {key: more.pop(key) for key in [*more] if key in (evaluate.__kwdefaults__ or ())}
    if isinstance(case, str):
        expect = {key: more.pop(key) for key in [*more] if key not in Case.model_fields}
        if expect and "expect" in more:
            raise BadInput(f"Put `{min(expect)}` in `expect`, or give all expectations as keywords.")
        case = {"goal": case, "expect": expect, **more}
    elif more:
        raise BadInput(f"`{min(more)}` is no option of assert_case. Put it in the case.")
    card = evaluate(app, [case], **options)
    if not card.ok:
        raise AssertionError(f"\n{card}")
    return card.trials[-1]


def _cases(cases: Iterable[Case | Mapping[str, Any]] | File) -> list[Case]:
    if isinstance(cases, str | PathLike):
        return load_cases(cases)
    if isinstance(cases, Case | Mapping) or not (parsed := [parse_case(case) for case in cases]):
        raise BadInput("Give a list of one case or more, or the path of a file of cases.")
    return require_unique_names(parsed)


def _model_is_down(trials: list[Trial]) -> bool:
    return len(trials) >= _MAX_ERRORS and all(trial.error for trial in trials[-_MAX_ERRORS:])


class _TrialRunner:
    def __init__(self, app: AppDefinition, runtime: AppRuntime, policy: Policy, grant: Grant | None) -> None:
        self._app, self._runtime, self._policy, self._grant = app, runtime, policy, grant
        self._specs = [tool.spec for tool in app.tools.values()]
        if grant:
            grant.inspect(self._specs)

    def validate(self, case: Case) -> list[str]:
        faults = list(validate_case(case, self._app.name, self._specs, self._policy))
        try:
            if not faults:
                self._prepare(case)
        except BadInput as error:
            faults.append(str(error))
        return faults

    def _prepare(self, case: Case) -> PlannerTrial | RunTrial:
        app, limits = self._app, case.limits.model_dump(exclude_none=True) if case.limits else None
        submission = make_submission(
            case.goal, None, case.input, app.name, case.principal, limits, case.tools
        )
        submission.messages = [Message(turn.role, turn.content) for turn in case.messages or ()]
        if case.run:
            return RunTrial(app, self._policy, self._grant, case, submission)
        submission.plan = case.so_far.plan if case.so_far else None
        return PlannerTrial(app, self._specs, self._policy, case, submission, self._runtime)

    def run(self, case: Case) -> Trial:
        began, trial = time.monotonic(), self._prepare(case)
        observed = trial.execute()
        harness, run = trial.harness, trial.harness.run
        stop = run.stop.error if run.stop else None
        model_failed = stop and stop.code is Code.PLANNER_ERROR and engine_of(self._app.planner)
        faults = unmet_expectations(case, observed, self._app.name, harness.environment.pools)
        mask, has_plan = harness.mask(), case.run or observed.intent == "plan"
        return Trial(
            case=str(case),
            passed=not faults,
            faults=mask.value(faults),
            error=mask.text(stop.message) if stop and model_failed else None,
            intent=observed.intent,
            said=mask.value(observed.output),
            plan=mask.document(msgspec.to_builtins(run.plan)) if has_plan else None,
            repairs=observed.repairs,
            cost=run.usage.spent,
            seconds=round(time.monotonic() - began, 3),
            transcript=mask.text("\n".join(harness.transcript.lines)),
        )
