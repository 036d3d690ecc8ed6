"""Test a planner alone, or score whole runs, with no server. docs/testing.md shows how."""

from planbus.evals.cases import Case, load_cases
from planbus.evals.runner import assert_case, evaluate
from planbus.evals.scorecard import Scorecard, Trial

__all__ = ["Case", "Scorecard", "Trial", "assert_case", "evaluate", "load_cases"]
