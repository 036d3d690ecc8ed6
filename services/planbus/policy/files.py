"""Reads a policy or a grant that a user gave as a file or as a mapping."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from planbus.common.documents import read_document
from planbus.policy.grant import Grant
from planbus.policy.policy import Policy

Document = Mapping[str, Any] | str | PathLike[str]


def load_policy(source: Document) -> Policy:
    if isinstance(source, Mapping):
        return Policy.parse_new(dict(source))
    return Policy.parse_new(read_document(Path(source), "policy"), str(source))


def load_grant(source: Document) -> Grant:
    if isinstance(source, Mapping):
        return Grant(dict(source))
    return Grant(read_document(Path(source), "grant"), str(source), Path(source).parent)
