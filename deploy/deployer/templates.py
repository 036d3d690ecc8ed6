"""The files beside this package are YAML in which <word> stands for a value. Values stay data."""

import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from planbus.common.documents import yaml_text

DEPLOY = Path(__file__).resolve().parents[1]
_IMAGES = {"nats_image": "nats:2.15.1-alpine", "jaeger_image": "jaegertracing/jaeger:2.21.0"}
_WORD = re.compile(r"<([a-z_]+)>")


def filled(template: str, /, **values: Any) -> list[Any]:
    """Each document of the file."""
    values |= _IMAGES

    def fill(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: fill(value) for key, value in part.items()}
        if isinstance(part, list):
            return [fill(each) for each in part]
        if not isinstance(part, str):
            return part
        if whole := _WORD.fullmatch(part):
            return values[whole[1]]
        return _WORD.sub(lambda word: str(values[word[1]]), part)

    return [fill(each) for each in YAML(typ="safe").load_all((DEPLOY / template).read_text())]


def as_yaml(documents: list[Any]) -> bytes:
    head = "# Written by deploy/deploy.py, which writes it again each time.\n"
    return (head + "---\n".join(map(yaml_text, documents))).encode()


def unexpanded(args: list[str]) -> list[str]:
    """Compose and Kubernetes both expand variables in a command, and both read $$ as $."""
    return [each.replace("$", "$$") for each in args]
