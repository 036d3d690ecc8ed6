"""Measure what planbus adds to the turns of many conversations. The last line of stdout is JSON."""

import argparse
import asyncio
import os
import random
import signal
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import sampling
import uvloop
from broker import Broker, broker
from chat_app import PROVIDER, TOOL_S
from chat_provider import FIRST_PIECE_S, GREETING, MODEL_S, WELCOME, reply_to
from meter import Meter
from processes import Process, free_ports, isolate, running, while_alive

import common
import planbus

HERE = Path(__file__).parent
TENANTS, WRITE_EVERY, OPENED_AT_ONCE = 10, 4, 32
# A run's timer fires after 30 s even if the run has ended, so the load is steady only from then on.
WARM_UP_S = 31
#: What the model and the tool take of a turn, and of the time to its first word.
OWN_TURN_S, OWN_FIRST_WORD_S = 2 * MODEL_S + TOOL_S, MODEL_S + TOOL_S + FIRST_PIECE_S


@contextmanager
def services(url: str, args: argparse.Namespace) -> Iterator[dict[str, Process]]:
    """Each role on its default settings, and the provider."""
    (port,) = free_ports(1)
    env = os.environ | {PROVIDER: f"http://127.0.0.1:{port}/v1"}
    app = ["--app", HERE / "chat_app.py"]
    flags = {"router": ["--policy", HERE / "chat_policy.yaml"], "planner": app, "executor": app}
    commands = {"provider": [HERE / "chat_provider.py", port]}
    for role in flags:
        program = [HERE / "sampling.py", args.stacks] if role == args.profile else ["-m", "planbus"]
        commands[role] = [*program, role, "--nats", url, *flags[role]]
    with ExitStack() as stack:
        processes = {
            role: stack.enter_context(running([sys.executable, *command], signal.SIGKILL, env=env))
            for role, command in commands.items()
        }
        for role, process in processes.items():
            process.until_it_says("listening" if role == "provider" else "planbus is ready")
        yield processes


async def say(thread: planbus.Thread, message: str, want: str) -> tuple[float, float]:
    """When the reply's first word came, and when its stream ended."""
    run, text, first_word = await thread.send(message), "", 0.0
    async for chunk in run.stream():
        if chunk.kind == "text":
            text, first_word = text + chunk.text, first_word or time.perf_counter()
        elif chunk.kind == "reset":
            text, first_word = "", 0.0
    if text != want:
        raise RuntimeError(f"wrong reply: got {text!r}, want {want!r}. {await run.result()}")
    return first_word, time.perf_counter()


class Users:
    """Whoever has paused the longest writes next."""

    def __init__(self, client: planbus.Client, count: int) -> None:
        principals = ({"tenant": f"t{n % TENANTS}", "user": f"u{n}"} for n in range(count))
        self._idle = deque(client.thread(each["user"], app="shop", principal=each) for each in principals)
        self._gaps, self._turns = random.Random(1), 0

    async def greet(self) -> None:
        await common.each(len(self._idle), OPENED_AT_ONCE, lambda n: say(self._idle[n], GREETING, WELCOME))

    async def _turn(self, due: float) -> tuple[float, float]:
        if not self._idle:
            raise RuntimeError("Every thread is in a turn. Lower --rate, or raise --threads.")
        self._turns += 1
        thread, order = self._idle.popleft(), f"A{10_000 + self._turns}"
        verb, status = ("Track", "shipped") if self._turns % WRITE_EVERY else ("Cancel", "cancelled")
        first_word, end = await say(thread, f"{verb} order {order}, please.", reply_to(order, status))
        self._idle.append(thread)
        return first_word - due, end - due

    async def talk(self, rate: float, seconds: float) -> list[tuple[float, float]]:
        """Each turn's time to its first word and to its end. They count from when it was due."""
        turns = []
        async with asyncio.TaskGroup() as group:
            due = start = time.perf_counter()
            while due < start + seconds:
                while (early := due - time.perf_counter()) > 0:
                    await asyncio.sleep(max(early, 0.001))
                turns.append(group.create_task(self._turn(due)))
                due += self._gaps.expovariate(rate)
        return [turn.result() for turn in turns]


async def measure(nats: Broker, processes: dict[str, Process], args: argparse.Namespace) -> common.Result:
    pids = {role: process.pid for role, process in processes.items()}
    meter = Meter(nats, pids, args.stacks if args.profile else None)
    async with planbus.connect(nats.url) as client:
        users = Users(client, args.threads)
        for _ in range(args.earlier):
            await users.greet()
        await users.talk(args.rate, args.warm_up)
        with meter:
            times = await users.talk(args.rate, args.seconds)
    cost = meter.per_step(len(times))
    cpu_ms = {role: round(us / 1e3, 2) for role, us in cost.pop("cpu_us").items()}
    return {
        "threads": args.threads,
        "offered_turns_per_s": args.rate,
        "turns": len(times),
        "turn_added": common.percentiles([end - OWN_TURN_S for _, end in times]),
        "first_word_added": common.percentiles([first - OWN_FIRST_WORD_S for first, _ in times]),
        "provider_cpu_ms": cpu_ms.pop("provider"),
        "cpu_ms": cpu_ms,
        **cost,
    }


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    cli.add_argument("--threads", type=common.positive, default=1000, help="conversations that are open")
    cli.add_argument("--earlier", type=common.positive, default=1, help="greetings that open each thread")
    cli.add_argument("--rate", type=common.positive, default=10, help="turns that begin each second")
    cli.add_argument("--warm-up", type=float, default=WARM_UP_S, help="seconds of turns that do not count")
    cli.add_argument("--seconds", type=common.positive, default=25, help="seconds of turns that count")
    cli.add_argument("--profile", choices=["client", "router", "executor", "planner"], help="by CPU time")
    stacks = Path(tempfile.gettempdir(), "planbus-stacks.txt")
    cli.add_argument("--stacks", type=Path, default=stacks, help="where --profile writes every sample")
    args = cli.parse_args()
    isolate()
    if args.profile == "client":
        sampling.start(args.stacks)
    with broker(fsync=True) as nats, services(nats.url, args) as processes:
        common.emit(uvloop.run(while_alive([*processes.values()], measure(nats, processes, args))))


if __name__ == "__main__":
    main()
