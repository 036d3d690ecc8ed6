"""`eval`."""

import logging
from fnmatch import fnmatchcase

from planbus.cli import output
from planbus.cli.app_options import EXAMPLE_MODEL, AppOptions
from planbus.cli.logs import start_logging
from planbus.common.text import listing, preview, suggest
from planbus.evals.cases import Case, load_cases
from planbus.evals.runner import evaluate
from planbus.evals.scorecard import Trial, case_report, summary
from planbus.hosting.app import definition_of
from planbus.models.recording import Replayer
from planbus_schemas.errors import BadInput


def score(
    file: str,
    app_options: AppOptions,
    names: list[str],
    *,
    repeats: int,
    threshold: float,
    policy: str | None,
    grant: str | None,
    record: str | None,
    replay: str | None,
    json: bool,
    verbose: bool,
) -> int:
    output.reserve_stdout()
    start_logging(verbose=verbose)
    # A planner that raises is reported with its case, so its traceback is not logged.
    logging.getLogger("planbus.planner").setLevel(logging.NOTSET if verbose else logging.ERROR)
    cases = _chosen(load_cases(file), names)
    app = app_options.load(check_name=True, default_model=None if replay is None else Replayer(replay))
    if app is None or not app_options.has_tools:
        raise BadInput("`planbus eval` uses no server, so it needs the tools: add --app FILE or --mcp FILE.")
    if definition_of(app).planner is None:
        raise BadInput(
            f"There is no planner to test. Add --model NAME, as in --model {EXAMPLE_MODEL}, "
            "or --app FILE with an @app.planner."
        )

    def report_case(trials: list[Trial]) -> None:
        (output.note if json else output.emit)(case_report(trials) + "\n" * (not json))

    card = evaluate(
        app,
        cases,
        repeats=repeats,
        threshold=threshold,
        policy=policy,
        grant=grant,
        record=record,
        replay=replay,
        on_case=report_case,
    )
    (output.note if json else output.emit)(summary(card))
    if json:
        output.emit_json(card)
    return 2 if any(trial.error for trial in card.trials) else 0 if card.ok else 1


def _chosen(cases: list[Case], patterns: list[str]) -> list[Case]:
    names = [str(case) for case in cases]
    picked = {each: {name for name in names if name == each or fnmatchcase(name, each)} for each in patterns}
    for pattern, found in picked.items():
        if not found:
            fix = suggest(pattern, names) or f" The cases are {listing(names)}."
            raise BadInput(f"No case matches {preview(pattern)}.{fix}")
    return [case for case in cases if not picked or any(str(case) in found for found in picked.values())]
