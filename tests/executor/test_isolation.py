import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import planbus
from planbus import App
from planbus.hosting.loading import load_app
from planbus_schemas.errors import BadInput
from support.calls import QUICK, eventually, one_step, outcome_of, question_of, serving
from support.chat_app import text_of

pytestmark = pytest.mark.usefixtures("nats")

SOURCE = """
import asyncio, ctypes, os, pathlib, resource, signal, subprocess, sys
import planbus
from planbus import App, Context, SyncContext

app = App(lifespan=lambda: "deps")

def mark():
    with open("marks", "a") as marks:
        return marks.write("x") and marks.tell()

@app.tool(effect="read", isolated=True)
def hang(ctx: SyncContext):
    ctx.spend(usd=1)
    child = subprocess.Popen(["sleep", "100"])
    pathlib.Path("pids.new").write_text(f"{os.getpid()} {child.pid}")
    os.rename("pids.new", "pids")
    # Holds the interpreter's lock, so that no other thread can run.
    ctypes.PyDLL(None).sleep(100)

app.tool(name="hang_briefly", effect="read", isolated=True, timeout=3)(hang)

@app.tool(isolated=True)
def crash(how: str) -> str:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if mark() == 1:
        os._exit(7) if how == "exit" else os.kill(os.getpid(), signal.SIGSEGV)
    return "survived"

app.tool(name="crash_again", idempotent=True, isolated=True)(crash)

@app.tool(isolated=True)
async def chat(ctx: Context) -> list:
    print('["result", null]', sys.stdin.read(), "x" * 100)
    await ctx.progress("working", done=1)
    await ctx.spend(tokens=2)
    return [await ctx.once("mark", mark), await ctx.ask("name?"), ctx.principal]

@app.tool(effect="read", isolated=True)
def greet(ctx: SyncContext) -> dict:
    ctx.stream("Hello, ")
    ctx.stream("Zoë")
    return {"greeted": True}

@app.tool(effect="read", isolated=True)
def who(ctx: SyncContext, deps: bool = False):
    return ctx.deps if deps else os.getpid()

async def main():
    async with app.serve(), planbus.connect() as client:
        run = await client.submit(plan={"steps": [{"id": "s", "tool": sys.argv[1]}]})
        outcome = await run.result(60)
        print(outcome.status, outcome.error)
"""
GUARDED = 'if __name__ == "__main__":\n    asyncio.run(main())\n'
ONE_ATTEMPT = {**QUICK, "retries": {"attempts": 1}}


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (script := tmp_path / "risky.py").write_text(SOURCE + GUARDED)
    yield script
    sys.modules.pop("risky", None)


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


async def hanging():
    await eventually(Path("pids").exists, "the tool to start")
    return Path("pids").read_text().split()


async def gone(pids):
    await eventually(lambda: not any(map(alive, pids)), "the processes to end")


@pytest.mark.slow
async def test_a_timeout_ends_the_process_and_its_children_and_keeps_the_cost():
    async with serving(load_app("risky.py"), policy={**QUICK, "retries": {"attempts": 10}}) as client:
        run = await client.submit(plan=one_step("hang_briefly"), limits={"usd": 1})
        await gone(await hanging())
        assert "has used 1 usd" in (await run.result(60)).error.message


async def test_a_cancel_ends_the_process_and_its_children():
    async with serving(load_app("risky.py")) as client:
        run = await client.submit(plan=one_step("hang"))
        pids = await hanging()
        assert all(map(alive, pids))
        await run.cancel()
        assert (await run.result(60)).status == "cancelled"
        await gone(pids)


async def test_a_crash_is_retried_if_the_tool_is_idempotent():
    async with serving(load_app("risky.py")) as client:
        assert (await outcome_of(client, "crash_again", {"how": "exit"})).answer == "survived"


async def test_a_crash_is_otherwise_an_unknown_outcome_and_spares_the_pool():
    async with serving(load_app("risky.py")) as client:
        question = await question_of(await client.submit(plan=one_step("crash", {"how": "signal"})))
        assert (question.kind, Path("marks").read_text()) == ("unknown_outcome", "x")
        assert "signal 11" in question.text
        assert (await outcome_of(client, "crash", {"how": "signal"})).answer == "survived"


async def test_the_context_works_and_printing_is_harmless(script):
    sys.path.insert(0, str(script.parent))
    async with serving(importlib.import_module("risky").app) as client:
        run = await client.submit(plan=one_step("chat"), principal={"user": "ada"})
        await run.answer(await question_of(run), "Ada")
        assert (await run.result(60)).answer == [1, "Ada", {"user": "ada"}]
        assert (await run.status()).cost.tokens == 4


async def test_streamed_text_reaches_a_reader():
    async with serving(load_app("risky.py")) as client:
        run = await client.submit(plan=one_step("greet"))
        assert text_of([chunk async for chunk in run.stream()]) == "Hello, Zoë"


async def test_deps_are_out_of_reach_and_the_error_says_why(script):
    script.rename("json.py")
    async with serving(load_app("json.py"), policy=ONE_ATTEMPT) as client:
        error = (await outcome_of(client, "who", {"deps": True})).error
    assert "an isolated tool has no ctx.deps" in error.message


@pytest.mark.slow
async def test_no_process_outlives_an_executor_that_is_killed(script):
    executor = subprocess.Popen([sys.executable, script, "hang"])
    try:
        pids = await hanging()
    finally:
        executor.kill()
        executor.wait()
    await gone(pids)


@pytest.mark.slow
def test_a_module_of_a_package_may_be_the_main_program():
    Path("shop").mkdir()
    Path("shop/__init__.py").write_text("NAME = 'shop'")
    Path("shop/main.py").write_text("from . import NAME" + SOURCE + GUARDED)
    command = [sys.executable, "-m", "shop.main", "who"]
    assert subprocess.run(command, capture_output=True, text=True, timeout=60).stdout == "succeeded None\n"


@pytest.mark.slow
@pytest.mark.parametrize("comment", ["", "# This once had a __main__ guard.\n"])
async def test_a_script_with_no_main_guard_is_told_so_and_does_not_multiply(script, comment):
    script.write_text(SOURCE + comment + "asyncio.run(main())\n")
    ended = subprocess.run([sys.executable, script, "who"], capture_output=True, text=True, timeout=60)
    assert 'under `if __name__ == "__main__":`' in ended.stdout + ended.stderr
    async with planbus.connect() as client:
        assert len(await client.runs()) == (1 if comment else 0)


async def test_a_tool_that_no_process_could_import_is_refused_at_the_start():
    app = App()

    @app.tool(isolated=True)
    def local(): ...

    with pytest.raises(BadInput, match=r"test_isolation.py, line \d+.*top level"):
        async with app.serve():
            pass
