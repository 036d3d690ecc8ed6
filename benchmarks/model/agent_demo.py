"""Have the adapters example ask for a refund, and kill every process before it is denied or approved.

python benchmarks/model/agent_demo.py MODEL [FILE...]

The agents call the model themselves, so MODEL must be `openai:NAME,url=...` of a server that needs no key.
"""

import asyncio
import json
import re
import sys
import tempfile
import threading
import urllib.request
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from shutil import copyfileobj
from typing import Any

import planbus

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "tests"))
from support.servers import Server  # noqa: E402
from support.services import Services, eventually  # noqa: E402

EXAMPLE = ROOT / "examples/adapters"
GOAL = "Please refund order 17."
SECONDS = 600


@contextmanager
def recording(url: str, requests: list[Any]) -> Iterator[str]:
    """Passes requests on at temperature 0, and keeps their messages. Yields its own URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body["messages"])
            data, headers = json.dumps(body | {"temperature": 0}), {"Content-Type": "application/json"}
            request = urllib.request.Request(url + self.path, data.encode(), headers)
            with urllib.request.urlopen(request, timeout=SECONDS) as response:
                self.send_response(response.status)
                self.send_header("Content-Type", response.headers["Content-Type"])
                self.end_headers()
                copyfileobj(response, self.wfile)

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


async def refund(app: Path, env: dict[str, str], approved: bool) -> str:
    """Returns the agent's reply. Its files go to the working directory."""
    server, services = Server(Path.cwd()), Services(Path.cwd())
    env = env | {"NATS_URL": server.url}

    def start() -> None:
        roles = [["router"], ["executor", "--app", app], ["planner", "--app", app]]
        services.ready(*[services.spawn(*role, env=env) for role in roles])

    try:
        start()
        async with planbus.connect(server.url) as client:
            run = await client.submit(GOAL, app="shop", principal={"tenant": "acme"})

            async def has_stopped() -> bool:
                return (await run.status()).status in ("waiting", "succeeded", "failed")

            await eventually(has_stopped, SECONDS)
            if questions := (await run.status()).questions:
                services.kill_all()
                server.kill()
                server.start()
                start()
                await (run.approve if approved else run.deny)(questions[0], by="dana")
            outcome = await run.result(SECONDS)
        asked = [(each.tool, each.args) for each in questions]
        if asked != [("refund", {"order": 17})] or not outcome.reply:
            raise RuntimeError(f"it asked for {asked}, and ended with {outcome.error or outcome.reply}")
        return outcome.reply
    finally:
        services.kill_all()
        server.kill()


def trial(app: Path, name: str, url: str, approved: bool) -> bool:
    requests: list[Any] = []
    print(f"{app.name}, {'approved' if approved else 'denied'}: ", end="", flush=True)
    with tempfile.TemporaryDirectory() as folder, chdir(folder), recording(url, requests) as proxy:
        env = {"OPENAI_BASE_URL": proxy, "OPENAI_API_KEY": "none", "MODEL": name}
        try:
            reply = asyncio.run(refund(app, env | {"OPENAI_AGENTS_DISABLE_TRACING": "1"}, approved))
        except (RuntimeError, TimeoutError) as error:
            print(f"failed: {error!r}")
            return False
        paid = [line for path in Path().glob("refunds.txt") for line in path.read_text().splitlines()]
    # Each turn's request is longer than the last, so two of one length are one turn asked twice.
    repeats = len(requests) - len(set(map(len, requests)))
    print(f"{len(paid)} paid, {len(requests)} model calls, {repeats} repeated. It said: {reply}")
    return paid == ["acme 17"] * approved and not repeats


def main(model: str, *files: str) -> str | None:
    if not (named := re.fullmatch(r"openai:([^,]+),(?:.*,)?url=([^,]+).*", model)):
        print("Left out, as the model is not named `openai:NAME,url=...`.")
        return None
    apps = [EXAMPLE / file for file in files] or sorted(EXAMPLE.glob("with_*.py"))
    passed = [trial(app, named[1], named[2], approved) for app in apps for approved in (False, True)]
    return None if all(passed) else "A refund went wrong."


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
