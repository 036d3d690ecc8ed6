"""The folder that holds a deployment's secrets, and which of them each process is given."""

import hashlib
import re
import secrets
import shlex
from collections.abc import Mapping
from pathlib import Path

from deployer import certificates
from deployer.environment import NODES
from deployer.templates import DEPLOY
from deployer.topology import CONSOLE, SUBJECTS, Topology
from planbus.admin.accounts import CONFIGURATION, write_accounts
from planbus_schemas.errors import BadInput

Files = dict[str, bytes]
# Routers see an account's limit, and not a clustered server's own, which is 75% of its disk.
_USABLE_SHARE = 0.6
_TOKEN_VARIABLE = "PLANBUS_CONSOLE_TOKEN"
MARKER = ".planbus-deployment"
_STORE_KEY, _ENCRYPTED = "store.key", ".encrypted"


class State:
    """Only its owner can enter it. The files within are readable, since containers run as other users."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().resolve()

    def prepare(self, topology: Topology, hosts: list[str], volume: int) -> None:
        """Keys and the authority are made once, and kept. `volume` is each node's disk, in bytes."""
        if self.folder.exists() and any(self.folder.iterdir()) and not (self.folder / MARKER).exists():
            raise BadInput(f"{self.folder} holds other files. Give --state a folder of its own.")
        self.folder.mkdir(parents=True, exist_ok=True)
        self.folder.chmod(0o700)
        self.write(MARKER, b"")
        self.write(".gitignore", b"*\n")
        storage = int(volume * _USABLE_SHARE) * len(NODES)
        write_accounts(topology.users, SUBJECTS, self.folder / "keys", storage)
        if fresh := not (self.folder / "tls/ca.pem").exists():
            self._write_pair("ca", certificates.new_authority())
        known = not fresh and (self.folder / "tls/server.pem").exists()
        if not (known and certificates.is_current(self.read("tls/server.pem"), hosts)):
            authority = self.read("tls/ca.pem"), self.read("tls/ca.key")
            self._write_pair("server", certificates.new_certificate(authority, hosts))
        for service in topology.services:
            if not (self.folder / (name := f"env/{service.name}.env")).exists():
                self.write(name, b"# NAME=value, for this service alone. Quotes are part of the value.\n")
            if service.name == CONSOLE and not self.variables(CONSOLE).get(_TOKEN_VARIABLE):
                # Or the console would make one at each start, and print it to its log.
                line = f"\n{_TOKEN_VARIABLE}={secrets.token_urlsafe(24)}\n"
                self.write(name, self.read(name).rstrip(b"\n") + line.encode())

    def encrypt(self) -> None:
        """Permanent, since the nodes could not open their stores again without the key."""
        if not (self.folder / _ENCRYPTED).exists():
            if not (self.folder / _STORE_KEY).exists():
                self.write(_STORE_KEY, secrets.token_urlsafe(32).encode()).chmod(0o600)
            self.write(_ENCRYPTED, b"")

    def _encryption(self) -> bytes:
        if not (self.folder / _ENCRYPTED).exists():
            return b"# The store is not encrypted.\n"
        path = self.folder / _STORE_KEY
        if not (path.exists() and re.fullmatch(rb"[\w+/=-]{32,}", key := path.read_bytes().strip())):
            raise BadInput(
                f"The nodes' stores are encrypted, and {path} does not hold their key, "
                "which is 32 or more characters of base64. Put it back from your copy."
            )
        return b'cipher: aes\nkey: "%s"\n' % key

    def _write_pair(self, name: str, pair: certificates.Pair) -> None:
        # The certificate is written last, so that its presence shows that the pair is complete.
        self.write(f"tls/{name}.key", pair[1])
        self.write(f"tls/{name}.pem", pair[0])

    def read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def write(self, name: str, data: bytes) -> Path:
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_name(f".{path.name}.new")).write_bytes(data)
        draft.chmod(0o644)
        return draft.replace(path)

    def node_files(self) -> Files:
        return {
            "nats.conf": (DEPLOY / "nats.conf").read_bytes(),
            "encryption.conf": self._encryption(),
            CONFIGURATION: self.read(f"keys/{CONFIGURATION}"),
            **{name: self.read(f"tls/{name}") for name in ("ca.pem", "server.pem", "server.key")},
        }

    def user_files(self, user: str) -> Files:
        return {"ca.pem": self.read("tls/ca.pem"), "user.nk": self.read(f"keys/{user}.nk")}

    def mount(self, name: str, files: Files) -> Path:
        for file, data in files.items():
            self.write(f"mounts/{name}/{file}", data)
        (folder := self.folder / "mounts" / name).chmod(0o755)
        return folder

    def variables(self, user: str) -> dict[str, str]:
        found, path = {}, self.folder / f"env/{user}.env"
        for number, line in enumerate(path.read_bytes().splitlines(), 1):
            text = line.decode(errors="replace")
            if match := re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)=([^\0\ufffd]*)", text):
                found[match[1]] = match[2]
            elif text.strip() and not text.lstrip().startswith("#"):
                raise BadInput(f"{path}, line {number}, is not NAME=value in UTF-8. Fix or remove it.")
        return found

    def write_logins(self, topology: Topology, urls: list[str]) -> None:
        """For a shell on this machine: `. STATE/as/USER`."""
        for user in topology.users:
            values = {
                "NATS_URL": ",".join(urls),
                "NATS_CA": str(self.folder / "tls/ca.pem"),
                "NATS_NKEY": str(self.folder / f"keys/{user.name}.nk"),
            }
            lines = (f"export {name}={shlex.quote(value)}\n" for name, value in values.items())
            self.write(f"as/{user.name}", "".join(lines).encode())


def digest(*parts: Mapping[str, object]) -> str:
    return hashlib.sha256(repr([sorted(part.items()) for part in parts]).encode()).hexdigest()[:16]
