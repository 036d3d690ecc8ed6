from typing import Any  # SHIM

from planbus.models.planner import engine_of  # SHIM
from planbus.planner.consultation import Filler as Filler  # SHIM
from planbus.planner.consultation import blanks_of as blanks_of  # SHIM
from planbus.planner.consultation import fill as fill  # SHIM


def filler_of(app: Any) -> Filler | None:  # SHIM
    return engine_of(getattr(app, "_definition", app).planner)  # SHIM
