"""A lease on the embedded server: a shared file lock. The server runs for as long as any process has one."""

import os
import sys
import threading
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from planbus_bus.embedded import server
from planbus_bus.embedded.home import HOST, Home, ServerAddress, unusable
from planbus_bus.embedded.locks import POLL_SECONDS, FileLock
from planbus_schemas.errors import Unreachable

# A large store takes a while to recover.
START_SECONDS = 60
# A second start gets another port, in case the first was taken before the server could bind it.
STARTS = 2


def join(home: Path | None = None) -> "ServerLease":
    """Start a server that stores in `home` (default: PLANBUS_HOME, or `.planbus`), or join the one there."""
    if sys.platform == "win32":
        raise Unreachable(
            "planbus cannot run its own nats-server on Windows. "
            "Start one with `nats-server -js`, and pass --nats URL or set NATS_URL."
        )
    path = Path(os.path.expanduser(home or os.environ.get("PLANBUS_HOME") or ".planbus"))
    try:
        path = path.absolute()
    except FileNotFoundError:
        raise unusable(path, "the current folder no longer exists") from None
    return ServerLease(Home(path))


class ServerLease(AbstractContextManager["ServerLease"]):
    """Keeps the server up until it is closed or its process ends. A child process does not inherit it."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._pid = os.getpid()
        self._mutex = threading.Lock()
        self._lock: FileLock | None
        self._lock, self._address = _attach(home)

    @property
    def url(self) -> str:
        return f"nats://{HOST}:{self._address.port}"

    @property
    def token(self) -> str:
        return self._address.token

    def ensure(self) -> None:
        """Bring the server back if it has died. `url` and `token` change only if its port was taken."""
        if self._pid != os.getpid():
            raise Unreachable("This lease belongs to the parent process. Call join() for one of your own.")
        with self._mutex:
            if (old := self._lock) is None:
                raise Unreachable("This lease on the embedded nats-server is closed. Call join() again.")
            # A new lock, because the old one has no effect if the folder was deleted.
            self._lock, self._address = _attach(self._home)
            old.close()

    def restart(self, name: str) -> bool:
        """Stop that server, for `ensure` to start the next. False while its disk has no free space."""
        with self._mutex, suppress(OSError), FileLock(self._home.gate) as gate:
            if self._lock and self._home.has_free_space() and gate.take(within=server.STOP_SECONDS):
                # Another holder may have restarted it already.
                if (address := self._home.read_address()) and address.name == name:
                    server.stop(self._home)
                return True
        return False

    def close(self) -> None:
        """Give up the lease. If it was the last, the server has exited when this returns."""
        if self._pid != os.getpid():
            return
        with self._mutex:
            lock, self._lock = self._lock, None
            if lock is not None:
                _detach(self._home, lock)

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"ServerLease(url={self.url!r}, home={str(self._home.path)!r})"


def _attach(home: Home) -> tuple[FileLock, ServerAddress]:
    try:
        home.prepare()
        lock = FileLock(home.leases)
        try:
            return lock, _await_server(home, lock)
        except BaseException:
            lock.close()
            raise
    except Unreachable:
        raise
    except OSError as error:
        raise unusable(home.path, error.strerror or str(error)) from error


def _await_server(home: Home, lock: FileLock) -> ServerAddress:
    deadline = time.monotonic() + START_SECONDS
    starts = 0
    while time.monotonic() < deadline:
        with FileLock(home.gate) as gate, FileLock(home.supervisor) as supervisor:
            # The shared lock is refused while a server is stopping. Once it is held, none begins to stop.
            shared = gate.take() and lock.take(shared=True)
            if shared and supervisor.take():
                if starts == STARTS:
                    raise Unreachable(
                        f"nats-server stopped as it started, saying {home.last_log_line()!r}. "
                        f"See {str(home.log)!r}, or pass --nats URL to use another server."
                    )
                starts += 1
                server.start(home, supervisor)
        if shared and (address := home.read_address()) and server.is_ready(address):
            return address
        time.sleep(POLL_SECONDS)
    raise Unreachable(
        f"The nats-server of {str(home.path)!r} did not answer within {START_SECONDS} s. "
        f"See {home.log.name} there, and resume or end any suspended command that uses it."
    )


def _detach(home: Home, lock: FileLock) -> None:
    # If the folder is gone there is nothing to wait on, and the supervisor still stops the server.
    with lock, suppress(OSError), FileLock(home.gate) as gate:
        if not gate.take(within=server.STOP_SECONDS):
            return
        lock.close()
        with FileLock(home.leases) as leases:
            # Only a stopping supervisor refuses both kinds of lock; holders refuse only the first.
            last = leases.take() or not leases.take(shared=True)
        if last:
            server.stop(home, wait=server.STOP_SECONDS)
