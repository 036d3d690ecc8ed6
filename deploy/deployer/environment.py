"""The variables of a NATS node and of a service. Targets differ only in addresses and folders."""

import json
from dataclasses import dataclass

from deployer.topology import Service

NODES = ("nats-0", "nats-1", "nats-2")
#: From the first node's port to the console's, on this machine.
CONSOLE_OFFSET = 9
JAEGER = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://jaeger:4318/v1/traces"}


@dataclass(frozen=True)
class Node:
    name: str
    #: What the others call it.
    host: str
    clients: int = 4222
    peers: int = 6222
    monitor: int = 8222

    @property
    def url(self) -> str:
        return f"tls://{self.host}:{self.clients}"


def node_env(node: Node, nodes: list[Node], *, bind: str, monitor_bind: str, store: str) -> dict[str, str]:
    """What nats.conf asks for. The server parses each value, so text is quoted."""
    values = {
        "NODE_NAME": node.name,
        "NODE_CLIENTS": f"{bind}:{node.clients}",
        "NODE_CLIENTS_AT": f"{node.host}:{node.clients}",
        "NODE_PEERS": f"{bind}:{node.peers}",
        "NODE_PEERS_AT": f"{node.host}:{node.peers}",
        "NODE_MONITOR": f"{monitor_bind}:{node.monitor}",
        "NODE_ROUTES": [f"nats://{each.host}:{each.peers}" for each in nodes],
        "NODE_STORE": store,
    }
    return {name: json.dumps(value, ensure_ascii=False) for name, value in values.items()}


def service_env(service: Service, nodes: list[Node], files: str = "/etc/planbus") -> dict[str, str]:
    return {
        "NATS_URL": ",".join(node.url for node in nodes),
        "NATS_CA": f"{files}/ca.pem",
        "NATS_NKEY": f"{files}/user.nk",
        "PLANBUS_REPLICAS": str(len(nodes)),
        "OTEL_SERVICE_NAME": f"planbus-{service.name}",
    }


def defaults(own: dict[str, str]) -> dict[str, str]:
    """For a container, unless the service's own variables say otherwise."""
    exports = any(name.startswith("OTEL_EXPORTER_") for name in own)
    values = {"PLANBUS_LOG_FORMAT": "json"} | ({} if exports else JAEGER)
    return {name: value for name, value in values.items() if name not in own}
