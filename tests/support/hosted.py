"""A real nats-server whose one account has limits, as hosted NATS has."""

import json
import signal

from support.servers import Server


class Hosted(Server):
    """`account` is its `jetstream` block, and `server` the server's `jetstream.limits`."""

    def __init__(self, folder, server=None, **account):
        self._config, self._limits = folder / "nats.conf", server or {}
        self._write(account)
        super().__init__(folder, "-c", str(self._config))

    def _write(self, account):
        config = {
            "jetstream": {"store_dir": str(self._config.with_name("store")), "limits": self._limits},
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
