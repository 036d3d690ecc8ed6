"""A throwaway nats-server, or a cluster of them, on loopback and with file storage."""

import json
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from processes import free_ports, running

from planbus_bus.embedded.binary import find_server

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _page(port: int, path: str) -> dict[str, Any]:
    with _DIRECT.open(f"http://127.0.0.1:{port}/{path}", timeout=30) as page:
        return json.load(page)


@dataclass
class Broker:
    url: str
    pids: list[int]
    monitors: list[int]

    def streams(self) -> dict[str, dict[str, int]]:
        """Each stream's state. In a cluster every node holds every stream, so one is asked."""
        accounts = _page(self.monitors[0], "jsz?streams=true").get("account_details", [])
        return {
            each["name"]: each["state"] for account in accounts for each in account.get("stream_detail", [])
        }

    def replicas(self) -> set[int]:
        accounts = _page(self.monitors[0], "jsz?streams=true&config=true")["account_details"]
        return {each["config"]["num_replicas"] for account in accounts for each in account["stream_detail"]}

    def stored_bytes(self) -> int:
        return sum(state["bytes"] for state in self.streams().values())

    def received(self) -> int:
        return sum(_page(port, "varz")["in_msgs"] for port in self.monitors)

    def formed(self) -> bool:
        try:
            metas = [_page(port, "jsz").get("meta_cluster", {}) for port in self.monitors]
            current = max(sum(peer["current"] for peer in meta.get("replicas") or ()) for meta in metas)
            return current == len(metas) - 1 and all(_page(port, "healthz") for port in self.monitors)
        except OSError:
            return False


@contextmanager
def broker(*, fsync: bool, nodes: int = 1) -> Iterator[Broker]:
    ports = free_ports(3 * nodes)
    doors, monitors, routes = ports[::3], ports[1::3], ports[2::3]
    with tempfile.TemporaryDirectory(prefix="bench-nats-") as folder, ExitStack() as stack:
        processes = []
        for n in range(nodes):
            store = {"store_dir": f"{folder}/{n}"} | ({"sync_interval": "always"} if fsync else {})
            config = {
                "server_name": f"n{n}",
                "listen": f"127.0.0.1:{doors[n]}",
                "http": f"127.0.0.1:{monitors[n]}",
                "jetstream": store,
            }
            if nodes > 1:
                others = [f"nats://127.0.0.1:{port}" for port in routes if port != routes[n]]
                config["cluster"] = {"name": "bench", "listen": f"127.0.0.1:{routes[n]}", "routes": others}
            (path := Path(folder, f"{n}.conf")).write_text(json.dumps(config, indent=1))
            processes.append(stack.enter_context(running([find_server(), "-c", path])))
        url = ",".join(f"nats://127.0.0.1:{port}" for port in doors)
        whole = Broker(url, [process.pid for process in processes], monitors)
        processes[0].until(whole.formed)
        yield whole
