"""A real console in a process, and a caller that holds each answer to the OpenAPI description."""

import json
import re
import secrets
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import httpx2
import jsonschema_rs

from support.servers import until
from support.services import Services

APP = Path(__file__).with_name("desk.py")
TOKEN = "a-token-for-the-tests"


def link_of(process):
    def printed():
        assert process.poll() is None, process.log.read_text()
        return re.search(r"The console is at (\S+)\n", process.log.read_text())

    return until(printed, 90, "the console")[1]


def step(id, tool, args=None, **fields):
    return {"id": id, "tool": tool, "args": args or {}, **fields}


def at(run_id, area="v1"):
    return f"{area}/runs/{quote(run_id, safe='')}"


class Api:
    def __init__(self, link, token=TOKEN):
        self.link = link
        headers = {"Authorization": f"Bearer {token}"}
        self.http = httpx2.Client(base_url=f"{link}api/", headers=headers, timeout=60, trust_env=False)
        self.description = self.http.get("v1/openapi.json").json()
        self._validators = {}

    def _conform(self, method, path, status, document):
        for pattern, operations in self.description["paths"].items():
            if re.fullmatch(re.sub(r"{\w+}", "[^/]+", pattern), f"/api/{path}") and method in operations:
                responses = operations[method]["responses"]
                [content] = responses["default" if status >= 400 else str(status)]["content"].values()
                if (key := json.dumps(content)) not in self._validators:
                    schema = {**content["schema"], "components": self.description["components"]}
                    self._validators[key] = jsonschema_rs.Draft202012Validator(schema)
                return self._validators[key].validate(document)
        raise AssertionError(f"{method} {path} is not described")

    def request(self, method, path, status, **options):
        response = self.http.request(method, path, **options)
        assert response.status_code == status if status else response.is_success, response.text
        if response.content:
            self._conform(method, path, response.status_code, response.json())
        return response

    def _call(self, method, path, status, **options):
        if not (response := self.request(method, path, status, **options)).content:
            return None
        return response.json() if response.is_success else response.json()["error"]["message"]

    def get(self, path, expect=None, **query):
        return self._call("get", path, expect, params=query)

    def post(self, path, expect=None, **body):
        return self._call("post", path, expect, json=body)

    @contextmanager
    def events(self, path, after=None):
        """Gives pairs of an id and data."""

        def parsed(lines):
            id = None
            for name, _, value in (line.partition(": ") for line in lines):
                id = int(value) if name == "id" else id
                if name == "data":
                    self._conform("get", path, 200, data := json.loads(value))
                    yield id, data

        with self.http.stream(
            "GET", path, headers={"Last-Event-ID": str(after)} if after else {}
        ) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            yield parsed(response.iter_lines())

    def start(self, *steps, answer="done", **fields):
        plan = {"steps": list(steps), "answer": answer} if steps else None
        return self.post("v1/runs", 202, **{"app": "desk", "plan": plan, **fields})["run_id"]

    def until(self, run_id, status):
        def reached():
            report = self.get(at(run_id))
            assert report["status"] in (status, "planning", "running", "waiting"), report
            return report["status"] == status and report

        return until(reached, 60, f"a run that is {status}")

    def asked(self, run_id):
        """The path of the run's first question, once it waits."""
        return f"{at(run_id)}/questions/{self.until(run_id, 'waiting')['questions'][0]['id']}"


@contextmanager
def served(server, folder, *flags):
    """The operator's `Api` of a `planbus up` in a namespace of its own."""
    services, place = Services(folder), ("--nats", server.url, "--namespace", f"c{secrets.token_hex(5)}")
    try:
        process = services.spawn(
            "up", *place, "--listen", "127.0.0.1:0", *flags, env={"PLANBUS_CONSOLE_TOKEN": TOKEN}
        )
        api = Api(link_of(process))
        api.place, api.log = place, process.log
        yield api
        api.http.close()
    finally:
        services.kill_all()
