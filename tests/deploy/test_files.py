"""What deploy/ writes agrees with the product's own flags, variables and names."""

import base64
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from deployer.cli import main
from deployer.scaling import page
from deployer.templates import DEPLOY
from deployer.topology import flags_of
from planbus.hosting.health import Health, serve_health
from planbus_bus.embedded.binary import find_server
from planbus_bus.subjects import Subjects
from support.cluster import free_port

ROOT = Path(__file__).parents[2]


def write(target, app, state):
    image = ["--image", "registry.example/orders"] * (target == "kubernetes")
    main([target, str(app), "--state", str(state), "--write-only", *image])


def documents(path):
    return list(YAML(typ="safe").load_all(path.read_text()))


def accepted_by_nats(env, folder):
    command = [find_server(), "-t", "-c", "nats.conf"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_both_targets_run_the_same_processes_by_the_products_own_names(app, tmp_path):
    (app / ".env").write_text("SECRET=1")
    state = app / "inside"
    write("compose", app, state)
    key = (state / "keys/packing.nk").read_bytes()
    (state / "env/packing.env").write_text("API_KEY='a $b'\n")
    write("kubernetes", app, state)
    services = documents(state / "compose.yaml")[0]["services"]
    # HOME is there, and with it whatever `uvx` and `npx` fetch and run.
    assert services["packing"]["tmpfs"] == ["/tmp:exec"]
    objects = {
        (each["kind"], each["metadata"]["name"]): each
        for name in ("planbus", "secrets")
        for each in documents(state / f"kubernetes/{name}.yaml")
    }

    def container(kind, name):
        return objects[kind, name]["spec"]["template"]["spec"]["containers"][0]

    def secret(name):
        return {file: base64.b64decode(data) for file, data in objects["Secret", name]["data"].items()}

    source = "".join(path.read_text() for part in ("bus", "services") for path in (ROOT / part).rglob("*.py"))
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    health_port = int(re.search(r"PLANBUS_HEALTH=0\.0\.0\.0:(\d+)", dockerfile)[1])
    paths = set()
    for name in "router", "planner", "packing", "shipping", "console":
        pod = container("Deployment", name)
        assert pod["args"] == services[name]["command"] and flags_of(pod["args"])
        assert [each["name"] for each in pod["env"]] == list(services[name]["environment"])
        for variable in [each["name"] for each in pod["env"]] + re.findall(r"PLANBUS_\w+", dockerfile):
            assert variable.startswith("OTEL_") or f'"{variable}"' in source
        assert pod["ports"] == [{"name": "health", "containerPort": health_port}]
        assert f"{health_port}); c.request('GET', '/readyz')" in services[name]["healthcheck"]["test"][-1]
        paths |= {pod[probe]["httpGet"]["path"] for probe in pod if probe.endswith("Probe")}
    (health := Health()).why_not_ready = lambda: None
    with serve_health(health, f"127.0.0.1:{(port := free_port())}"):
        assert len(paths) == 2 and all(page(port, path[1:]) for path in paths)
    assert flags_of(container("Job", "packing-register")["args"])["register"]
    port = flags_of(services["console"]["command"])["listen"].partition(":")[2]
    assert services["console"]["ports"][0].endswith(f":{port}")
    assert objects["Service", "console"]["spec"]["ports"][0]["port"] == int(port)
    [token] = secret("console-env")
    assert f'"{token}"' in source
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.search(r'"\.\[(.*)\]"', dockerfile)[1].split(",")) <= extras.keys()

    scaler, subjects = objects["ScaledObject", "packing"]["spec"], Subjects("default")
    trigger, held = [each["metadata"] for each in scaler["triggers"]]
    assert held == trigger | {"consumer": "orders~pack~@held"}
    assert (trigger["stream"], trigger["consumer"]) == (
        subjects.stream("call"),
        subjects.consumer("orders:pack"),
    )
    assert f'"{trigger["account"]}": {{\n  "jetstream"' in secret("nats-files")["accounts.conf"].decode()
    assert int(trigger["lagThreshold"]) == flags_of(services["packing"]["command"])["concurrency"]
    assert scaler["minReplicaCount"] == 0 and "replicas" not in objects["Deployment", "packing"]["spec"]

    accepted_by_nats(services["nats-1"]["environment"], state / "mounts/nats")
    (mount := tmp_path / "mount").mkdir()
    for file, data in secret("nats-files").items():
        (mount / file).write_bytes(data)
    env = container("StatefulSet", "nats")["env"][1:]
    accepted_by_nats({each["name"]: each["value"].replace("$(POD)", "nats-1") for each in env}, mount)

    # Keys are kept, each goes to its own service alone, and none goes into the image.
    assert secret("packing-files")["user.nk"] == key and secret("packing-env") == {"API_KEY": b"'a $b'"}
    assert [name for kind, name in objects if kind == "Secret" and key in secret(name).values()] == [
        "packing-files"
    ]
    assert {path.name for path in (state / "image/app").iterdir()} == {
        path.name for path in (DEPLOY / "sample").glob("*.*")
    }
    for copied in re.findall(r"^COPY (?!--from)(.*) \S+$", dockerfile.replace("${APP}", "app"), re.M):
        assert all((state / "image" / name).exists() for name in copied.split())
    assert state.stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
def test_the_stores_key_is_in_the_nodes_secret_alone_and_stays_when_the_flag_is_forgotten(
    app, tmp_path, capfd
):
    state, image = tmp_path / "state", ["--image", "registry.example/orders"]
    common = [str(app), "--state", str(state), "--write-only"]
    main(["compose", *common, "--encrypt"])
    main(["kubernetes", *common, *image])
    key = (state / "store.key").read_bytes()

    files = {str(path.relative_to(state)) for path in state.rglob("*") if path.is_file()}
    assert {name for name in files if key in (state / name).read_bytes()} == {
        "store.key",
        "mounts/nats/encryption.conf",
    }
    secrets = documents(state / "kubernetes/secrets.yaml")
    holders = [each for each in secrets if any(key in base64.b64decode(it) for it in each["data"].values())]
    assert [each["metadata"]["name"] for each in holders] == ["nats-files"]
    accepted_by_nats(
        documents(state / "compose.yaml")[0]["services"]["nats-0"]["environment"], state / "mounts/nats"
    )

    (state / "store.key").unlink()
    with pytest.raises(SystemExit, match="2"):
        main(["compose", *common, "--encrypt"])
    assert "does not hold their key" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("services.yaml", "--policy", "--polcy", "No such option: --polcy"),
        ("services.yaml", "--policy", "--nats", "Leave it out of `flags`"),
        ("services.yaml", "policy.yaml", "../policy.yaml", "only this folder goes into the image"),
        ("services.yaml", "shipping:", "shiping:", "has no user 'shiping'"),
        ("services.yaml", "concurrency: 4", "replicas: 5", "above `max_replicas`"),
        ("users.yaml", "grant: shipping.yaml", "tools: ship", "Replace `tools` with a `grant`"),
        ("users.yaml", "planner: {", "jaeger: {", "cannot name a service"),
    ],
)
def test_a_slip_is_named_before_anything_is_written(app, tmp_path, capfd, file, old, new, said):
    (app / file).write_text((app / file).read_text().replace(old, new))
    with pytest.raises(SystemExit, match="2"):
        write("compose", app, tmp_path / "state")
    assert said in capfd.readouterr().err and not (tmp_path / "state").exists()
