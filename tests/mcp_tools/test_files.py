import base64
import json
import re
from importlib import metadata
from pathlib import Path

import pytest

from manual.pages import snippets
from planbus import App
from planbus.hosting.app import definition_of
from planbus.mcp.config import parse_servers
from planbus.mcp.files import load_servers
from planbus_schemas.errors import BadInput

TOKEN = "ghp_0123456789"
BASIC = base64.b64encode(f"ann:{TOKEN}".encode()).decode()


def server(entry, folder=Path("/project"), **environ):
    return parse_servers({"mcpServers": {"s": entry}}, "mcp.json", folder, environ)[0]


def test_variables_are_expanded_in_each_client_s_spelling():
    args = [
        "${A}",
        "${env:A}",
        "${B:-b}",
        "${EMPTY:-e}",
        "${input:my-key}",
        "${workspaceFolder}/x",
        "$${A}",
        80,
    ]
    found = server({"command": "run", "args": args}, Path("/project/.vscode"), A="${B}", EMPTY="", MY_KEY="k")
    assert found.argv == ["run", "${B}", "${B}", "b", "e", "k", "/project/x", "${A}", "80"]


@pytest.mark.parametrize(
    ("entry", "transport"),
    [
        ({"command": "run", "alwaysAllow": ["x"], "timeout": 60, "env": None}, "stdio"),
        ({"type": "local", "command": ["run", "it"], "enabled": True}, "stdio"),
        ({"url": "https://example.com/mcp"}, "http"),
        ({"serverUrl": "https://example.com/mcp"}, "http"),
        ({"type": "streamable-http", "url": "https://example.com/mcp"}, "http"),
        ({"type": "sse", "url": "https://example.com/sse"}, "sse"),
    ],
)
def test_other_clients_entries_are_taken_with_no_warning(entry, transport):
    assert (server(entry).transport, server(entry).warnings) == (transport, [])


def test_an_editor_s_file_is_read_with_its_comments_and_env_file(tmp_path):
    (tmp_path / ".env").write_text('# keys\nexport A="x y"\nB=1 # one\nC=\n')
    (tmp_path / "mcp.json").write_text(
        """// Ours, "quoted"
        {"inputs": [], "servers": {
          "Web Search": {"command": "npx -y 'a b'", "envFile": ".env", "cwd": ".",
                         "env": {"B": "http://x/*y*/,]"}},
          /* later */ "off": {"command": "${UNSET}", "disabled": true},
        }}""",
        encoding="utf-8-sig",
    )
    (found,) = load_servers(tmp_path / "mcp.json")
    assert (found.name, found.argv, found.cwd) == ("Web_Search", ["npx", "-y", "a b"], str(tmp_path))
    assert found.env == {"A": "x y", "B": "http://x/*y*/,]", "C": ""}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"comand": "run"}, 'Did you mean "command"'),
        ({"command": "run", "overides": {}}, 'Did you mean "overrides"'),
        ({"command": "run", "settings": {"x": {"effect": "read"}}}, "would change nothing"),
        ({"command": "run", "effect": "read"}, "would change nothing"),
        ({"command": "run", "overrides": {"x": {"efect": "read"}}}, 'Did you mean "effect"'),
        ({"command": "run", "overrides": {"x": {"effect": "readonly"}}}, "overrides.x.effect"),
        ({"command": "run", "overrides": {"x": {"timeout": 0}}}, "overrides.x.timeout"),
        ({"command": "run", "tools": {"x": {"effect": "read"}}}, '"overrides"'),
        ({"command": "run", "disabled": "false"}, "true or false"),
        ({"command": "run", "args": f"--token {TOKEN}"}, "args: should be a list"),
        ({"command": "run", "env": [f"TOKEN={TOKEN}"]}, "env: should be an object"),
        ({"command": "run", "env": {"TOKEN": "${NOPE}"}}, "variable NOPE, which is not set"),
        ({"command": "run", "args": ["${NATS_TOKEN}"]}, "names NATS_TOKEN, which holds planbus"),
        ({"command": "run", "args": ["${env:PLANBUS_CONSOLE_TOKEN:-x}"]}, "own login"),
        ({"command": "run", "args": ["${input:nats-password}"]}, "own login"),
        ({"command": "run", "cwd": "nowhere"}, "there is no folder"),
        ({"command": "run", "url": "https://example.com"}, "either"),
        ({"type": "websocket", "url": "ws://example.com"}, '"stdio", "http" or "sse"'),
        ({"url": f"example.com/{TOKEN}"}, "url: should be an address"),
        ({"url": "https://example.com", "headers": {"Key": f"{TOKEN}\nx"}}, "one line"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_quoted(entry, message):
    with pytest.raises(BadInput, match=message) as raised:
        server(entry)
    assert "mcp.json, mcpServers.s" in str(raised.value)
    assert TOKEN not in str(raised.value)


def test_a_key_that_no_client_uses_gets_a_warning():
    assert '"oauth" means nothing' in server({"command": "run", "oauth": {}}).warnings[0]


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "run", "env": {"ANY": TOKEN}},
        {"command": "run", "args": ["--api-key", TOKEN]},
        {"command": "run", "args": [f"--token={TOKEN}"]},
        {"command": "run", "args": ["${GITHUB_PAT}"]},
        {"command": "run", "args": [f"postgres://me:{TOKEN}@db/shop"]},
        {"command": "run", "args": ["--header", f"Authorization: Bearer {TOKEN}"]},
        {"command": "run", "args": [f"Server=db;Password={TOKEN};Pooling=true"]},
        {"url": "https://example.com/mcp", "headers": {"X-Login": f"Basic {BASIC}"}},
        {"url": f"https://example.com/mcp?k={TOKEN}"},
        {"url": "https://example.com/mcp", "headers": {"Authorization": f"Bearer {TOKEN}"}},
    ],
)
def test_a_secret_is_masked_wherever_it_was_given(entry):
    found = server(entry, GITHUB_PAT=TOKEN)
    assert found.secrets.given.text(f"bad {TOKEN}!") == "bad ***!"
    assert TOKEN not in repr(found)


def test_two_servers_cannot_share_a_name():
    app = App()
    app.mcp({"s": {"command": "a"}})
    with pytest.raises(BadInput, match='another server named "s"'):
        app.mcp({"s": {"command": "b"}})


@pytest.mark.parametrize(
    "version", [lambda _: metadata.distribution("absent"), lambda _: "1.26.0", lambda _: "2.5.0"]
)
def test_a_missing_or_other_sdk_says_what_to_install(monkeypatch, version):
    monkeypatch.setattr(metadata, "version", version)
    with pytest.raises(BadInput, match=re.escape("pip install 'planbus[mcp]'")):
        App().mcp("mcp.json")


def test_the_page_s_files_and_code_are_taken(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRACKER_TOKEN", TOKEN)
    files = snippets("docs/mcp.md", "json")
    assert [len(load_servers(json.loads(text))) for text in files] == [2, 1]
    Path("mcp.json").write_text(files[0])
    exec(snippets("docs/mcp.md", "python")[0], names := {})
    assert [each.name for each in definition_of(names["app"]).servers] == ["git", "tracker"]
