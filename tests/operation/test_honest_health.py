"""What stops work is named in the log and in /readyz, and work goes on once the cause is gone."""

import os
import resource
import signal
import time

import pytest

import planbus
from planbus_bus.bus import open_bus
from planbus_bus.embedded.home import Home
from planbus_bus.transport.clock import Clock
from planbus_bus.transport.problems import Problems
from planbus_schemas.errors import StorageFull
from support.cluster import free_port
from support.probes import probe
from support.servers import Server
from support.services import APP, Services, asked, eventually, plan, step

needs_prlimit = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux has prlimit")

# Moves the wall clock of a process by the number in a file, for as long as the file is there.
SHIFTED_CLOCK = """
import pathlib, time
real, shift = time.time, pathlib.Path(__file__).with_name("shift")
def shifted():
    try:
        return real() + float(shift.read_text())
    except (OSError, ValueError):
        return real()
time.time = shifted
"""


@pytest.fixture
def services(tmp_path):
    yield (services := Services(tmp_path))
    services.kill_all()


@pytest.fixture
def own_server(tmp_path, monkeypatch):
    (config := tmp_path / "nats.conf").write_text(base := f'jetstream {{ store_dir: "{tmp_path}" }}\n')
    server = Server(tmp_path, "-c", str(config))

    def configure(text):
        config.write_text(base + text)
        server.kill()
        server.start()

    server.configure = configure
    monkeypatch.setenv("NATS_URL", server.url)
    yield server
    server.kill()


def spawn(services, *args, env=()):
    address = f"127.0.0.1:{free_port()}"
    process = services.spawn(*args, "--health", address, env=dict(env))

    async def says(words):
        await eventually(lambda: (answer := probe(address, "readyz")) and words in answer[1], 60)
        assert probe(address, "healthz") == (200, "ok")
        assert words == "ok" or words in process.log.read_text()

    async def recovers():
        await eventually(lambda: probe(address, "readyz") == (200, "ok"), 60)

    process.says, process.recovers = says, recovers
    return process


def fill_disk(pid, size=0):
    """Any write that would take a file past that size fails, as on a full disk."""
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def server_in(home):
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/cmdline", "rb") as file:
                if file.read().split(b"\0")[1:3] == [b"-c", bytes(home.config)]:
                    return int(pid)
        except OSError:
            continue


@pytest.mark.slow
@needs_prlimit
async def test_the_embedded_server_is_restarted_once_its_disk_has_space(services, tmp_path, monkeypatch):
    up = spawn(services, "up", "--app", APP, "--no-console")
    await up.recovers()
    async with planbus.connect() as client:
        run = await client.submit(plan=plan(step("a", "charge", name="a", gated=True), step("b", "add", a=1)))
        await eventually(lambda: services.entries("start"))
        with monkeypatch.context() as full:
            full.setattr(Home, "has_free_space", lambda home: False)
            fill_disk(up.pid, 1 << 20)
            fill_disk(server_in(Home(tmp_path / "planbus-home")))
            services.open_gate("a")
            with pytest.raises(StorageFull, match=r"cannot write to its disk \(file too large\)"):
                await client.world.put("k", 1)
            await up.says("cannot write to its disk (file too large)")
        fill_disk(up.pid, resource.RLIM_INFINITY)
        assert (await run.result(60)).status == "succeeded"
        await up.recovers()
        assert (await client.world.put("k", 2)).version == 1
    assert len(services.entries("start")) == 1
    up.send_signal(signal.SIGTERM)
    assert up.wait(30) == 0


@pytest.mark.slow
@needs_prlimit
async def test_a_named_server_whose_disk_filled_is_reported_to_need_a_restart(own_server, services):
    up = spawn(services, "up", "--app", APP, "--no-console")
    await up.recovers()
    async with planbus.connect() as client:
        run = await client.submit(plan=plan(step("a", "charge", name="a", gated=True)))
        await eventually(lambda: services.entries("start"))
        fill_disk(own_server.process.pid)
        services.open_gate("a")
        with pytest.raises(StorageFull, match="restart it"):
            await client.world.put("k", 1)
        await up.says("Free some space there and restart it")
        own_server.configure("")
        assert (await run.result(60)).status == "succeeded"
        await up.recovers()


