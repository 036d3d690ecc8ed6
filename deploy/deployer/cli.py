"""The command line of deploy.py."""

import argparse
import re
import shlex
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from deployer import compose, image, kubernetes
from deployer.environment import CONSOLE_OFFSET, NODES
from deployer.local import Local
from deployer.state import State
from deployer.templates import DEPLOY
from deployer.topology import CONSOLE, Topology, read_topology
from planbus.admin.accounts import parse_size
from planbus.cli import output
from planbus.cli.serve.process import DRAINING
from planbus_schemas.errors import BadInput, PlanbusError

_START_SECONDS = 180


def _matching(pattern: str, example: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"{text!r:.100} is not valid. Give {example}")
        return text

    return check


def _port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 0 < int(text) < 65_527:
        raise argparse.ArgumentTypeError(f"{text!r:.100} is not valid. Give a number from 1 to 65526")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Deploy an app on a three-node NATS cluster.")
    targets = parser.add_subparsers(dest="target", required=True)
    local = targets.add_parser("local", help="As processes on this machine, until Ctrl-C.")
    docker = targets.add_parser("compose", help="With Docker Compose.")
    cluster = targets.add_parser("kubernetes", help="In kubectl's current context, which needs KEDA.")
    name = _matching(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", "up to 40 lower-case letters, digits or '-'")
    for each in local, docker, cluster:
        each.add_argument("app", nargs="?", type=Path, default=DEPLOY / "sample", help="Holds users.yaml.")
        each.add_argument("--name", type=name, default="planbus", help="Of the project or the namespace.")
        each.add_argument("--state", type=Path, help="For keys and files. Default: deploy/state/TARGET/NAME.")
        each.add_argument("--volume", default="10Gi", help="The disk that each node may fill.")
        each.add_argument("--encrypt", action="store_true", help="Encrypt the nodes' stores from now on.")
    for each in local, docker:
        each.add_argument("--port", type=_port, default=4222, help="The first node's, on 127.0.0.1.")
    for each in docker, cluster:
        each.add_argument("--write-only", action="store_true", help="Write the files, and run nothing.")
    repository = _matching(r"([\w.-]+(:[0-9]+)?/)?[a-z0-9][a-z0-9._/-]*", "a repository, with no tag")
    cluster.add_argument("--image", type=repository, required=True, help="The repository to push to.")
    cluster.add_argument("--keda-namespace", type=name, default="keda", help="Where KEDA runs.")
    return parser


def main(arguments: list[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        _deploy(options)
    except (PlanbusError, OSError) as error:
        output.note(str(error))
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _deploy(options: argparse.Namespace) -> None:
    volume, topology, name = parse_size(options.volume), read_topology(options.app), options.name
    for warning in topology.warnings:
        output.note(warning)
    state = State(options.state or DEPLOY / "state" / options.target / name)
    state.prepare(topology, kubernetes.hosts(name) if options.target == "kubernetes" else [*NODES], volume)
    if options.encrypt:
        state.encrypt()
        output.note(
            f"The stores are encrypted with {state.folder / 'store.key'}. Keep a copy of it elsewhere."
        )
    login = f"Act as a user with: . {shlex.quote(str(state.folder / 'as'))}/USER"
    if any(service.name == CONSOLE for service in topology.services):
        if options.target == "kubernetes":
            where = f"behind `kubectl --namespace {name} port-forward service/console 8420`"
        else:
            where = f"at http://127.0.0.1:{options.port + CONSOLE_OFFSET}"
        login = f"The console is {where}, and its token is in {state.folder}/env/console.env.\n{login}"
    if options.target == "local":
        return _supervise(topology, state, options.port, login)
    tagged = f"{getattr(options, 'image', name)}:{image.stage(topology, state)}"
    if options.target == "compose":
        written = compose.write(topology, state, name, tagged, options.port)
    else:
        written = kubernetes.write(
            topology, state, name, tagged, volume=options.volume, keda_namespace=options.keda_namespace
        )
    output.note(f"Wrote {written}, for the image {tagged}.")
    if options.write_only:
        return
    if options.target == "compose":
        compose.up(written, state, tagged)
    else:
        kubernetes.check_cluster(state, name)
        image.build(state, tagged)
        image.call("docker", "push", tagged)
        kubernetes.apply(written, topology, name)
        kubernetes.wait(topology, name)
        login += f"\nThat needs: kubectl --namespace {name} port-forward service/nats 4222"
    output.note(f"planbus is ready. {login}")


def _supervise(topology: Topology, state: State, port: int, login: str) -> None:
    local, signals = Local(topology, state, port), list[int]()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda number, _: signals.append(number))
    try:
        local.start()
        output.note(f"Starting. The logs are in {state.folder / 'logs'}.")
        deadline = time.monotonic() + _START_SECONDS
        while not signals and not local.ready():
            if time.monotonic() > deadline:
                late = sorted({each.name for each in local.processes if not each.ready()})
                raise BadInput(f"Not ready after {_START_SECONDS} s: {', '.join(late)}. See their logs.")
            time.sleep(0.25)
        if not signals:
            output.note(f"planbus is ready. {login}")
        while not signals:
            local.restart()
            local.rescale()
            time.sleep(1)
        output.note(DRAINING)
    finally:
        local.stop(lambda: len(signals) > 1)
