"""Reads the servers that an app is given."""

import json
import os
import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from planbus.common.documents import read_document, unique_keys
from planbus.common.files import file_name, read_text, unreadable
from planbus.common.json_values import check_json
from planbus.common.text import printable
from planbus.mcp.config import ServerConfig, parse_servers
from planbus_schemas.errors import BadInput

_STRING = r'("(?:[^"\\\n]|\\.)*+")'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])")
_MAX_FILE_BYTES = 16 << 20


def load_servers(source: Mapping[str, Any] | str | os.PathLike[str]) -> list[ServerConfig]:
    _require_sdk()
    if isinstance(source, Mapping):
        return parse_servers(dict(source), "app.mcp", Path.cwd(), os.environ)
    if not isinstance(source, str | os.PathLike):
        raise BadInput('app.mcp takes the path of a file, or a dict such as {"mcpServers": {…}}.')
    if str(source).lstrip().startswith("{"):
        raise BadInput("Give the path of an MCP file, not its text. Save the JSON as mcp.json.")
    path = Path(os.path.expanduser(source))
    return parse_servers(_read(path), printable(str(source), 500), path.absolute().parent, os.environ)


def _require_sdk() -> None:
    try:
        metadata.version("python-dotenv")
        version = metadata.version("mcp")
    except metadata.PackageNotFoundError:
        version = ""
    if [int(number) for number in re.findall(r"\d+", version)[:2]] != [2, 4]:
        have = f", not {version}" if version else ""
        raise BadInput(
            f"MCP servers need the MCP SDK 2.4{have}, and python-dotenv. Run: pip install 'planbus[mcp]'"
        )


def _read(path: Path) -> Any:
    """Editors allow comments and trailing commas in this file, which a plan or a policy cannot have."""
    # Anything else is left to `read_document`: a pipe can be read only once.
    is_small_file = os.path.isfile(path) and path.stat().st_size < _MAX_FILE_BYTES
    text = read_text(path, "MCP file") if is_small_file else ""
    plain = _LAST_COMMA.sub(_blank, _COMMENT.sub(_blank, text))
    if plain == text or not plain.lstrip().startswith("{") or path.suffix.lower() in (".yaml", ".yml"):
        return read_document(path, "MCP file")
    name = file_name(path, "MCP file")
    try:
        data = json.loads(plain, object_pairs_hook=unique_keys)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise unreadable(name, f"this is not valid JSON: {cause}.", error.lineno) from None
    except (BadInput, ValueError, RecursionError) as error:
        raise unreadable(name, f"{str(error).rstrip('.')}.") from None
    if check_json(data, nesting=64):
        raise unreadable(name, "it holds a value that JSON cannot carry, or is nested too deeply.")
    return data


def _blank(found: re.Match[str]) -> str:
    """Strings stay. The rest turns to spaces, so that lines and columns keep their numbers."""
    return found[1] or re.sub(r"[^\n]", " ", found[0])
