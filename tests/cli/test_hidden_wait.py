"""A run that waits for a shared key outside its `world` says that a write of that key cannot end the wait."""

import asyncio
import subprocess
import sys

import pytest

from planbus import App, Plan, Step, Wait

pytestmark = pytest.mark.slow


async def printed(*words):
    command = [sys.executable, "-m", "planbus", *words]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=120)
    return " ".join(done.stdout.split())


@pytest.mark.parametrize("is_hidden", [True, False])
async def test_show_and_explain_say_when_only_the_runs_own_key_counts(client, is_hidden):
    app = App()
    app.planner(lambda state: Plan([Step("w", wait=Wait(fact="acme/paid"))]))
    async with app.serve():
        run = await client.submit("Wait", world={"read": [] if is_hidden else ["acme/*"]})
        async with asyncio.timeout(30):
            async for chunk in run.stream():
                if chunk.event and chunk.event.status == "waiting":
                    break
        shown = await printed("show", run.id)
        assert 'waits for the fact "acme/paid"' in shown
        assert ("only its own key counts" in shown) == is_hidden
        assert ("Only the run's own key can end the wait" in await printed("explain", run.id)) == is_hidden
