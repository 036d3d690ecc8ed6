"""A real nats-server whose one account has limits, as hosted NATS has."""

import base64
import json
import secrets
import signal

import nkeys

from planbus_bus.access.login import Key
from support.servers import Server


class Hosted(Server):
    """`account` is its `jetstream` block, and `server` the server's."""

    def __init__(self, folder, server=None, **account):
        self._config, self._server = folder / "nats.conf", server or {}
        self._write(account)
        super().__init__(folder, "-c", str(self._config))

    def _write(self, account):
        config = {
            "jetstream": {"store_dir": str(self._config.with_name("store")), **self._server},
            "accounts": {"A": {"jetstream": account, "users": [{"user": "a", "password": "a"}]}},
            "no_auth_user": "a",
        }
        self._config.write_text(json.dumps(config))

    def allow(self, **account):
        self._write(account)
        self.process.send_signal(signal.SIGHUP)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def new_key(kind):
    return nkeys.from_seed(nkeys.encode_seed(secrets.token_bytes(32), kind))


def jwt(issuer, subject, **claims):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = {"iss": issuer.public_key.decode(), "sub": subject, "nats": claims | {"version": 2}}
    signed = b".".join(
        encoded(json.dumps(each).encode()) for each in ({"typ": "JWT", "alg": "ed25519-nkey"}, body)
    )
    return (signed + b"." + encoded(issuer.sign(signed))).decode()


def under_an_operator(**accounts):
    """A server's configuration, and by account a user's credentials. Only there can limits be tiered."""
    operator, known, credentials = new_key(nkeys.PREFIX_BYTE_OPERATOR), {}, {}
    unlimited = dict.fromkeys(("subs", "data", "payload"), -1)
    for name, limits in {"system": {}, **accounts}.items():
        key, user = new_key(nkeys.PREFIX_BYTE_ACCOUNT), Key.new()
        public = key.public_key.decode()
        known[public] = jwt(operator, public, type="account", limits=unlimited | {"conn": -1} | limits)
        credentials[name] = f"{jwt(key, user.public, type='user', **unlimited)}\n\n{user.seed.decode()}\n"
    config = (
        f'operator: "{jwt(operator, operator.public_key.decode(), type="operator")}"\n'
        f"system_account: {next(iter(known))}\nresolver: MEMORY\nresolver_preload: {json.dumps(known)}\n"
    )
    return config, credentials
