"""Rename a function across a Python tree, and change course when an edit turns up a namesake."""

import keyword
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel
from rename_lib.source import DEFINITIONS, UNREADABLE, Source, python_files
from rename_lib.tracing import Tracer

from planbus import Action, Answer, App, GiveUp, Intent, Plan, State, Step, SyncContext, ToolError, literal

app = App("rename")


class Rename(BaseModel):
    #: The file that defines the function.
    home: Path
    old: str
    new: str


class Edit(BaseModel):
    path: Path
    only: list[int]


class Trace(BaseModel):
    edits: list[Edit]
    renamed: list[str]
    left: list[str]


class Tests(BaseModel):
    passed: bool
    ran: int
    output: str


@app.tool(effect="read")
def find_files(root: Path, rename: Rename) -> list[Path]:
    """The files whose code mentions the old name. Fails if the rename cannot be done safely."""
    old, new = rename.old, rename.new
    if not new.isidentifier() or keyword.iskeyword(new):
        raise ToolError(f'"{new}" cannot be the name of a function')
    sources = [_read(path) for path in _files_with(root, old, new)]
    home = [node for s in sources if s.path == rename.home.resolve() for node in s.tree.body]
    if not any(isinstance(node, DEFINITIONS) and node.name == old for node in home):
        raise ToolError(f'{rename.home} is not a file of the tree with a top-level function "{old}"')
    # This is also what makes each edit reversible: every `new` in the code was once `old`.
    if taken := [s.path for s in sources if s.has_identifier(new) or s.mentions(new)]:
        raise ToolError(f'"{new}" is already a name in {taken[0]}. Choose another')
    return [source.path for source in sources if source.mentions(old)]


@app.tool(effect="write", idempotent=True)
def edit(path: Path, rename: Rename, ctx: SyncContext, only: list[int] | None = None) -> None:
    """Give the new name to every mention in a file. Or `only` to those, and the old name to the others."""
    source = _read(path)
    mentions = source.mentions(rename.old, rename.new)
    source.respell(rename.old, rename.new, range(len(mentions)) if only is None else only)
    intended = source.tree.body if path.resolve() == rename.home.resolve() else []
    namesakes = [m for m in mentions if isinstance(m.node, DEFINITIONS) and m.node not in intended]
    if namesakes and only is None:
        ctx.replan(f'{path.name}:{namesakes[0].line} defines another "{rename.old}"')


@app.tool(effect="read")
def trace(root: Path, rename: Rename) -> Trace:
    """Follow the imports. Gives the edits after which the function, and nothing else, has the new name."""
    root = root.resolve()
    tracer = Tracer(root, rename.home.resolve(), rename.old, rename.new)
    result, word = Trace(edits=[], renamed=[], left=[]), re.compile(rf"\b{re.escape(rename.old)}\b")
    for path in _files_with(root, rename.old, rename.new):
        mentions = tracer.mentions(path)
        if any(meant != (m.name == rename.new) for m, meant in mentions):
            result.edits.append(Edit(path=path, only=[n for n, (_, meant) in enumerate(mentions) if meant]))
        for number, line in enumerate(_read(path).lines, 1):
            here = [(m, meant) for m, meant in mentions if m.line == number]
            renamed = sum(meant for _, meant in here)
            result.renamed += [f"{path.relative_to(root)}:{number}"] * renamed
            if len(word.findall(line.decode())) + sum(m.name == rename.new for m, _ in here) > renamed:
                result.left.append(f"{path.relative_to(root)}:{number}")
    return result


@app.tool(effect="write", idempotent=True, isolated=True, timeout=600)
def run_tests(root: Path, runner: Literal["unittest", "pytest"] = "unittest") -> Tests:
    """Run the tree's tests. Being isolated, they are really stopped by a timeout or a cancel."""
    options = ["discover"] if runner == "unittest" else ["-q", "-p", "no:cacheprovider"]
    command = [sys.executable, "-B", "-m", runner, *options]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, errors="replace")
    output = done.stdout + done.stderr
    counts = re.findall(r"^Ran (\d+) test" if runner == "unittest" else r"(\d+) passed", output, re.M)
    # Both runners exit with 5 when there are no tests.
    return Tests(
        passed=done.returncode in (0, 5), ran=int(counts[-1]) if counts else 0, output=output[-1500:]
    )


def _files_with(root: Path, *names: str) -> list[Path]:
    if not root.is_dir():
        raise ToolError(f"{root} is not a folder")
    wanted = re.compile(rb"(?<!\w)(%b)(?!\w)" % b"|".join(re.escape(name.encode()) for name in names))
    return [path for path in python_files(root.resolve()) if wanted.search(path.read_bytes())]


def _read(path: Path) -> Source:
    try:
        return Source(path)
    except UNREADABLE as error:
        raise ToolError(f"cannot read {path} as Python: {error}") from None


@app.planner
def plan(state: State) -> Intent:
    """Start with find and replace. Once that ends, or an edit objects, trace the imports and put it right."""
    if missing := [name for name in ("root", "file", "old", "new") if name not in state.input]:
        return GiveUp(f"Give {', '.join(missing)}, each with --input NAME=VALUE.")
    if state.failures or state.reason == "rejected":
        causes = [f"{step} failed:\n{tests['output']}" for step, tests in state.unexpected.items()]
        return GiveUp("; ".join(causes or [trigger.message for trigger in state.triggers]))
    root, file, old, new = (str(state.input[name]) for name in ("root", "file", "old", "new"))
    rename = literal({"home": str(Path(root, file)), "old": old, "new": new})
    tree = {"root": literal(root), "rename": rename}

    def tests(step: str, after: str) -> Step:
        args = literal({"root": root, "runner": state.input.get("runner", "unittest")})
        return Step(
            step, "run_tests", args, after=[after], expect={"properties": {"passed": {"const": True}}}
        )

    def edits(step: str, each: str, path: str, only: str | None, **more: Any) -> Step:
        undo = Action(tool="edit", args={"path": path, "rename": rename, "only": []})
        args = {"path": path, "rename": rename, "only": only}
        return Step(step, "edit", args, for_each=each, concurrency=1, undo=undo, **more)

    if state.reason == "start":
        replace = edits("replace", "${files}", "${item}", None, after=["tests_before"])
        return Plan(steps=[Step("files", "find_files", tree), tests("tests_before", "files"), replace])
    if "tests_after" not in state.results:
        # Leaving `replace` out withdraws its remaining items.
        why = "; ".join(t.message for t in state.triggers if t.reason == "replan") or "check the replacements"
        narrow = edits("narrow", "${trace.edits}", "${item.path}", "${item.only}", why="only this function")
        return Plan(steps=[Step("trace", "trace", tree, why), narrow, tests("tests_after", "narrow")])

    renamed, left = state.results["trace"]["renamed"], state.results["trace"]["left"]
    ran = state.results["tests_after"]["ran"]
    lines = [
        f'Renamed "{old}" to "{new}" in {len(renamed)} places.',
        f"{ran} tests pass." if ran else "No tests were found, so nothing has checked the result.",
        *([f'Lines that still say "{old}":', *(f"  {place}" for place in left)] if left else []),
    ]
    return Answer({"text": "\n".join(lines), "renamed": renamed, "left": left, "tests": ran})
