"""Files that were written for other MCP clients."""

from pathlib import Path

import pytest

from planbus.mcp.config import parse_servers
from planbus_schemas.errors import BadInput

ENVIRON = {"HOME": "/home/ann", "TOKEN": "ghp_0123456789", "NATS_TOKEN": "ours"}


def server(entry, folder=Path("/project"), **top):
    return parse_servers({"mcpServers": {"s": entry}, **top}, "mcp.json", folder, ENVIRON)[0]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("$TOKEN", "ghp_0123456789"),
        ("--in=$HOME/x", "--in=/home/ann/x"),
        ("$$HOME", "$HOME"),
        ("${A:-${HOME}}/x", "/home/ann/x"),
        ("${HOME:-${UNSET}}", "/home/ann"),
        ('{"a": ${A:-{"b": "${B:-$HOME}"}}}', '{"a": {"b": "/home/ann"}}'),
        ("${input:root}", "/project/data"),
        ("${input:token}", "ghp_0123456789"),
        ("${input:port}", "80"),
        *((same, same) for same in ("pa$HOME", "$2b$10$ABC", "^a$", "$filter", "$5", "a$$b")),
    ],
)
def test_variables(text, value):
    defaults = {"root": "${workspaceFolder}/data", "token": "unused", "port": 80}
    inputs = [7, *({"id": name, "default": default} for name, default in defaults.items())]
    assert server({"command": "run", "args": [text]}, inputs=inputs).argv[1] == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Bearer $UNSET", r"UNSET, which is not set.*written \$\$"),
        ("${A:-${HOME}", "with no }"),
        ("${A:-$NATS_TOKEN}", "own login"),
        ("${input:loop}", "refers to itself"),
    ],
)
def test_a_variable_that_cannot_be_filled_in_is_never_sent(text, message):
    with pytest.raises(BadInput, match=message):
        server({"command": "run", "env": {"A": text}}, inputs=[{"id": "loop", "default": "${input:loop}"}])


def test_a_shell_expands_its_own_script():
    script = 'exec run "$HOME" $ITS_OWN'
    assert server({"command": "/bin/bash", "args": ["-lc", script]}).argv[2] == script
    assert server({"command": "docker", "args": ["$HOME", "sh", "-c", script]}).argv[1::3] == [
        "/home/ann",
        script,
    ]
    assert server({"command": f"sh -c '{script}'"}).argv[2] == script


def test_an_input_that_is_a_password_is_masked():
    inputs = [{"id": "x", "default": "hunter22", "password": True}]
    assert (
        server({"command": "run", "args": ["${input:x}"]}, inputs=inputs).secrets.given.text("hunter22")
        == "***"
    )


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_an_env_file(tmp_path, encoding, newline):
    text = 'KEY="one\nB=two"\nC="a\\nb" # "c"\nD=${HOME}/${C}\nE=\'${HOME}\'\nF=pa$HOME\nBARE\n'
    (tmp_path / ".env").write_text(text, encoding=encoding, newline=newline)
    expected = {"KEY": "one\nB=two", "C": "a\nb", "D": "/home/ann/a\nb", "E": "${HOME}", "F": "pa$HOME"}
    assert server({"command": "run", "envFile": [".env"]}, tmp_path).env == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('A=1\n\nKEY="hunter22\n', "line 3: write NAME=value"),
        ("KEY: hunter22\n", "line 1: write NAME=value"),
        ("KEY=${NATS_TOKEN}\n", "line 1: names NATS_TOKEN"),
        ("A=hunter22\n" + "A=${A}${A}\n" * 60, "too long"),
    ],
)
def test_a_bad_line_of_an_env_file_is_named_and_not_quoted(tmp_path, text, message):
    (tmp_path / ".env").write_text(text)
    with pytest.raises(BadInput, match=message) as raised:
        server({"command": "run", "envFile": ".env"}, tmp_path)
    assert "hunter22" not in str(raised.value)


@pytest.mark.parametrize(
    ("entry", "top"),
    [
        ({"command": "run", "tools": {"a": {"approval_mode": "auto"}, "b": {"enabled": False}}}, {}),
        ({"command": "run", "tools": {"b": False}}, {}),
        ({"command": "run", "tools": "a*"}, {}),
        ({"command": "run", "enabledTools": ["a"]}, {"servers": [], "inputs": {}}),
        ({"command": {"path": "run", "args": []}}, {"excludeTools": ["b"]}),
        ({"transport": {"type": "stdio", "command": "run"}, "disabledTools": ["b"]}, {"servers": "all"}),
    ],
)
def test_a_key_of_another_shape_is_read_and_serves_no_more_tools_than_it_says(entry, top):
    found = server(entry, **top)
    assert (found.argv, found.settings.serves("s", "a"), found.settings.serves("s", "b")) == (
        ["run"],
        True,
        False,
    )


@pytest.mark.parametrize(
    "servers", [[{"name": "s", "command": "run"}], {"//": "Ours", "s": {"command": "run"}}]
)
def test_servers_in_a_list_or_beside_a_comment(servers):
    assert [each.name for each in parse_servers({"mcpServers": servers}, "mcp.json", Path(), {})] == ["s"]
