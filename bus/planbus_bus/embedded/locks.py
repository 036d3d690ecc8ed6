"""File locks that end with the process that took them, however it ends."""

import os
import sys
import threading
import time
from contextlib import AbstractContextManager
from pathlib import Path

if sys.platform != "win32":
    import fcntl

POLL_SECONDS = 0.003

_open: set["FileLock"] = set()
# Held across a fork, so that a child never gets a descriptor that `_open` does not list.
_registry = threading.RLock()


class FileLock(AbstractContextManager["FileLock"]):
    """An flock. (A POSIX record lock would be lost when any tool in the process read the file.)"""

    def __init__(self, path: Path) -> None:
        with _registry:
            opened = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                # Never 0 to 2, even where those are closed: a child's own streams would replace it.
                self.fd: int = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, 3)
            finally:
                os.close(opened)
            _open.add(self)

    def take(self, *, shared: bool = False, within: float = 0) -> bool:
        deadline = time.monotonic() + within
        while True:
            try:
                fcntl.flock(self.fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                return True
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(POLL_SECONDS)

    def close(self) -> None:
        with _registry:
            try:
                if self in _open:
                    # A child that is between fork and exec still has a copy of the descriptor.
                    fcntl.flock(self.fd, fcntl.LOCK_UN)
            finally:
                self.disown()

    def disown(self) -> None:
        """Leave the lock to the other process that shares this descriptor."""
        with _registry:
            if self in _open:
                _open.remove(self)
                os.close(self.fd)

    def __exit__(self, *_: object) -> None:
        self.close()


def _disown_all() -> None:
    global _registry
    _registry = threading.RLock()
    for lock in list(_open):
        lock.disown()


if sys.platform != "win32":
    os.register_at_fork(
        before=lambda: _registry.acquire(),
        after_in_parent=lambda: _registry.release(),
        after_in_child=_disown_all,
    )
