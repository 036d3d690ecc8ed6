"""Reads plan files, and prefixes their problems with the file's name."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from planbus.common.documents import read_document
from planbus.plans.parse import parse_plan
from planbus_schemas.errors import BadInput
from planbus_schemas.plans import ANY_SIZE, Limits, Plan, Problem


class BadPlan(BadInput):
    """A plan file that is refused before any run exists."""


def read_plan(file: str) -> Any:
    try:
        return read_document(Path(file), "plan")
    except BadInput as error:
        raise BadPlan(str(error)) from None


def checked_plan(data: Any, file: str, limits: Limits = ANY_SIZE) -> Plan:
    plan, problems = parse_plan(data, limits)
    if plan is None or problems:
        raise BadPlan(located(file, problems))
    return plan


def read_checked_plan(file: str | None) -> Any:
    """The plan as it was written, once its shape is known to be right. None if there is no file."""
    if file is None:
        return None
    checked_plan(plan := read_plan(file), file)
    return plan


def located(file: str, problems: Iterable[Problem | str]) -> str:
    lines = map(str, problems)
    return "\n".join(f"{file}, {line}" if line.startswith('step "') else f"{file}: {line}" for line in lines)
