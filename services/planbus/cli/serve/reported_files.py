"""The serving process of `up --reload`: it reports the files that it is made from, and ends with its parent.

Only those are watched, so neither a virtual environment nor the files that tools write cause a reload.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import sysconfig
import threading
from pathlib import Path
from typing import Any

import planbus
import planbus_bus
import planbus_schemas
from planbus.common.files import READ_EVENT

#: The variable with the descriptor of the socket to the supervisor. It is not a setting.
CHANNEL = "_PLANBUS_RELOAD_CHANNEL"


def version_of(path: str) -> str:
    """Changes with each save, whether that writes the file or replaces it. Empty for a missing file."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{found.st_ino} {found.st_mtime_ns} {found.st_size}"


def report_to_supervisor() -> bool:
    """False if this process has no supervisor."""
    if (descriptor := os.environ.pop(CHANNEL, None)) is None:
        return False
    channel = socket.socket(fileno=int(descriptor))
    channel.set_inheritable(False)
    threading.Thread(target=_die_with, args=[channel], name="planbus-reload", daemon=True).start()
    sys.addaudithook(_Reporter(channel).on_event)
    return True


def _die_with(channel: socket.socket) -> None:
    """The supervisor sends nothing, so the read returns only once that has been killed."""
    with contextlib.suppress(OSError):
        channel.recv(1)
    os.killpg(0, signal.SIGKILL)


class _Reporter:
    """`sys.modules` would lack a module that fails to load, and it is that file which is fixed next."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._reported: set[str] = set()
        own = (Path(each.__file__ or "").parent for each in (planbus, planbus_bus, planbus_schemas))
        self._libraries = tuple(f"{each}{os.sep}" for each in (sysconfig.get_path("stdlib"), *own))

    def on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event == READ_EVENT:
            self._report(os.path.abspath(args[0]))
        elif event in ("compile", "exec") and (caller := sys._getframe().f_back):
            path = args[1] if event == "compile" else getattr(args[0], "co_filename", None)
            if caller.f_code.co_filename == "<frozen importlib._bootstrap>" and self._is_users(path):
                self._report(str(path))

    def _is_users(self, path: object) -> bool:
        if not (isinstance(path, str) and os.path.isabs(path)) or path.startswith(self._libraries):
            return False
        return {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))

    def _report(self, path: str) -> None:
        if path not in self._reported:
            self._reported.add(path)
            with contextlib.suppress(OSError):
                self._channel.sendall(json.dumps([path, version_of(path)]).encode() + b"\n")
