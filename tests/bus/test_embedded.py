import asyncio
import os
import shlex
import signal
import socket
import stat
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

import nats
import pytest

from planbus_bus.embedded.binary import find_server
from planbus_bus.embedded.lease import join
from planbus_bus.embedded.locks import FileLock
from planbus_schemas.errors import BadInput, Unreachable

HOLDER = """
import os, subprocess, sys
from planbus_bus.embedded.lease import join
print("loaded", flush=True)
sys.stdin.readline()
with join(sys.argv[1]) as lease:
    exec(sys.argv[2])
    print(lease.url, lease.token, flush=True)
    sys.stdin.readline()
"""


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def holders(home):
    """Starts processes that join at the same instant, and hold on until they are sent a line."""
    started = []

    def start(count=1, then="pass"):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-c", HOLDER, home, then]
        new = [subprocess.Popen(command, **pipes, text=True, process_group=0) for _ in range(count)]
        started.extend(new)
        for holder in new:
            assert holder.stdout.readline() == "loaded\n"
        for holder in new:
            print(file=holder.stdin, flush=True)
        for holder in new:
            holder.url, holder.token = holder.stdout.readline().split()
        return new

    yield start
    for holder in started:
        with holder, suppress(ProcessLookupError):
            os.killpg(holder.pid, signal.SIGKILL)


def processes():
    """Each live process's id, group and command line. A slim Linux has no ps, and macOS no /proc."""
    if sys.platform != "linux":
        for line in subprocess.check_output(["ps", "-Awwo", "pid=,pgid=,args="], text=True).splitlines():
            pid, group, args = line.split(None, 2)
            yield int(pid), int(group), args
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if args := os.fsdecode((entry / "cmdline").read_bytes()).replace("\0", " ").strip():
                yield int(entry.name), os.getpgid(int(entry.name)), args


def servers(home):
    return [pid for pid, _, args in processes() if args.endswith(f" -c {home}/nats.conf")]


def processes_of(home):
    """The supervisor, its guard and the server, with their command lines."""
    wanted = int((home / "nats-supervisor.lock").read_text())
    return {pid: args for pid, group, args in processes() if group == wanted}


def process_with(home, word):
    [pid] = [pid for pid, args in processes_of(home).items() if word in args]
    return pid


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def port_of(lease):
    return int(lease.url.rpartition(":")[2])


def store(lease, text):
    """Append to a stream, and return how many messages it then has."""

    async def publish():
        async with await nats.connect(lease.url, token=lease.token, allow_reconnect=False) as client:
            await client.jetstream().add_stream(name="notes", subjects=["notes"])
            return (await client.jetstream().publish("notes", text.encode())).seq

    return asyncio.run(publish())


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Makes executables that only print a version. `scripts` is the interpreter's scripts directory."""
    monkeypatch.delenv("PLANBUS_NATS_SERVER", raising=False)
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path / "scripts"))
    monkeypatch.setenv("PATH", os.pathsep.join(str(tmp_path / name) for name in ("scripts", "a", "b")))
    return lambda folder, version: script(tmp_path / folder / "nats-server", f"echo nats-server: v{version}")


def test_a_named_server_beats_a_system_build_which_beats_the_extra(build, monkeypatch):
    extra = build("scripts", "2.15.1")
    build("a", "2.9.10")
    assert find_server() == extra
    system = build("b", "2.14.0")
    assert find_server() == system
    named = build("elsewhere", "3.0.0-RC.1")
    monkeypatch.setenv("PLANBUS_NATS_SERVER", str(named))
    assert find_server() == named


def test_the_extra_is_found_when_it_is_not_on_path(build, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert build("scripts", "2.15.1") == find_server()


def test_a_skipped_server_is_named_when_there_is_no_other(build):
    old = build("a", "2.12.8")
    with pytest.raises(Unreachable, match=r"2\.14 or later.*too old \(version 2\.12\.8\).*embedded") as error:
        find_server()
    assert str(old) in str(error.value)


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (Path.unlink, "does not exist"),
        (lambda path: path.chmod(0o644), "not an executable"),
        (lambda path: path.write_bytes(b"\0"), "cannot be run"),
        (lambda path: script(path, "echo hello"), "does not print"),
        (lambda path: script(path, "echo nats-server: v2.10.27"), "too old"),
    ],
)
def test_an_unusable_named_server_is_an_error_despite_a_good_one(build, monkeypatch, spoil, fault):
    build("a", "2.15.1")
    spoil(named := build("elsewhere", "2.15.1"))
    monkeypatch.setenv("PLANBUS_NATS_SERVER", str(named))
    with pytest.raises(Unreachable, match=f"PLANBUS_NATS_SERVER.*{fault}"):
        find_server()