@pytest.mark.slow
async def test_a_limit_on_subscriptions_is_named_and_outwaited(own_server, services):
    router = spawn(services, "router")
    await router.recovers()
    own_server.configure("max_subs: 2")
    await router.says("(maximum subscriptions exceeded). Raise that limit")
    own_server.configure("")
    await router.recovers()
    assert router.log.read_text().count("Reconnecting") <= 2


@pytest.mark.slow
async def test_a_server_that_has_lost_its_jetstream_is_named(own_server, services):
    router = spawn(services, "router")
    await router.recovers()
    flags, own_server.flags = own_server.flags, ("-a", "127.0.0.1")
    own_server.configure("")
    await router.says("JetStream at")
    own_server.flags = flags
    own_server.configure("")
    await router.recovers()


@pytest.mark.slow
async def test_a_stream_that_refuses_writes_is_named(nats, services):
    up = spawn(services, "up", "--app", APP, "--no-console")
    await up.recovers()
    async with planbus.connect() as client:
        js, name = client._bus.js, client._bus.subjects.stream("log")
        config = (await js.api(f"STREAM.INFO.{name}"))["config"]
        await js.api(f"STREAM.UPDATE.{name}", config | {"max_msg_size": 10})
        run = await client.submit(plan=plan(step("a", "add", a=1)))
        await up.says("message size exceeds maximum allowed")
        await js.api(f"STREAM.UPDATE.{name}", config)
        assert (await run.result(60)).status == "succeeded"
        await up.recovers()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "shift", "words"),
    [("executor", 7200, "2.0 hours ahead of"), ("router", 9e5, "250.0 hours ahead of")],
)
async def test_a_service_whose_clock_jumps_harms_no_run_and_goes_on_when_it_is_set(
    nats, services, tmp_path, role, shift, words
):
    (folder := tmp_path / "clock").mkdir()
    (folder / "sitecustomize.py").write_text(SHIFTED_CLOCK)
    flags = {"router": (), "executor": ("--app", APP)}
    skewed = spawn(services, role, *flags.pop(role), env={"PYTHONPATH": str(folder)})
    services.ready(skewed, *(services.spawn(other, *more) for other, more in flags.items()))
    async with planbus.connect() as client:
        parked = await client.submit(plan=plan(step("q", "one_question", name="q")))
        [question] = await asked(parked)
        (folder / "shift").write_text(str(shift))
        runs = [await client.submit(plan=plan(step("a", "charge", name=f"r{n}"))) for n in range(3)]
        await parked.answer(question, "yes")
        await skewed.says(f"This host's clock is {words} a NATS server's")
        assert not services.entries("start", name="r0")
        (folder / "shift").unlink()
        assert [(await run.result(60)).status for run in [*runs, parked]] == ["succeeded"] * 4
        await skewed.recovers()


def stamp(shift):
    return time.strftime("%Y-%m-%dT%H:%M:%S.123456789Z", time.gmtime(time.time() + shift))


def test_one_node_with_a_wrong_clock_is_named_and_stops_nobody():
    clock = Clock(problems := Problems())
    clock.note("n1", stamp(3600), time.monotonic())
    assert clock.paused
    clock.note("n2", stamp(0), time.monotonic())
    assert not clock.paused and "60 minutes behind" in problems.current()[0]
    clock.note("n1", stamp(0), time.monotonic())
    assert not (clock.skewed or problems.current())


def test_a_host_that_has_slept_is_not_taken_for_skewed(monkeypatch):
    clock, real = Clock(problems := Problems()), time.time
    clock.note("n1", stamp(0), time.monotonic())
    monkeypatch.setattr(time, "time", lambda: real() + 8 * 3600)
    clock.note("n2", stamp(0), time.monotonic())
    assert not (clock.skewed or problems.current())


async def test_a_client_is_warned_of_its_clock_and_is_not_paused(nats, monkeypatch, caplog):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() - 1200)
    async with open_bus(None, None, name="test", retry_timeout=20) as bus:
        assert "20 minutes behind" in caplog.text and not bus.js.paused
