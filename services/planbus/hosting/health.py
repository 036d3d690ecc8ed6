"""/healthz and /readyz. They are served from their own thread, so that they can report a stuck loop."""

import asyncio
import re
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from typing import Literal

from planbus_bus.bus import Bus
from planbus_bus.transport.problems import Problems
from planbus_schemas.errors import BadInput

# Long, since the restart that follows leaves the outcomes of the calls under way unknown.
STUCK_SECONDS = 60.0
_BEAT_SECONDS = 1.0


class Health:
    """Liveness depends on nothing outside the process, so an outage of NATS causes no restarts."""

    def __init__(self) -> None:
        self._last_beat: dict[str, float] = {}
        self._bus: Bus | None = None
        #: Passed to the connection, so that its problems show while the process is still starting.
        self.problems = Problems()
        #: None while the roles are served.
        self.stage: Literal["starting", "draining"] | None = "starting"

    @contextmanager
    def watch_bus(self, bus: Bus) -> Iterator[None]:
        self._bus, self.problems = bus, bus.problems
        with self.watch_loop("the bus"):
            yield

    @contextmanager
    def watch_loop(self, name: str) -> Iterator[None]:
        """Within the block, the process counts as alive only if the running event loop makes progress."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def beat() -> None:
            nonlocal timer
            self._last_beat = self._last_beat | {name: time.monotonic()}
            timer = loop.call_later(_BEAT_SECONDS, beat)

        beat()
        try:
            yield
        finally:
            timer.cancel()
            self._last_beat = {each: at for each, at in self._last_beat.items() if each != name}

    def why_not_alive(self) -> str | None:
        for name, at in self._last_beat.items():
            if (seconds := time.monotonic() - at) > STUCK_SECONDS:
                return f"the event loop of {name} has not turned for {seconds:.0f} s"
        return None

    def why_not_ready(self) -> str | None:
        state = self.why_not_alive() or self.stage
        if not (state or (self._bus and self._bus.connected)):
            state = "not connected to NATS"
        return "\n".join(filter(None, [state, *self.problems.current()])) or None


def host_and_port(text: str, source: str, *, lowest: int = 1) -> tuple[str, int]:
    """`source` names the flag or the variable that the text came from."""
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_.-]+)):([0-9]{1,5})", text)
    if not match or not lowest <= int(match[3]) < 65_536:
        raise BadInput(
            f"{source} is {text!r:.200}, which is not HOST:PORT. "
            "Use 127.0.0.1:8080, say, or 0.0.0.0:8080 in a container."
        )
    return match[1] or match[2], int(match[3])


@contextmanager
def serve_health(health: Health, address: str) -> Iterator[None]:
    host, port = host_and_port(address, "--health or PLANBUS_HEALTH")
    checks = {"/healthz": health.why_not_alive, "/readyz": health.why_not_ready}

    class Probe(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            if check := checks.get(self.path.partition("?")[0]):
                status, text = (503, why) if (why := check()) else (200, "ok")
            else:
                status, text = 404, "there are only /healthz and /readyz"
            body = f"{text}\n".encode()
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        def handle_error(self, request: object, client_address: object) -> None:
            """A client that disconnects early is not worth a log line."""

    try:
        server = Server((host, port), Probe)
    except (OSError, TypeError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadInput(
            f"Cannot serve health at {address} ({cause}). Give each process a free port on a local address."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=[0.25], name="planbus-health", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
