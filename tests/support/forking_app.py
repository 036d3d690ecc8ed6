"""Tools that start a child in each way there is, signal it at once, and say how it ended."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import time

from planbus import App

app = App()
SLEEP = ["sleep", "20"]


def by_multiprocessing(method):
    child = multiprocessing.get_context(method).Process(target=time.sleep, args=(20,))
    child.start()
    child.terminate()
    child.join()
    return child.exitcode


def forked(work, then=lambda pid: None):
    if not (pid := os.fork()):
        try:
            os._exit(work() or 0)
        finally:
            os._exit(1)
    then(pid)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def by_subprocess(**options):
    with subprocess.Popen(SLEEP, **options) as child:
        child.terminate()
    return child.returncode


def has_usual_state():
    return (
        signal.getsignal(signal.SIGINT) is signal.default_int_handler
        and signal.set_wakeup_fd(-1) == -1
        and not signal.pthread_sigmask(signal.SIG_BLOCK, ())
    )


def fates():
    def terminate(pid):
        os.kill(pid, signal.SIGTERM)

    spawned = os.posix_spawnp(SLEEP[0], SLEEP, os.environ)
    terminate(spawned)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        total = sum(pool.map(abs, [-1, -2]))
    ended = {
        "multiprocessing": by_multiprocessing("fork"),
        "fork": forked(lambda: time.sleep(20), terminate),
        "subprocess": by_subprocess(),
        "preexec_fn": by_subprocess(preexec_fn=os.setsid),
        "posix_spawn": os.waitstatus_to_exitcode(os.waitpid(spawned, 0)[1]),
    }
    return {"ended": ended, "pool": total, "usual": forked(lambda: 7 * has_usual_state()) == 7}


@app.tool(effect="read")
def in_a_thread() -> dict:
    return fates()


@app.tool(effect="read")
async def on_the_loop() -> dict:
    child = await asyncio.create_subprocess_exec(*SLEEP)
    child.terminate()
    found = fates()
    found["ended"]["asyncio"] = await child.wait()
    return found


@app.tool(effect="read", isolated=True)
def isolated() -> dict:
    return fates()


@app.tool(effect="read")
def in_new_interpreters() -> dict:
    return {method: by_multiprocessing(method) for method in ("spawn", "forkserver")}
