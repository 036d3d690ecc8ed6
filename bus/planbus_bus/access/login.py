"""Credentials and TLS, from the variables that the `nats` command reads. No message repeats a value."""

import base64
import binascii
import os
import re
import secrets
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from planbus_schemas.errors import BadInput

_METHODS = ("NATS_CREDS", "NATS_NKEY", "NATS_TOKEN", "NATS_USER")
_VARIABLES = (*_METHODS, "NATS_PASSWORD", "NATS_CA", "NATS_CERT", "NATS_KEY")
_SEED = re.compile(rb"\bSU[A-Z2-7]{56}\b")
_JWT = re.compile(rb"\beyJ[\w-]+\.[\w-]+\.[\w-]+")
_MAX_FILE_BYTES = 1 << 20


def _nkeys() -> Any:
    import nkeys  # type: ignore[import-untyped]

    return nkeys


@dataclass(frozen=True)
class Key:
    """An nkey: a user signs the server's challenge with the seed, and the server has only the public key."""

    seed: bytes = field(repr=False)

    @classmethod
    def new(cls) -> "Key":
        nkeys = _nkeys()
        return cls(nkeys.encode_seed(secrets.token_bytes(32), nkeys.PREFIX_BYTE_USER))

    @classmethod
    def find_in(cls, text: bytes) -> "Key | None":
        """The user's seed in a file, unless its checksum is wrong."""
        if not (found := _SEED.search(text)):
            return None
        raw = base64.b32decode(found[0] + b"======")
        return cls(found[0]) if binascii.crc_hqx(raw[:-2], 0) == int.from_bytes(raw[-2:], "little") else None

    @property
    def public(self) -> str:
        return str(_nkeys().from_seed(self.seed).public_key.decode())

    def sign(self, challenge: str) -> bytes:
        return base64.b64encode(_nkeys().from_seed(self.seed).sign(challenge.encode()))


@dataclass(frozen=True)
class Login:
    given: Mapping[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def from_environ(cls, environ: Mapping[str, str], url: str) -> "Login":
        given = {name: environ[name] for name in _VARIABLES if environ.get(name)}
        methods = [name for name in _METHODS if name in given] + ["the URL"] * ("@" in url)
        if len(methods) > 1:
            raise BadInput(
                f"There are credentials in both {methods[0]} and {methods[1]}. Give only one of them."
            )
        for pair in ("NATS_USER", "NATS_PASSWORD"), ("NATS_CERT", "NATS_KEY"):
            for name, other in pair, pair[::-1]:
                if name in given and other not in given:
                    raise BadInput(f"{name} is set and {other} is not. Set both, or neither.")
        return cls(given)

    @property
    def method(self) -> str | None:
        """The variable that holds the credentials."""
        return next((name for name in (*_METHODS, "NATS_CERT") if name in self.given), None)

    def options(self) -> dict[str, Any]:
        """For nats-py. Files are read for each connection, so a renewed certificate needs no restart."""
        options: dict[str, Any] = {
            option: self.given[name]
            for option in ("token", "user", "password")
            if (name := f"NATS_{option.upper()}") in self.given
        }
        if self.method == "NATS_NKEY":
            options["nkeys_seed_str"] = self._key("NATS_NKEY", self._read("NATS_NKEY")).seed.decode()
        elif self.method == "NATS_CREDS":
            # Not nats-py's reader, which spins for ever on a file that lacks the line it looks for.
            text = self._read("NATS_CREDS")
            key, jwt = self._key("NATS_CREDS", text), _JWT.search(text)
            if not jwt:
                self._fail("NATS_CREDS", "holds no user JWT", "For a seed alone, use NATS_NKEY")
            options |= {"signature_cb": key.sign, "user_jwt_cb": jwt.group}
        if "NATS_CA" in self.given or "NATS_CERT" in self.given:
            options["tls"] = self._tls()
        return options

    def _key(self, name: str, text: bytes) -> Key:
        if not (key := Key.find_in(text)):
            self._fail(name, "holds no whole nkey seed of a user", "One is 58 characters, and begins with SU")
        return key

    def _tls(self) -> ssl.SSLContext:
        for name in self.given.keys() & {"NATS_CA", "NATS_CERT", "NATS_KEY"}:
            self._read(name)
        try:
            context = ssl.create_default_context(cafile=self._path("NATS_CA") or None)
        except ssl.SSLError:
            self._fail("NATS_CA", "holds no certificate", "Give the authority's certificate, in PEM")
        # Python 3.13 would refuse a home-made authority that earlier versions and other NATS clients take.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if "NATS_CERT" in self.given:
            try:
                # With no password given, OpenSSL would prompt for one.
                context.load_cert_chain(self._path("NATS_CERT"), self._path("NATS_KEY"), password="")
            except ssl.SSLError:
                fix = "Give both in PEM, and the key with no passphrase"
                self._fail("NATS_CERT", "is no certificate of the key in NATS_KEY", fix)
        return context

    def _path(self, name: str) -> str:
        return os.path.expanduser(self.given.get(name, ""))

    def _read(self, name: str) -> bytes:
        try:
            with open(self._path(name), "rb") as file:
                return file.read(_MAX_FILE_BYTES)
        except OSError as error:
            self._fail(name, f"cannot be read ({error.strerror})", "It takes a path, not the contents")

    def _fail(self, name: str, fault: str, fix: str) -> NoReturn:
        # A value that is not a path may be the secret itself, put there by mistake.
        path = self._path(name)
        shown = f", {path!r}," if os.path.exists(path) or re.fullmatch(r".{1,200}\.[a-z]{2,5}", path) else ""
        raise BadInput(f"The file in {name}{shown} {fault}. {fix}.") from None

    def refusal(
        self, address: object, error: Exception, info: Mapping[str, Any], *, in_url: bool
    ) -> str | None:
        """The message for a failure to connect that no retry will fix, else None. `info` is the server's."""
        text, server = str(error).lower(), f"The nats-server at {address}"
        if isinstance(error, BadInput):
            return str(error)
        if isinstance(error, ssl.SSLCertVerificationError):
            return (
                f"{server} has a certificate that cannot be trusted ({error.verify_message.rstrip('.')}). "
                "Set NATS_CA to its authority's certificate, and use a host name that it was issued for."
            )
        if info.get("tls_verify") and isinstance(error, ssl.SSLError | ConnectionError):
            has_cert = "NATS_CERT" in self.given
            fault = "refused the certificate in NATS_CERT" if has_cert else "wants a certificate"
            return (
                f"{server} {fault}. "
                "Set NATS_CERT and NATS_KEY to a client certificate from an authority that it trusts."
            )
        if type(error).__name__ == "SecureConnWantedError":
            return f"{server} offers no TLS. Give it a certificate, or unset NATS_CA and NATS_CERT."
        if "authorization" not in text and not re.search("authentication (expired|revoked)", text):
            return None
        if self.method or in_url:
            return (
                f"{server} refused the credentials in {self.method or 'the URL'}. "
                "Check them, and that the server has loaded the configuration with this user."
            )
        return (
            f"{server} refused a login with no credentials. "
            "Set NATS_NKEY, NATS_CREDS, NATS_TOKEN, or NATS_USER and NATS_PASSWORD."
        )
