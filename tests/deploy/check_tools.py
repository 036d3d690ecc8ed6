"""The written files meet Compose's own parser and a real Kubernetes API server. For `make test-deploy`.

There is no kubelet and no KEDA, so no pod starts.
"""

import json
import secrets
import shutil
import subprocess

import pytest

from deployer import kubernetes
from deployer.cli import main
from deployer.state import State
from deployer.topology import read_topology
from planbus_schemas.errors import BadInput
from support.cluster import free_port
from support.servers import until

pytestmark = pytest.mark.timeout(600)

# Takes any fields, in place of KEDA's own definition.
SCALED_OBJECTS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "scaledobjects.keda.sh"},
    "spec": {
        "group": "keda.sh",
        "scope": "Namespaced",
        "names": {"kind": "ScaledObject", "plural": "scaledobjects"},
        "versions": [
            {
                "name": "v1alpha1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
                },
            }
        ],
    },
}


def program(name):
    return shutil.which(name) or pytest.fail(
        f"There is no {name} on PATH. docs/verification.md says how to get it."
    )


def run(name, *arguments, **options):
    return subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True, **options)


def output_of(*command, **options):
    done = run(*command, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_compose_reads_the_project_and_leaves_users_text_alone(app, tmp_path):
    (app / "policy.yaml").rename(app / "$HOME.yaml")
    (app / "services.yaml").write_text("services: {router: {flags: [--policy, $HOME.yaml]}}")
    arguments = ["compose", str(app), "--state", str(state := tmp_path / "state"), "--write-only"]
    main(arguments)
    (state / "env/packing.env").write_text("API_KEY='a $b' # c\n")
    main(arguments)
    project = json.loads(output_of("docker-compose", "-f", state / "compose.yaml", "config", "--format=json"))
    services = project["services"]
    # `config` writes each literal $ twice.
    assert services["router"]["command"][-1] == "$$HOME.yaml"
    assert services["packing"]["environment"]["API_KEY"] == "'a $$b' # c"
    assert "API_KEY" not in services["shipping"]["environment"]
    assert {port["host_ip"] for each in services.values() for port in each.get("ports", ())} == {"127.0.0.1"}
    mounts = [mount for each in services.values() for mount in each.get("volumes", ())]
    assert {mount["source"] for mount in mounts if mount["type"] == "bind"} == {
        str(folder) for folder in (state / "mounts").iterdir()
    }


@pytest.fixture
def api_server(tmp_path, monkeypatch):
    """kubectl knows of no cluster but this one."""
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token, key = free_port(), secrets.token_hex(16), tmp_path / "accounts.key"
    run("openssl", "genrsa", "-out", key, 2048, check=True)
    (tmp_path / "tokens").write_text(f"{token},test,test,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{tmp_path}/apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "cache"))
    flags = {
        "etcd": {
            "data-dir": tmp_path / "etcd",
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
        },
        "kube-apiserver": {
            "etcd-servers": clients,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "cert-dir": tmp_path,
            "token-auth-file": tmp_path / "tokens",
            "authorization-mode": "RBAC",
            "service-account-issuer": "test",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.0.0.0/24",
        },
    }
    processes = []
    try:
        for name, values in flags.items():
            with (tmp_path / f"{name}.log").open("w") as log:
                command = [program(name), *(f"--{flag}={value}" for flag, value in values.items())]
                processes.append(subprocess.Popen(command, stderr=log))

        def ready():
            assert all(process.poll() is None for process in processes), f"See the logs in {tmp_path}"
            return (tmp_path / "apiserver.crt").exists() and not run(
                "kubectl", "get", "--raw=/readyz"
            ).returncode

        until(ready, 300, "the API server")
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_kubernetes_takes_the_objects_and_a_second_deployment_changes_them(api_server, app, tmp_path):
    state = State(tmp_path / "state")
    folder = state.folder / "kubernetes"

    def deploy():
        main(["kubernetes", str(app), "--state", str(state.folder), "--image", "orders", "--write-only"])
        kubernetes.check_cluster(state, "planbus")
        kubernetes.apply(folder, read_topology(app), "planbus")

    def get(*what):
        return json.loads(output_of("kubectl", "--namespace=planbus", "get", *what, "--output=json"))

    with pytest.raises(BadInput, match="no KEDA"):
        deploy()
    output_of("kubectl", "create", "--filename=-", input=json.dumps(SCALED_OBJECTS))
    output_of("kubectl", "wait", "--for=condition=established", "crd/scaledobjects.keda.sh")
    deploy()

    # A pod that falls short of the restricted security standard is a warning, and an unknown field an error.
    strict = "kubectl", "create", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f-"
    rendered = output_of("kubectl", "kustomize", folder)
    [_, *others] = rendered.split("---\n")
    renamed = "---\n".join(others).replace("\n  name: ", "\n  name: new-")
    assert output_of(*strict, input=renamed).count("created") == len(others)
    for old, new in ("runAsNonRoot: true", "runAsNonRoot: false"), ("readinessProbe", "readyProbe"):
        assert run(*strict, input=renamed.replace(old, new)).returncode

    output_of("kubectl", "--namespace=planbus", "scale", "deployment/packing", "--replicas=3")
    before = get("deployment/packing")["spec"]["template"]["spec"]["containers"][0]["image"]
    for file in "users.yaml", "services.yaml":
        lines = (app / file).read_text().splitlines(keepends=True)
        (app / file).write_text("".join(line for line in lines if "shipping" not in line))
    deploy()
    packing = get("deployment/packing")["spec"]
    assert packing["replicas"] == 3 and packing["template"]["spec"]["containers"][0]["image"] != before
    names = {each["metadata"]["name"] for each in get("deployments,scaledobjects,jobs,secrets")["items"]}
    assert "packing-register" in names and not any("shipping" in name for name in names)
    assert get("statefulset/nats")["metadata"]["generation"] == 2

    shutil.rmtree(state.folder)
    with pytest.raises(BadInput, match="was not deployed from"):
        deploy()
