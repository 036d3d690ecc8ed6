"""The folder that holds the embedded server's store, locks and secrets."""

import json
import os
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from planbus_schemas.errors import BadInput

HOST = "127.0.0.1"
# Enough for a server to start and get some work done before the disk is full again.
_MIN_FREE_BYTES = 4 << 20


@dataclass(frozen=True)
class ServerAddress:
    """`name` distinguishes our server from another that has taken its port, without sending it the token."""

    port: int
    name: str
    token: str = field(repr=False)


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "nats.conf"
        self.address = path / "nats.json"
        self.log = path / "nats.log"
        # Held briefly by a process that takes or returns a lease, or tests or takes the locks below.
        self.gate = path / "nats-gate.lock"
        # Shared by the lease holders. The supervisor gets it once they are gone, and stops the server.
        self.leases = path / "nats-leases.lock"
        # Held by the supervisor. It names the process group of the supervisor and the server.
        self.supervisor = path / "nats-supervisor.lock"
        # Held by the server itself too, so that it outlasts a killed supervisor.
        self.store = path / "nats-store.lock"

    def prepare(self) -> None:
        try:
            self.path.mkdir(mode=0o700, parents=True)
            (self.path / ".gitignore").write_text("*\n")
        except FileExistsError:
            if not self.path.is_dir():
                raise unusable(self.path, "it is not a folder") from None
            # The folder is the user's, so their own files stay visible to git.
            with suppress(FileExistsError), open(self.path / ".gitignore", "x") as ignore:
                ignore.write("/.gitignore\n/jetstream/\n/nats.*\n/nats-*.lock\n")

    def read_address(self) -> ServerAddress | None:
        try:
            stored = json.loads(self.address.read_bytes())
            address = ServerAddress(int(stored["port"]), stored["name"], stored["token"])
            # Both strings go into the server's configuration.
            valid = address.name.isalnum() and address.token.isalnum() and 0 < address.port < 65536
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, OverflowError):
            return None
        return address if valid else None

    def configure(self, address: ServerAddress) -> None:
        # The server runs in this folder, so no path has to survive the configuration's quoting.
        _write_private(
            self.config,
            f'listen: "{HOST}:{address.port}"\n'
            f'server_name: "{address.name}"\n'
            f'authorization {{ token: "{address.token}", timeout: 10 }}\n'
            'jetstream { store_dir: ".", sync_interval: always }\n',
        )
        _write_private(self.address, json.dumps(asdict(address)))
        _write_private(self.log, "")

    def has_free_space(self) -> bool:
        """Tries a write, which also detects a quota or a disk that has become read-only."""
        try:
            with tempfile.TemporaryFile(dir=self.path) as trial:
                trial.write(os.urandom(_MIN_FREE_BYTES))
                trial.flush()
                os.fsync(trial.fileno())
        except OSError:
            return False
        return True

    def last_log_line(self) -> str:
        lines = self.log.read_text(errors="replace").strip().splitlines()
        return lines[-1] if lines else ""


def unusable(path: Path, why: str) -> BadInput:
    return BadInput(
        f"Cannot keep planbus's data in {str(path)!r}: {why}. "
        "Set PLANBUS_HOME to a folder that you can write to, or pass --nats URL."
    )


def _write_private(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.new")
    draft.unlink(missing_ok=True)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(text)
    draft.replace(path)
