"""The image's build context: planbus's source and the app's folder, and no secret."""

import hashlib
import shutil
import subprocess
from pathlib import Path

from deployer.state import MARKER, State
from deployer.templates import DEPLOY
from deployer.topology import Topology
from planbus.cli import output
from planbus_schemas.errors import BadInput

_SOURCE = ("pyproject.toml", "constraints.txt", "README.md", "LICENSE", "schemas", "bus", "services")
_LEFT_OUT = shutil.ignore_patterns(".*", "__pycache__", "node_modules", "*.nk", "*.creds", "*.key", "*.env")
# What marks a folder as a virtual environment, or as some deployment's state.
_MARKERS = ("pyvenv.cfg", MARKER)


def stage(topology: Topology, state: State) -> str:
    """Copies the build context into the state folder. Returns a tag that changes whenever the image would."""

    def left_out(folder: str, names: list[str]) -> set[str]:
        marked = {name for name in names if any(Path(folder, name, marker).exists() for marker in _MARKERS)}
        return marked | _LEFT_OUT(folder, names)

    shutil.rmtree(context := state.folder / "image", ignore_errors=True)
    sources = {name: DEPLOY.parent / name for name in _SOURCE}
    for name, source in {"app": topology.folder, "Dockerfile": DEPLOY / "Dockerfile", **sources}.items():
        if source.is_dir():
            shutil.copytree(source, context / name, ignore=left_out, ignore_dangling_symlinks=True)
        else:
            shutil.copyfile(source, context / name)
    total = hashlib.sha256()
    for path in sorted(path for path in context.rglob("*") if path.is_file()):
        total.update(bytes(path.relative_to(context)) + hashlib.sha256(path.read_bytes()).digest())
    return total.hexdigest()[:12]


def build(state: State, image: str) -> None:
    call("docker", "build", "--build-arg", "APP=app", "--tag", image, str(state.folder / "image"))


def call(*command: str, capture: bool = False) -> str:
    if not shutil.which(command[0]):
        raise BadInput(f"There is no {command[0]} on PATH. Install it, or add --write-only.")
    output.note(f"+ {' '.join(command)}")
    done = subprocess.run(command, stdout=subprocess.PIPE if capture else None, text=True)
    if done.returncode:
        raise BadInput(f"{command[0]} failed, as it says above. Fix that, and deploy again.")
    return done.stdout or ""
