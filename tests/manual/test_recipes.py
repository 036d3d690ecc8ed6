"""A recipe's files are written, its commands are typed into one shell, and they print what its page shows."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import planbus
from manual.pages import FENCE, snippets, text_of
from support.servers import until

pytestmark = pytest.mark.slow


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


class Reader:
    """Follows pages, with free ports in place of theirs."""

    def __init__(self, folder):
        self.folder, self.log, self.seen = folder, folder / "terminal.log", 0
        self.ports = {"8000": free_port(), "8420": free_port()}
        with self.log.open("a") as log:
            self.shell = subprocess.Popen(
                ["bash"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                text=True,
                cwd=folder,
                env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
                start_new_session=True,
            )

    def local(self, text):
        return re.sub(r"\b(8000|8420)\b", lambda port: self.ports[port[0]], text)

    def open(self, page):
        """Writes the snippets that begin with a file's name, and gives each command with its output."""
        for _, code in FENCE.findall(text_of(page)):
            if name := re.match(r"# (\w+\.\w+)\n", code):
                (self.folder / name[1]).write_text(self.local(code))
        session = self.local("".join(snippets(page, "console")))
        return re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", session, re.M)

    def expect(self, text):
        until(lambda: text in self.log.read_text()[self.seen :], seconds=60, what=text)

    def type(self, command, shown="", code=0):
        self.seen = len(self.log.read_text())
        if is_up := command.startswith("planbus up"):
            command = command.replace(" &", f" --listen 127.0.0.1:{self.ports['8420']} &")
        print(f'{{ {command}\n}} < /dev/null; echo "[exit $?]"', file=self.shell.stdin, flush=True)
        self.expect("[exit ")
        assert f"[exit {code}]" in self.log.read_text()[self.seen :], command
        self.expect("planbus is ready" if is_up else shown.strip())

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.shell.pid, signal.SIGKILL)
        self.shell.communicate()
        print(self.log.read_text())


@pytest.fixture
def reader(nats, tmp_path):
    with contextlib.closing(Reader(tmp_path)) as reader:
        yield reader


@pytest.fixture
def client(nats):
    with planbus.connect_sync() as client:
        yield client


def test_a_chat_asks_takes_a_change_of_mind_and_streams_the_corrected_refund(reader, client):
    def asked():
        return [question.args["order"] for question in client.approvals()]

    for command, shown in reader.open("docs/chat.md"):
        if "RUN" in command:
            command = command.replace("RUN", client.approvals()[0].run_id)
        reader.type(command, shown)
        if order := re.search(r"rder (\d+)'.*&$", command):
            until(lambda: asked() == [int(order[1])], what="the approval")

    reader.type(reader.local("curl -sN -b s=bob localhost:8000 -d 'Refund order 17' &"), "A colleague")
    reader.type(reader.local("curl -sN -b s=bob localhost:8000 -d 'How long?' &"), "has your refund")
    reader.type(reader.local("curl -sN -b s=bob localhost:8000 -d 'Never mind'"), "I will leave it.")
    reader.type(reader.local("curl -si localhost:8000 -d 'Refund order 17'"), "401 Unauthorized")
    assert asked() == []


def test_a_scheduled_job_runs_for_its_tenant(reader):
    for command, shown in reader.open("docs/triggers.md"):
        reader.type(command, shown)
    assert (reader.folder / "digests.txt").read_text().count("acme") == 1


def test_a_webhook_ends_a_wait_once_and_a_timeout_takes_the_other_branch(reader, client):
    for command, shown in reader.open("docs/webhooks.md"):
        reader.type(command, shown)
        if "--detach" in command:
            until(lambda: client.run("order-17").status().status == "waiting", what="the wait")
            reader.type("planbus show order-17", '"acme/payments/17"')
    reader.type("URL=${URL/acme/globex}; deliver evt_82 1", "forbidden")
    assert len(client.world.history("acme/payments/17")) == 1
    reader.type('curl -s "${URL%%world*}runs" -H "Authorization: Bearer $TOKEN"', "The token has webhook")

    exec(snippets("docs/webhooks.md", "python")[-1], page := {})
    page["on_payment"](client, "globex", {"order": 19, "status": "paid", "usd": 5})
    command = "planbus run --plan order.yaml --to shop --input order=19 --principal tenant=globex"
    reader.type(command, "Shipped order 19, paid with 5 USD.")


def test_an_agent_waits_for_approval(reader):
    for command, shown in reader.open("docs/adapters.md"):
        reader.type(command, shown, code=3 if command.startswith("planbus run") else 0)


def test_an_mcp_client_calls_the_app_of_the_chat(reader, client):
    reader.open("docs/chat.md")
    for command, shown in reader.open("docs/serving.md"):
        reader.type(command, shown)
    assert [question.args for question in client.approvals()] == [{"order": 17, "usd": 40}]