@pytest.mark.parametrize("name", ["plain", """a b/"it's" $HOME `x` \\ #é日本"""])
def test_the_store_outlives_the_server_but_the_token_does_not(tmp_path, name):
    with join(tmp_path / name) as first:
        assert store(first, "one") == 1
    with join(tmp_path / name) as second:
        assert store(second, "two") == 2
    assert first.token != second.token
    assert (tmp_path / name / "jetstream").is_dir()


def test_home_is_planbus_home_or_else_dot_planbus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PLANBUS_HOME", raising=False)
    with join():
        assert servers(tmp_path / ".planbus")
    monkeypatch.setenv("PLANBUS_HOME", "other")
    with join():
        assert servers(tmp_path / "other")


def test_the_server_is_private_and_syncs_every_write(home):
    with join(home) as lease:
        with socket.create_connection(("127.0.0.1", port_of(lease))) as client, client.makefile() as lines:
            assert '"host":"127.0.0.1"' in lines.readline()
            client.sendall(b'CONNECT {"auth_token":"wrong"}\r\n')
            assert "Authorization Violation" in lines.readline()
        assert "sync_interval: always" in (home / "nats.conf").read_text()
        shown = [
            repr(lease),
            repr(vars(lease)),
            (home / "nats.log").read_text(),
            *processes_of(home).values(),
        ]
        assert not any(lease.token in text for text in shown)
        secret = [file for file in home.iterdir() if file.is_file() and lease.token in file.read_text()]
        assert {stat.S_IMODE(file.stat().st_mode) for file in secret} == {0o600}
    assert stat.S_IMODE(home.stat().st_mode) == 0o700


@pytest.mark.parametrize("own_files", [[], ["notes.txt"]])
def test_git_sees_only_the_users_own_files(tmp_path, home, own_files):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    for name in own_files:
        home.mkdir()
        (home / name).touch()
    with join(home) as lease:
        store(lease, "one")
        seen = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], cwd=home, text=True)
    assert seen.split() == own_files


def test_the_server_has_exited_when_the_last_close_returns(home):
    first, second = join(home), join(home)
    [server] = servers(home)
    first.close()
    first.close()
    assert store(second, "one") == 1
    second.close()
    with pytest.raises(ProcessLookupError):
        os.kill(server, 0)
    eventually(lambda: not processes_of(home))
    with pytest.raises(Unreachable, match="closed"):
        second.ensure()


def test_ten_commands_starting_at_once_share_one_server(home, holders):
    ten = holders(10)
    assert len({(holder.url, holder.token) for holder in ten}) == len(servers(home)) == 1
    for holder in ten:
        print(file=holder.stdin, flush=True)
    assert [holder.wait() for holder in ten] == [0] * 10
    assert not servers(home)


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL])
def test_the_server_outlives_its_starter_and_holds_none_of_its_pipes(home, holders, ending):
    [starter] = holders()
    with join(home) as lease:
        before = servers(home)
        if ending:
            os.killpg(starter.pid, ending)
        starter.communicate("\n")
        assert store(lease, "one") == 1
        assert servers(home) == before


@pytest.mark.parametrize(
    "child",
    [
        "pass",
        "os.fork() or (__import__('time').sleep(100), os._exit(0))",
        "subprocess.Popen(['sleep', '100'], close_fds=False)",
    ],
)
def test_nothing_is_left_when_the_last_holder_is_killed_whatever_its_children_do(home, holders, child):
    [holder] = holders(then=child)
    assert servers(home)
    holder.kill()
    eventually(lambda: not processes_of(home))


def test_a_forked_child_cannot_close_its_parents_lease(holders):
    [holder] = holders(then="os.wait() if os.fork() else (lease.close(), os._exit(0))")
    assert store(holder, "one") == 1


def test_a_killed_server_comes_back_by_itself_at_the_same_address(home):
    with join(home) as lease:
        address = lease.url, lease.token
        for count in range(1, 6):
            assert store(lease, "note") == count
            [killed] = servers(home)
            os.kill(killed, signal.SIGKILL)
            eventually(lambda killed=killed: set(servers(home)) - {killed})
            lease.ensure()
            assert (lease.url, lease.token) == address


