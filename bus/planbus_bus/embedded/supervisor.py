"""Keeps one nats-server running for as long as any process holds a lease.

A script, run as `python -I -S` in the home folder and in a session of its own: it can import only the
standard library. It inherits the supervisor's lock and the store's, already held, and never polls.
"""

import fcntl
import os
import signal
import sys
import time
from _thread import start_new_thread
from contextlib import suppress

STOP_SECONDS = 10
FAILURES_IN_A_ROW = 3
HEALTHY_SECONDS = 10
RESTART_PAUSE_SECONDS = 0.03


def main(server: str, config: str, address: str, leases: str, own_lock: str, store_lock: str) -> None:
    os.umask(0o077)
    # The starter may have ignored or blocked these, and that is inherited.
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGCHLD, signal.SIGUSR1})
    # A signal that is ignored by default may be dropped even while it is blocked.
    signal.signal(signal.SIGCHLD, lambda *_: None)

    leases_fd = os.open(leases, os.O_RDWR)
    os.set_inheritable(int(own_lock), False)
    os.pwrite(int(own_lock), str(os.getpgrp()).encode(), 0)
    # The starter is left with no child to reap.
    if os.fork():
        os._exit(0)

    guard = start_guard(int(store_lock))
    start_new_thread(await_last_lease, (leases_fd,))
    if serve([server, "-c", config]):
        # Relative, because the folder may have been deleted and recreated for another server.
        for secret in (address, config):
            with suppress(FileNotFoundError):
                os.unlink(os.path.basename(secret))
    os.kill(guard, signal.SIGKILL)
    os.waitpid(guard, 0)
    os._exit(0)


def start_guard(store_lock: int) -> int:
    """Start a shell that stops this process group if the supervisor is killed, which closes its pipe."""
    read_end, _ = os.pipe()
    actions = [(os.POSIX_SPAWN_DUP2, read_end, 0), (os.POSIX_SPAWN_CLOSE, store_lock)]
    return os.posix_spawn("/bin/sh", ["sh", "-c", "read _; kill -TERM 0"], {}, file_actions=actions)


def await_last_lease(leases: int) -> None:
    # Signals are for the main thread, whose waits they must interrupt.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGALRM})
    # Kept until exit, so that no process gets a lease on a server that is stopping.
    fcntl.flock(leases, fcntl.LOCK_EX)
    os.kill(os.getpid(), signal.SIGUSR1)


def serve(command: list[str]) -> bool:
    """Run the server, again if it dies. True once no lease is left, false if it keeps failing."""
    failures = 0
    while failures < FAILURES_IN_A_ROW:
        began = time.monotonic()
        pid = os.posix_spawn(command[0], command, os.environ, setsigmask=())
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            if signal.sigwait({signal.SIGCHLD, signal.SIGUSR1}) == signal.SIGUSR1:
                stop(pid)
                return True
        was_stopped = os.waitstatus_to_exitcode(ended[1]) in (0, -signal.SIGTERM, -signal.SIGKILL)
        failures = 0 if was_stopped or time.monotonic() - began > HEALTHY_SECONDS else failures + 1
        time.sleep(RESTART_PAUSE_SECONDS)
        if signal.SIGUSR1 in signal.sigpending():
            return True
    return False


def stop(pid: int) -> None:
    os.kill(pid, signal.SIGTERM)
    os.kill(pid, signal.SIGCONT)
    signal.signal(signal.SIGALRM, lambda *_: os.kill(pid, signal.SIGKILL))
    signal.alarm(STOP_SECONDS)
    os.waitpid(pid, 0)
    signal.alarm(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
