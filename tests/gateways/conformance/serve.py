"""Serve the fixture app on loopback behind a proxy that adds the token, which neither test kit can send.

python tests/gateways/conformance/serve.py mcp    runs MCP's conformance suite, which needs Node 22
python tests/gateways/conformance/serve.py a2a    prints the address for A2A's test kit, and serves on
"""

import asyncio
import os
import re
import secrets
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import aiohttp
from aiohttp import web
from yarl import URL

HERE = Path(__file__).parent
SUITE = "@modelcontextprotocol/conformance@0.1.16"
HOP_BY_HOP = {"connection", "transfer-encoding", "content-length"}


def passed_on(headers):
    return {name: value for name, value in headers.items() if name.lower() not in HOP_BY_HOP}


async def main(protocol, home):
    token = secrets.token_hex(16)
    env = {name: value for name, value in os.environ.items() if name != "NATS_URL"}
    up = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "planbus", "up", "--app", HERE / "app.py", "--listen", "127.0.0.1:0"),
        env=env | {"PLANBUS_HOME": home, "PLANBUS_CONSOLE_TOKEN": token},
        stderr=asyncio.subprocess.PIPE,
    )

    async def forward(request):
        headers, body = (
            passed_on(request.headers) | {"Authorization": f"Bearer {token}"},
            await request.read(),
        )
        async with http.request(
            request.method, URL(found[1] + request.raw_path, encoded=True), headers=headers, data=body or None
        ) as reply:
            response = web.StreamResponse(status=reply.status, headers=passed_on(reply.headers))
            await response.prepare(request)
            async for data in reply.content.iter_any():
                await response.write(data)
            return response

    async def show_log():
        async for line in up.stderr:
            print(line.decode(), end="", file=sys.stderr)

    try:
        while not (
            found := re.search(r"The console is at (\S+)/\n", line := (await up.stderr.readline()).decode())
        ):
            print(line or sys.exit("planbus did not start."), end="", file=sys.stderr)
        log = asyncio.create_task(show_log())
        async with aiohttp.ClientSession(skip_auto_headers=["Content-Type", "Accept"]) as http:
            await (
                runner := web.ServerRunner(web.Server(forward, handler_cancellation=True), shutdown_timeout=1)
            ).setup()
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            url = f"http://127.0.0.1:{runner.addresses[0][1]}/{protocol}/fixture"
            if protocol == "a2a":
                print(f"The agent is at {url}", flush=True)
                await log
            command = (
                "npx",
                "--yes",
                SUITE,
                "server",
                "--url",
                url,
                "--expected-failures",
                HERE / "unclaimed.yaml",
            )
            code = await (await asyncio.create_subprocess_exec(*command, cwd=home)).wait()
            await runner.cleanup()
            return code
    finally:
        with suppress(ProcessLookupError):
            up.terminate()
        await up.wait()


if __name__ == "__main__":
    if sys.argv[1:] not in (["mcp"], ["a2a"]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, suppress(KeyboardInterrupt):
        sys.exit(asyncio.run(main(sys.argv[1], folder)))