def test_a_killed_supervisor_takes_the_server_along_and_ensure_brings_both_back(home):
    with join(home) as lease:
        address = lease.url, lease.token
        store(lease, "one")
        os.kill(process_with(home, "supervisor.py"), signal.SIGKILL)
        eventually(lambda: not processes_of(home))
        lease.ensure()
        assert (lease.url, lease.token) == address
        assert store(lease, "two") == 2


@pytest.mark.parametrize(("then", "running"), [("ensure", 1), ("close", 0)])
def test_a_server_that_lost_supervisor_and_guard_is_stopped_first(home, then, running):
    with join(home) as lease:
        [orphan] = servers(home)
        for word in ("sh -c read", "supervisor.py"):
            os.kill(process_with(home, word), signal.SIGKILL)
        eventually(lambda: list(processes_of(home)) == [orphan])
        # A process is no longer listed a moment before its locks are released.
        with FileLock(home / "nats-supervisor.lock") as supervisor:
            assert supervisor.take(within=30)
        getattr(lease, then)()
        assert orphan not in servers(home)
        assert len(servers(home)) == running


def test_ensure_moves_to_another_port_if_the_old_one_was_taken(home):
    with join(home) as lease:
        port, token = port_of(lease), lease.token
        os.kill(process_with(home, "supervisor.py"), signal.SIGKILL)
        eventually(lambda: not processes_of(home))
        with socket.create_server(("127.0.0.1", port)):
            lease.ensure()
        assert port_of(lease) != port
        assert lease.token != token
        assert store(lease, "one") == 1


@pytest.mark.slow
def test_a_join_that_races_with_a_shutdown_gets_a_working_server(home, holders):
    for count in range(1, 5):
        [holder] = holders()
        holder.kill()
        holder.wait()
        with join(home) as lease:
            assert store(lease, "note") == count
            assert len(servers(home)) == 1


async def test_threads_that_keep_joining_and_leaving_lose_no_write(home):
    def visit():
        with join(home) as lease:
            return store(lease, "note")

    async def visitor():
        return [await asyncio.to_thread(visit) for _ in range(8)]

    seen = await asyncio.gather(visitor(), visitor(), visitor())
    assert sorted(count for counts in seen for count in counts) == list(range(1, 25))
    assert not servers(home)


def test_a_deleted_home_leaves_no_server(home):
    with join(home):
        [server] = servers(home)
        subprocess.run(["rm", "-r", home], check=True)
    eventually(lambda: server not in servers(home))


@pytest.mark.parametrize("content", ["", "[]", '{"port": 1e999}', '{"port": 1, "name": "a", "token": "\\""}'])
def test_a_damaged_address_file_is_replaced(home, content):
    home.mkdir()
    (home / "nats.json").write_text(content)
    with join(home) as lease:
        assert store(lease, "one") == 1


def test_a_server_that_cannot_start_is_quoted(tmp_path, home, monkeypatch):
    body = f'[ "$1" = -v ] && exec {shlex.quote(str(find_server()))} -v; echo disk on fire >&2; exit 1'
    monkeypatch.setenv("PLANBUS_NATS_SERVER", str(script(tmp_path / "broken", body)))
    with pytest.raises(Unreachable, match=r"disk on fire.*nats\.log"):
        join(home)
    eventually(lambda: not processes_of(home))


@pytest.mark.parametrize("below", ["", "inner"])
def test_a_file_cannot_be_a_home(home, below):
    home.touch()
    with pytest.raises(BadInput, match=r"(?i)not a (folder|directory).*PLANBUS_HOME"):
        join(home / below)


def test_an_unwritable_home_is_refused(tmp_path, monkeypatch):
    tmp_path.chmod(0o555)
    monkeypatch.chdir(tmp_path)
    user = os.geteuid()
    # Permissions do not bind root.
    os.seteuid(user or 65534)
    try:
        with pytest.raises(BadInput, match=r"Permission denied.*PLANBUS_HOME"):
            join(Path("home"))
    finally:
        os.seteuid(user)


def test_on_windows_the_error_asks_for_a_server():
    code = (
        "import os, sys, random, subprocess, planbus_bus\n"
        "sys.platform = 'win32'; sys.modules['fcntl'] = None; del os.register_at_fork\n"
        "from planbus_bus.embedded.lease import join; join()"
    )
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "Unreachable: planbus cannot run its own nats-server on Windows" in said
    assert "--nats" in said
