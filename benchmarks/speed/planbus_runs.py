"""planbus as users run it: a process for each role, and a client that keeps to the public API."""

import itertools
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from collector import ENDPOINT
from processes import Process, running

from common import BRANCHES, check

APP = Path(__file__).with_name("planbus_app.py")
TENANTS_POLICY = Path(__file__).with_name("tenants.yaml")
_LONG_RUNS = Path(__file__).with_name("long_runs.yaml")
TOOLS = {"read": "add", "write": "write_add", "plain-write": "plain_write_add"}


@contextmanager
def services(
    url: str,
    *roles: str,
    concurrency: int | None = None,
    sampled: dict[str, Path] | None = None,
    policy: Path | None = None,
) -> Iterator[list[Process]]:
    """On default settings, except that with a planner a run may be revised often enough."""
    policy = policy or (_LONG_RUNS if "planner" in roles else None)
    flags = {
        "router": ["--policy", policy] if policy else [],
        "executor": ["--app", APP, *(["--concurrency", concurrency] if concurrency else [])],
        "planner": ["--app", APP],
    }
    programs = {role: [APP.with_name("sampling.py"), path] for role, path in (sampled or {}).items()}
    # Only a service that leaves in good order sends its last spans.
    stop = signal.SIGTERM if ENDPOINT in os.environ else signal.SIGKILL
    with ExitStack() as stack:
        processes = []
        for role in roles:
            program = [sys.executable, *programs.get(role, ["-m", "planbus"])]
            command = [*program, role, "--nats", url, *flags[role]]
            processes.append(stack.enter_context(running(command, stop)))
        for process in processes:
            process.until_it_says("planbus is ready")
        yield processes


def sequence(calls: list[tuple[str, dict[str, Any]]], prefix: str = "s") -> list[dict[str, Any]]:
    """Steps that each take the result of the one before."""
    return [
        {"id": f"{prefix}{i}", "tool": tool, "args": {"n": f"${{{prefix}{i - 1}}}" if i else 0, **args}}
        for i, (tool, args) in enumerate(calls)
    ]


@cache
def chain_plan(*tools: str) -> dict[str, Any]:
    return {"steps": sequence([(tool, {}) for tool in tools]), "answer": f"${{s{len(tools) - 1}}}"}


def _principal(run: int) -> dict[str, str]:
    return {"tenant": f"tenant-{run % 20}", "user": f"user-{run % 1000}"}


class PlanbusPeer:
    def __init__(
        self, client: Any, tool: str = "add", *, revised: bool = False, tenants: bool = False
    ) -> None:
        """With `revised`, a chain comes from the planner, ten steps at a time."""
        self.client, self.tool, self.revised = client, tool, revised
        self.principals = map(_principal, itertools.count()) if tenants else itertools.repeat(None)

    async def answer(self, goal: str | None = None, **submission: Any) -> Any:
        outcome = await (
            await self.client.submit(goal, principal=next(self.principals), **submission)
        ).result()
        check((outcome.status, outcome.error), ("succeeded", None))
        return outcome.answer

    async def chain(self, steps: int) -> int:
        if self.revised:
            return await self.answer("count", input={"steps": steps})
        return await self.answer(plan=chain_plan(*[self.tool] * steps))

    async def fanout(self, width: int) -> int:
        step = {"id": "each", "tool": self.tool, "for_each": "${input.numbers}", "args": {"n": "${item}"}}
        plan = {"steps": [step], "answer": "${each}"}
        results = await self.answer(plan=plan, input={"numbers": list(range(width))})
        check(results, list(range(1, width + 1)))
        return sum(results)

    async def uneven(self) -> int:
        branches = [
            sequence([("sleep_add", {"seconds": seconds}) for seconds in sleeps], f"b{number}s")
            for number, sleeps in enumerate(BRANCHES)
        ]
        ends = [f"${{{branch[-1]['id']}}}" for branch in branches]
        steps = [step for branch in branches for step in branch]
        return sum(await self.answer(plan={"steps": steps, "answer": ends}))
