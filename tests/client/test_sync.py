"""`connect_sync`, against an app in processes of its own."""

import asyncio
import multiprocessing
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import planbus
from support import chat_app
from support.services import Services


@pytest.fixture(scope="module")
def place(server, tmp_path_factory):
    services, namespace = Services(tmp_path_factory.mktemp("sync")), f"s{secrets.token_hex(5)}"
    services.start(
        planners=1,
        app=chat_app.__file__,
        env={"PLANBUS_NAMESPACE": namespace, "NATS_URL": server.url},
        routers=0,
    )
    services.ready(services.spawn("router", "--nats", server.url, "--namespace", namespace))
    yield {"url": server.url, "namespace": namespace}
    services.kill_all()


@pytest.fixture
def sync(place):
    with planbus.connect_sync(**place) as client:
        yield client


def talk(client, name):
    run = client.thread(name, app="chat").send(f"spell {name}")
    return chat_app.text_of(run.stream()), run.result(30).reply


def test_it_has_every_method_of_the_async_client():
    pairs = [(planbus.Client, planbus.SyncClient), (planbus.RunHandle, planbus.SyncRunHandle)]
    for original, plain in [*pairs, (planbus.Thread, planbus.SyncThread)]:
        assert {name for name in dir(original) if not name.startswith("_")} <= set(dir(plain))


def test_threads_share_a_client_whatever_loop_they_run(sync):
    async def view():
        return talk(sync, "loop")

    names = [f"user-{number}" for number in range(16)]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda name: talk(sync, name), names)) == [(name, name) for name in names]
    assert asyncio.run(view()) == ("loop", "loop")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_uses_its_parents_client_and_handles_and_harms_neither(sync):
    thread = sync.thread("forked", app="chat")
    run, questions = thread.send("pay 1"), sync.questions()
    next(questions)

    def child():
        run.approve()
        assert (run.result(30).reply, talk(sync, "child")) == ("Paid 1.", ("child", "child"))
        with pytest.raises(planbus.BadInput, match="forked"):
            next(questions)
        sync.close()

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(60)
    assert (process.exitcode, thread.send("Hi").result(30).reply) == (0, "You said: Hi")


def test_the_world_agents_and_subscriptions(sync):
    sync.world.put("count", 1)
    assert sync.world.update("count", lambda count: count + 1).value == 2
    with sync.serve("double", lambda n: 2 * n), sync.subscribe("news") as notices:
        sync.broadcast("news", sync.request("double", {"n": 4}).value)
        assert next(notices).body == 8


def test_errors_are_the_async_clients_and_a_close_ends_every_wait(sync):
    with pytest.raises(planbus.BadInput, match="There is no run"):
        sync.run("nothing").result()
    run = sync.thread("waits", app="chat").send("ask")
    with pytest.raises(TimeoutError, match="has not ended"):
        run.result(0.05)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(run.result)
        run.status()
        sync.close()
        for request in waiting.result, sync.runs:
            with pytest.raises(planbus.PlanbusError, match="closed"):
                request()


def test_a_server_that_is_not_there_is_reported_at_once():
    with pytest.raises(planbus.Unreachable):
        planbus.connect_sync("nats://127.0.0.1:1")


@pytest.mark.slow
def test_a_client_that_is_left_open_on_the_embedded_server_exits_cleanly():
    code = "import planbus; client = planbus.connect_sync(); print(client.runs())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_an_async_handler_that_calls_its_own_client_fails_and_blocks_nothing(sync):
    async def count() -> int:
        return len(sync.runs())

    with sync.serve("count", count):
        assert "plain `def`" in sync.request("count").failure.message
