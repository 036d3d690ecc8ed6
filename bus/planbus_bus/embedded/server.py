"""Starts, probes and stops the server of one home. To start or stop it, the caller must hold `Home.gate`."""

import os
import secrets
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from planbus_bus.embedded.binary import find_server
from planbus_bus.embedded.home import HOST, Home, ServerAddress
from planbus_bus.embedded.locks import FileLock
from planbus_schemas.errors import Unreachable

# Longer than the supervisor gives the server, so that the supervisor acts first.
STOP_SECONDS = 12


def start(home: Home, supervisor: FileLock) -> None:
    """Start a supervisor, and hand it its lock, which the caller has taken."""
    executable = find_server()
    with FileLock(home.store) as store:
        _take_store(home, store, supervisor)
        os.ftruncate(supervisor.fd, 0)
        home.configure(_choose_address(home.read_address()))
        script = Path(__file__).with_name("supervisor.py")
        locks = (supervisor.fd, store.fd)
        arguments = (executable, home.config, home.address, home.leases, *locks)
        try:
            with open(home.log, "ab") as log:
                subprocess.run(
                    [sys.executable, "-I", "-S", script, *map(str, arguments)],
                    cwd=home.path,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=locks,
                    start_new_session=True,
                )
        finally:
            # Even after Ctrl-C the supervisor may be running, and unlocking would unlock it too.
            supervisor.disown()
            store.disown()


def stop(home: Home, *, wait: float = 0) -> None:
    """Stop the supervisor and the server, after giving them `wait` seconds to exit by themselves."""
    with FileLock(home.supervisor) as supervisor, FileLock(home.store) as store:
        if wait:
            supervisor.take(within=wait)
        _take_store(home, store, supervisor)


def is_ready(address: ServerAddress) -> bool:
    """Whether the server of this name greets clients, which it does only once JetStream is ready."""
    try:
        with socket.socket() as probe:
            probe.settimeout(1)
            probe.connect((HOST, address.port))
            with probe.makefile("rb") as stream:
                return f'"{address.name}"'.encode() in stream.readline(1 << 16)
    except OSError:
        return False


def _take_store(home: Home, store: FileLock, supervisor: FileLock) -> None:
    """Take the store's lock, stopping the server that holds it if need be."""
    if store.take(within=0.1):
        return
    # The store is still locked, so the group still has a member and its id has not been reused.
    group = os.pread(supervisor.fd, 20, 0)
    for number in (signal.SIGTERM, signal.SIGKILL):
        if group.isdigit() and int(group) > 1:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(int(group), number)
            if store.take(within=STOP_SECONDS):
                return
    raise Unreachable(
        f"Another process holds the lock {str(home.store)!r}. Stop it, or set PLANBUS_HOME to another folder."
    )


def _choose_address(last: ServerAddress | None) -> ServerAddress:
    """A server that did not stop cleanly may have clients, which reconnect if port and token stay."""
    name = f"planbus{secrets.token_hex(8)}"
    if last:
        with suppress(OSError):
            return ServerAddress(_free_port(last.port), name, last.token)
    return ServerAddress(_free_port(0), name, secrets.token_hex(32))


def _free_port(wanted: int) -> int:
    with socket.socket() as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        trial.bind((HOST, wanted))
        return int(trial.getsockname()[1])
