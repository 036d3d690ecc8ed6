"""The topology as Kubernetes objects."""

import base64
import copy
from pathlib import Path
from typing import Any

from deployer.environment import NODES, Node, defaults, node_env, service_env
from deployer.image import call
from deployer.scaling import triggers
from deployer.state import Files, State, digest
from deployer.templates import as_yaml, filled, unexpanded
from deployer.topology import CONSOLE, Service, Topology
from planbus_schemas.errors import BadInput

_TIMEOUT_FLAG = "--timeout=15m"


def hosts(namespace: str) -> list[str]:
    return [f"{name}.nats.{namespace}.svc" for name in NODES]


def write(
    topology: Topology, state: State, namespace: str, image: str, *, volume: str, keda_namespace: str
) -> Path:
    """A kustomization, with the secrets in a file of their own."""
    nodes = [Node(name, host) for name, host in zip(NODES, hosts(namespace), strict=True)]
    state.write_logins(topology, ["tls://127.0.0.1:4222"])
    this = Node("$(POD)", f"$(POD).nats.{namespace}.svc")
    env = node_env(this, nodes, bind="0.0.0.0", monitor_bind="0.0.0.0", store="/data")
    objects = filled(
        "kubernetes/cluster.yaml",
        namespace=namespace,
        authority=_authority(state),
        digest=digest(files := state.node_files()),
        env=[{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}, *_listed(env)],
        volume=volume,
        keda_namespace=keda_namespace,
    )
    objects += filled("kubernetes/jaeger.yaml")
    secrets = [_secret("nats-files", files)]
    for service in topology.services:
        files, own = state.user_files(service.name), state.variables(service.name)
        variables = {name: value.encode() for name, value in own.items()}
        for name, data in ("files", files), ("env", variables):
            secrets.append(_secret(f"{service.name}-{name}", data, {"planbus/user": service.name}))
        env = defaults(own) | service_env(service, nodes)
        objects += _role(service, namespace, image=image, env=_listed(env), digest=digest(files, own))
    state.write("kubernetes/planbus.yaml", as_yaml(objects))
    state.write("kubernetes/secrets.yaml", as_yaml(secrets))
    kustomization = {"namespace": namespace, "resources": ["secrets.yaml", "planbus.yaml"]}
    return state.write("kubernetes/kustomization.yaml", as_yaml([kustomization])).parent


def _role(service: Service, namespace: str, **values: Any) -> list[Any]:
    values |= service.settings.model_dump() | {"name": service.name, "replicas": service.replicas}
    [deployment] = filled("kubernetes/role.yaml", args=unexpanded(service.command()), **values)
    if service.name == CONSOLE:
        return [deployment, *filled("kubernetes/console.yaml")]
    if not service.pools:
        return [deployment]
    # That is KEDA's to set, and deploying again must not undo it.
    del deployment["spec"]["replicas"]
    pod = copy.deepcopy(deployment["spec"]["template"]["spec"]) | {"restartPolicy": "OnFailure"}
    del pod["topologySpreadConstraints"]
    pod["containers"][0]["args"].append("--register")
    monitor = {"natsServerMonitoringEndpoint": f"nats-monitor.{namespace}.svc:8222"}
    scalers = [{"type": "nats-jetstream", "metadata": monitor | each} for each in triggers(service)]
    return [deployment, *filled("kubernetes/executor.yaml", triggers=scalers, pod=pod, **values)]


def _listed(env: dict[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "value": value} for name, value in env.items()]


def _secret(name: str, files: Files, labels: dict[str, str] | None = None) -> dict[str, Any]:
    metadata = {"name": name, "labels": labels or {}}
    data = {file: base64.b64encode(content).decode() for file, content in files.items()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}


def _authority(state: State) -> str:
    return digest({"ca.pem": state.read("tls/ca.pem")})


def check_cluster(state: State, namespace: str) -> None:
    if not call("kubectl", "api-resources", "--api-group=keda.sh", "--output=name", capture=True).strip():
        raise BadInput("This cluster has no KEDA, which scales the executors. Install it first.")
    query = "--output=jsonpath={.metadata.name} {.metadata.annotations.planbus/authority}"
    found = call("kubectl", "get", "namespace", namespace, "--ignore-not-found", query, capture=True).split()
    if found and found[1:] != [_authority(state)]:
        raise BadInput(
            f'The namespace "{namespace}" was not deployed from {state.folder}, and these keys would shut '
            "out what runs there. Give --state the folder that it came from, or choose another --name."
        )


def apply(folder: Path, topology: Topology, namespace: str) -> None:
    kubectl = "kubectl", f"--namespace={namespace}"
    # A Job cannot be changed, and has to run again.
    call(*kubectl, "delete", "jobs", "--selector=planbus/user")
    call(*kubectl, "apply", "--server-side", "--force-conflicts", "--kustomize", str(folder))
    gone = f"planbus/user,planbus/user notin ({','.join(each.name for each in topology.services)})"
    call(*kubectl, "delete", "scaledobjects,deployments,services,secrets", f"--selector={gone}")


def wait(topology: Topology, namespace: str) -> None:
    kubectl = "kubectl", f"--namespace={namespace}"
    for name in "statefulset/nats", *(f"deployment/{each.name}" for each in topology.services):
        call(*kubectl, "rollout", "status", name, _TIMEOUT_FLAG)
    # A Job that ended long ago has been removed, so the Jobs are listed and not asked for by name.
    if jobs := call(*kubectl, "get", "jobs", "--selector=planbus/user", "--output=name", capture=True):
        call(*kubectl, "wait", "--for=condition=complete", *jobs.split(), _TIMEOUT_FLAG)
