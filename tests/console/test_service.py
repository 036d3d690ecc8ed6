import socket
import subprocess
import sys

import pytest

from console.harness import APP, TOKEN, Api, at, link_of, step
from planbus.cli.serve.services import _console_settings
from planbus.console import settings
from planbus_schemas.errors import BadInput
from support.secured import secured
from support.servers import until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.slow
def test_a_console_alone_works_as_a_client_and_approver_and_leaves_at_a_signal(tmp_path, services):
    users = {
        "all": {"role": "admin"},
        "console": {"role": ["client", "approver"]},
        "eye": {"role": "observer"},
    }
    health = f"127.0.0.1:{free_port()}"
    with secured(tmp_path, users) as place:
        env = place.env("console") | {"PLANBUS_CONSOLE_TOKEN": ""}
        console = services.spawn("console", "--listen", "127.0.0.1:0", "--health", health, env=env)
        up = services.spawn("up", "--app", APP, "--no-console", env=place.env("all"))
        eye = services.spawn(
            "console", "--listen", "127.0.0.1:0", env=place.env("eye") | {"PLANBUS_CONSOLE_TOKEN": TOKEN}
        )
        link, _, token = link_of(console).partition("#token=")
        api = Api(link, token)
        assert "console" not in services.ready(up)[0].log.read_text()
        assert api.http.get(f"http://{health}/readyz").text == "ok\n"
        with api.events("page/changes") as changes:
            next(changes)
            noting = step("note", "note", {"key": "k", "value": "x" * 300_000}, after=["pay"])
            api.post(f"{api.asked(run := api.start(step('pay', 'send'), noting))}/approve", 204)
            api.until(run, "succeeded")
            assert any(changed["world"] for _, changed in changes)
            assert api.get("v1/world/why", key="k")["step"]["run_id"] == run
            assert [each["run_id"] for each in api.get("v1/runs")["runs"]] == [run]
            question = api.asked(fork := api.post(f"{at(run)}/fork", before="pay")["run_id"])
            observer = Api(link_of(eye))
            assert [each["run_id"] for each in observer.get("v1/questions")["questions"]] == [fork]
            assert "approver role" in observer.post(f"{question}/approve", 403)
            api.post(f"{at(fork)}/cancel", 202)
            api.until(fork, "cancelled")
            until(lambda: len(api.get("v1/agents")["agents"]) == 3)
            place.processes[0].kill()
            until(lambda: api.http.get(f"http://{health}/readyz").status_code == 503)
            assert not api.get("page/deployment")["connected"]
            console.terminate()
            # The stream ends in good order, or this would raise.
            list(changes)
        assert console.wait(60) == 0
        assert "Traceback" not in console.log.read_text()


def test_a_chosen_token_is_not_printed(api):
    assert TOKEN not in api.link


def test_without_the_extra_up_goes_on_and_console_names_it(monkeypatch, capfd):
    monkeypatch.setattr(settings, "installed", lambda: False)
    assert _console_settings({"router", "console"}, None, []) is None
    assert "planbus[console]" in capfd.readouterr().err
    with pytest.raises(BadInput, match=r"planbus\[console\]"):
        _console_settings({"console"}, None, [])


@pytest.mark.parametrize(
    ("listen", "hosts", "token", "saying"),
    [
        ("8420", [], TOKEN, "not HOST:PORT"),
        ("127.0.0.1:0", ["https://console.example"], TOKEN, "no scheme"),
        ("127.0.0.1:0", ["*"], TOKEN, "wildcard"),
        ("127.0.0.1:0", [], "short", "16 to 512"),
    ],
)
def test_bad_settings_are_named(monkeypatch, listen, hosts, token, saying):
    monkeypatch.setenv("PLANBUS_CONSOLE_TOKEN", token)
    with pytest.raises(BadInput, match=saying):
        settings.settings_for(listen, hosts)


def test_only_a_default_port_that_is_taken_gives_way(monkeypatch):
    assert settings.DEFAULT_ADDRESS.startswith("127.0.0.1:")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(settings, "DEFAULT_ADDRESS", address := f"127.0.0.1:{taken.getsockname()[1]}")
        with settings.settings_for(None, [], any_port=True).listener as other:
            assert other.getsockname() != taken.getsockname()
        for listen, any_port in ((None, False), (address, True)):
            with pytest.raises(BadInput, match=r"already in use.*--listen"):
                settings.settings_for(listen, [], any_port=any_port)


def test_other_commands_do_not_load_the_console():
    code = "import sys, planbus.cli.commands, planbus.cli.serve.services; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"starlette", "uvicorn", "planbus.console.web"}.isdisjoint(loaded.split())
