"""`planbus init`."""

import os
import shlex
from importlib.resources import files
from pathlib import Path

from planbus.cli import output
from planbus_schemas.errors import BadInput

# Each is `starter/NAME.txt`. The suffix keeps importers and test collectors away from the templates.
_FILES = ("app.py", "policy.yaml", "test_app.py")


def init(folder: str, *, json: bool) -> None:
    paths = [Path(folder, name) for name in _FILES]
    if taken := [str(path) for path in paths if os.path.lexists(path)]:
        raise BadInput(
            f"Nothing was written, as that would overwrite {', '.join(taken)}. "
            "Name a new folder: planbus init FOLDER"
        )
    _write_all(paths)
    if json:
        output.emit_json({"files": [str(path) for path in paths]})
        return
    output.emit("\n".join(map(str, paths)))
    enter = "" if Path(folder) == Path() else f"  cd {shlex.quote(os.path.abspath(folder))}\n"
    output.note(
        f"Next:\n{enter}  planbus run lamp --app app.py --policy policy.yaml\n  pip install pytest && pytest"
    )


def _write_all(paths: list[Path]) -> None:
    """Writes all the files or none, so that leftovers do not block a second try."""
    folder, made = paths[0].parent, []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in paths:
            with path.open("xb") as file:
                made.append(path)
                file.write((files("planbus.cli") / "starter" / f"{path.name}.txt").read_bytes())
    except OSError as error:
        for path in made:
            path.unlink()
        raise BadInput(f"Cannot write to {folder}: {error.strerror}. Name another folder.") from None
