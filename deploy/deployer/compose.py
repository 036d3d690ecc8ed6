"""The topology as a Compose project."""

from pathlib import Path

from deployer.environment import CONSOLE_OFFSET, NODES, Node, defaults, node_env, service_env
from deployer.image import build, call
from deployer.state import State, digest
from deployer.templates import as_yaml, filled, unexpanded
from deployer.topology import CONSOLE, Topology


def write(topology: Topology, state: State, name: str, image: str, port: int) -> Path:
    nodes = [Node(each, each) for each in NODES]
    state.write_logins(topology, [f"tls://127.0.0.1:{port + number}" for number in range(len(nodes))])
    state.mount("nats", files := state.node_files())
    [jaeger] = filled("compose/jaeger.yaml")
    services = {"jaeger": jaeger}
    for number, node in enumerate(nodes):
        # Nothing scales by the monitoring port here, so no other container gets to see it.
        env = node_env(node, nodes, bind="0.0.0.0", monitor_bind="127.0.0.1", store="/data")
        [services[node.name]] = filled(
            "compose/node.yaml", name=node.name, env=env, port=port + number, digest=digest(files)
        )
    for service in topology.services:
        state.mount(service.name, files := state.user_files(service.name))
        [services[service.name]] = filled(
            "compose/role.yaml",
            name=service.name,
            image=image,
            args=unexpanded(service.command()),
            env=defaults(state.variables(service.name)) | service_env(service, nodes),
            digest=digest(files),
            replicas=max(service.replicas, 1) if service.pools else service.replicas,
            grace=service.settings.grace,
        )
        # So that `down` lets the services finish their calls before it stops the cluster.
        services[service.name]["depends_on"] = {each: {"condition": "service_healthy"} for each in NODES}
    if CONSOLE in services:
        services[CONSOLE]["ports"] = [f"127.0.0.1:{port + CONSOLE_OFFSET}:8420"]
    project = {"name": name, "services": services, "volumes": {each: {} for each in NODES}}
    return state.write("compose.yaml", as_yaml([project]))


def up(file: Path, state: State, image: str) -> None:
    build(state, image)
    call("docker", "compose", "--file", str(file), "up", "--detach", "--wait", "--remove-orphans")
