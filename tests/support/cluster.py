"""A real JetStream cluster on loopback.

with Cluster(tmp_path) as cluster:
    cluster.url  # every node, for NATS_URL
    cluster.nodes[0].kill()
    cluster.nodes[0].start()
"""

import json
import os
import random
import signal
import socket
import subprocess
import time
import urllib.request

from planbus_bus.embedded.binary import find_server
from support.servers import until

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_given = set()


def free_port():
    """Below the range of outgoing connections, one of which could take it while its node is down."""
    for port in random.SystemRandom().sample(range(12_000, 32_000), 200):
        with socket.socket() as trial:
            try:
                trial.bind(("127.0.0.1", port))
            except OSError:
                continue
        if port not in _given:
            _given.add(port)
            return port
    raise OSError("no free port on loopback")


def free_ports():
    """The first of ten, below those that other tests and outgoing connections take."""
    for first in random.SystemRandom().sample(range(10_000, 12_000, 10), 50):
        try:
            for port in range(first, first + 10):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first
    raise OSError("no free ports on loopback")


class Node:
    def __init__(self, folder, name):
        self.name = name
        self.store, self.config, self.log = (folder / f"{name}{end}" for end in ("", ".conf", ".log"))
        self.port, self.route_port, self.monitor_port = free_port(), free_port(), free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.process = None

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen([find_server(), "-c", self.config], stderr=log)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def monitor(self, path):
        """A page of the monitoring port, or None if it does not answer with success."""
        assert self.process.poll() is None, self.log.read_text()[-2000:]
        try:
            with _DIRECT.open(f"http://127.0.0.1:{self.monitor_port}/{path}", timeout=2) as page:
                return json.load(page)
        except OSError:
            return None


class Cluster:
    """`config` is added to each node's file, and `jetstream` to that block of it.

    `via` gives the port at which others are to reach a node's port, so that a proxy can stand between.
    """

    def __init__(self, folder, size=3, *, config="", jetstream="", via=lambda port: port):
        self.nodes = [Node(folder, f"n{number}") for number in range(size)]
        advertised = [(f"127.0.0.1:{via(n.port)}", f"127.0.0.1:{via(n.route_port)}") for n in self.nodes]
        self.url = ",".join(f"nats://{client}" for client, _ in advertised)
        for node, (client, route) in zip(self.nodes, advertised, strict=True):
            others = [f"nats://{other}" for _, other in advertised if other != route]
            node.config.write_text(
                f"server_name: {node.name}\n"
                f"listen: 127.0.0.1:{node.port}\n"
                f'client_advertise: "{client}"\n'
                f"http: 127.0.0.1:{node.monitor_port}\n"
                f"jetstream {{\n  store_dir: {json.dumps(str(node.store))}\n  {jetstream}\n}}\n"
                f"cluster {{\n  name: test\n  listen: 127.0.0.1:{node.route_port}\n"
                f'  advertise: "{route}"\n  routes: {json.dumps(others)}\n}}\n{config}\n'
            )

    def start(self):
        for node in self.nodes:
            node.start()

    def formed(self, seconds=60):
        """Wait until every node is up to date, and the cluster's leader is in touch with them all."""

        def all_current():
            time.sleep(0.15)
            metas = [(node.monitor("jsz") or {}).get("meta_cluster", {}) for node in self.nodes]
            current = max(sum(peer["current"] for peer in meta.get("replicas") or ()) for meta in metas)
            return current == len(self.nodes) - 1 and all(node.monitor("healthz") for node in self.nodes)

        until(all_current, seconds, "the cluster to form")

    def named(self, name):
        return next(node for node in self.nodes if node.name == name)

    def kill(self):
        for node in self.nodes:
            node.kill()

    def __enter__(self):
        try:
            self.start()
            self.formed()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
