"""Have a model commit to a real repository through two real MCP servers, and check each stage.

The first use installs the servers into ~/.cache/planbus/mcp, or under XDG_CACHE_HOME. It needs git and npm.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "planbus" / "mcp"
GIT_SERVER = "mcp-server-git==2026.10.19"
FILE_SERVER = "@modelcontextprotocol/server-filesystem@2026.8.31"

GOAL = "Read the file notes/message.txt. Then, in the repository shop, commit with that text as the message."
MESSAGE = "Raise the price of tea to 4"


def run(*command: object, cwd: Path | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"This failed: {shlex.join(words)}\n{done.stderr[-2000:]}")
    return done.stdout.strip()


def install() -> list[str]:
    """The folders that have the servers' commands."""
    if missing := [name for name in ("git", "node", "npm") if not shutil.which(name)]:
        sys.exit(f"This example needs {' and '.join(missing)} on PATH.")
    stamp, wanted = CACHE / "installed", f"{GIT_SERVER} {FILE_SERVER}"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {wanted} into {CACHE}", file=sys.stderr)
        run(sys.executable, "-m", "venv", CACHE / "venv")
        run(CACHE / "venv/bin/python", "-m", "pip", "install", GIT_SERVER)
        run("npm", "install", "--prefix", CACHE, "--no-package-lock", "--ignore-scripts", FILE_SERVER)
        stamp.write_text(wanted)
    return [str(CACHE / "venv/bin"), str(CACHE / "node_modules/.bin")]


def set_up(work: Path) -> Path:
    for name in ("mcp.json", "grant.yaml", "policy.yaml", "instructions.yaml"):
        shutil.copy(HERE / name, work)
    (work / "notes").mkdir()
    (work / "notes/message.txt").write_text(MESSAGE)
    run("git", "init", shop := work / "shop")
    for key, value in (
        ("user.name", "Example"),
        ("user.email", "shop@example.com"),
        ("commit.gpgsign", "false"),
    ):
        run("git", "config", key, value, cwd=shop)
    (shop / "prices.csv").write_text("tea,3\n")
    run("git", "add", ".", cwd=shop)
    run("git", "commit", "-m", "Open the shop", cwd=shop)
    (shop / "prices.csv").write_text("tea,4\n")
    run("git", "add", ".", cwd=shop)
    return shop


def snapshot(shop: Path) -> list[str]:
    views = (["show-ref", "--head"], ["status", "--porcelain"], ["diff", "HEAD"], ["count-objects"])
    return [run("git", *view, cwd=shop) for view in views]


def planbus(work: Path, *words: str, expect: int) -> str:
    print(f"\n$ planbus {shlex.join(words)}", file=sys.stderr)
    done = subprocess.run(
        [sys.executable, "-m", "planbus", *words],
        cwd=work,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
    )
    if done.returncode != expect:
        sys.exit(f"FAILED: it exited with {done.returncode}, not {expect}.\n{done.stdout}")
    return done.stdout


def check(holds: bool, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


def demonstrate(work: Path, model: str) -> None:
    shop = set_up(work)
    before = snapshot(shop)
    flags = ["--mcp", "mcp.json", "--grant", "grant.yaml", "--policy", "policy.yaml"]
    flags += ["--model", model, "--instructions", "instructions.yaml", "--json"]

    (question,) = json.loads(planbus(work, "run", GOAL, "--id", "commit", *flags, expect=3))["questions"]
    check(
        (question["kind"], question["tool"]) == ("approval", "git.git_commit"),
        "the commit waits for approval",
    )
    check(question["args"]["message"] == MESSAGE, "its message is the text that the file server read")
    check(snapshot(shop) == before, "the repository is unchanged while the approval waits")

    planbus(work, "approve", "commit", expect=0)
    outcome = json.loads(planbus(work, "wait", "commit", *flags, expect=0))
    log = run("git", "log", "--all", "--format=%s", cwd=shop).splitlines()
    check(log == [MESSAGE, "Open the shop"], "after the approval there is one new commit, with that message")
    check(run("git", "show", "HEAD:prices.csv", cwd=shop) == "tea,4", "it holds the staged change")
    check(not run("git", "status", "--porcelain", cwd=shop), "nothing else has changed")
    print(f"Answer: {outcome['answer']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="as for `planbus run --model`")
    model = parser.parse_args().model
    os.environ["PATH"] = os.pathsep.join([*install(), os.environ["PATH"]])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # A store of its own, which goes with the folder.
        os.environ.pop("NATS_URL", None)
        os.environ["PLANBUS_HOME"] = str(Path(folder, ".planbus"))
        demonstrate(Path(folder), model)


if __name__ == "__main__":
    main()
