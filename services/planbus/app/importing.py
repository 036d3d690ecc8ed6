"""Imports a user's file or module, and explains what went wrong if that fails."""

import importlib
import importlib.machinery
import importlib.util
import sys
import sysconfig
import traceback
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType

from planbus.app.tool import BadTool
from planbus.common.errors import error_text
from planbus_schemas.errors import BadInput, PlanbusError

#: True while the process of an isolated call imports the app, only to find its tool.
REIMPORTING = ContextVar("reimporting", default=False)
MAIN_GUARD = 'Put the code that starts the program under `if __name__ == "__main__":`.'


def load_module(place: str) -> ModuleType:
    path = Path(place).expanduser()
    if path.is_dir() and (path / "app.py").is_file():
        path /= "app.py"
    dotted = all(part.isidentifier() for part in place.split(".")) and path.suffix.lower() != ".py"
    if not path.is_file() and not dotted:
        raise BadInput(f"There is no app file {place}. Give the path of a Python file that defines an App.")
    try:
        if path.is_file():
            return _execute(path.resolve())
        _add_to_path(Path.cwd())
        return importlib.import_module(place)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise BadInput(
                f"There is no app file or module {place}. Give the path of a Python file that defines an App."
            ) from None
        raise BadInput(_explain(error, place, path.resolve())) from None


def _add_to_path(folder: Path) -> None:
    """After the standard library, or an app called email.py would break every later import of that."""
    library = Path(sysconfig.get_path("stdlib"))
    standard = [i for i, entry in enumerate(sys.path) if Path(entry) in (library, library / "lib-dynload")]
    sys.path.insert(max(standard, default=-1) + 1, str(folder))


def _execute(path: Path) -> ModuleType:
    # Under its own name where that is free, so that a sibling's `import app` finds this same module.
    name = path.stem
    _add_to_path(path.parent)
    if not name.isidentifier() or name in sys.modules or _is_taken(name, path):
        name = f"_planbus_app_{len(sys.modules)}"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _is_taken(name: str, path: Path) -> bool:
    importlib.invalidate_caches()
    spec = importlib.util.find_spec(name)
    return spec is not None and Path(spec.origin or "").resolve() != path


def _explain(error: BaseException, place: str, path: Path) -> str:
    if isinstance(error, BadTool):
        return str(error)
    if isinstance(error, SyntaxError) and error.lineno:
        return f"{error.filename or place}, line {error.lineno}: SyntaxError: {error.msg}. Fix the file."
    frames = traceback.extract_tb(error.__traceback__)
    # The app's file, or a module beside it that it imports.
    own = [
        frame
        for frame in frames
        if frame.filename == str(path)
        or (frame.name == "<module>" and Path(frame.filename).parent == path.parent)
    ]
    where = place
    if own:
        where = f"{place if own[-1].filename == str(path) else own[-1].filename}, line {own[-1].lineno}"
    if isinstance(error, SystemExit):
        return f"{where}: it exits ({error.code!r}) while it is loaded. {MAIN_GUARD}"
    if isinstance(error, RuntimeError) and "running event loop" in str(error):
        return f"{where}: it starts an event loop while it is loaded. {MAIN_GUARD}"
    if isinstance(error, SyntaxError | ValueError) and "null bytes" in str(error):
        return f"{where}: this is not Python source in UTF-8. Save it as UTF-8."
    if isinstance(error, PlanbusError):
        return f"{where}: {error}"
    fix = "Install it, or fix the import" if isinstance(error, ImportError) else "Fix the app file"
    return f"{where}: {type(error).__name__} while loading the app: {error_text(error)}. {fix}."
