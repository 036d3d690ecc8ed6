"""LangGraph (open-source library), durability="sync". Without --dsn: in-memory checkpointer."""

from __future__ import annotations

import argparse
import asyncio
import operator
import os
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from itertools import pairwise
from typing import Annotated, Any, TypedDict

import killing
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

import common

os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"

Graph = StateGraph[Any, Any, Any, Any]
Savers = Callable[[], BaseCheckpointSaver[Any]]


class Count(TypedDict):
    n: int


class Fan(TypedDict):
    n: int
    total: Annotated[int, operator.add]


class Left(TypedDict):
    a: int


class Right(TypedDict):
    b: int


class Both(Count, Left, Right):
    pass


async def add_one(state: Count) -> Count:
    return {"n": state["n"] + 1}


async def slow_add_one(state: Count) -> Count:
    return {"n": await killing.slow_add_one(state["n"])}


def sequence(schema: type, nodes: list[Any]) -> Graph:
    graph: Graph = StateGraph(schema)
    graph.add_sequence([(f"s{i}", node) for i, node in enumerate(nodes)])
    return graph.add_edge(START, "s0")


def loop_graph(steps: int) -> Graph:
    graph: Graph = StateGraph(Count)
    graph.add_node("step", add_one).add_edge(START, "step")

    async def route(state: Count) -> str:
        return "step" if state["n"] < steps else END

    return graph.add_conditional_edges("step", route)


def fanout_graph() -> Graph:
    async def scatter(state: Fan) -> list[Send]:
        return [Send("leaf", {"n": i}) for i in range(state["n"])]

    async def leaf(state: Count) -> dict[str, int]:
        return {"total": state["n"] + 1}

    async def join(state: Fan) -> Count:
        return {"n": state["total"]}

    graph: Graph = StateGraph(Fan)
    graph.add_node("leaf", leaf).add_node("join", join)
    return graph.add_conditional_edges(START, scatter, ["leaf"]).add_edge("leaf", "join")


def uneven_graph(subgraphs: bool) -> Graph:
    def sleeper(key: str, seconds: float) -> Any:
        async def node(state: Any) -> dict[str, int]:
            await asyncio.sleep(seconds)
            return {key: state[key] + 1}

        return node

    async def join(state: Both) -> Count:
        return {"n": state["a"] + state["b"]}

    graph: Graph = StateGraph(Both)
    tails = []
    for key, schema, sleeps in zip("ab", (Left, Right), common.BRANCHES, strict=True):
        nodes = [sleeper(key, seconds) for seconds in sleeps]
        if subgraphs:  # one node per branch, which escapes the superstep barrier
            nodes = [sequence(schema, nodes).compile()]
        names = [f"{key}{i}" for i in range(len(nodes))]
        for name, node in zip(names, nodes, strict=True):
            graph.add_node(name, node)
        for source, target in pairwise([START, *names]):
            graph.add_edge(source, target)
        tails.append(names[-1])
    return graph.add_node("join", join).add_edge(tails, "join")


def thread(thread_id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id}, "recursion_limit": 100_000}


class LangGraphPeer:
    def __init__(self, savers: Savers, subgraphs: bool, steps: int) -> None:
        self.savers = savers
        self.chains = {n: loop_graph(n).compile() for n in (common.RUN_STEPS, steps)}
        self.fan = fanout_graph().compile()
        self.branches = uneven_graph(subgraphs).compile()

    async def _run(self, graph: Any, state: dict[str, int]) -> int:
        graph = graph.copy({"checkpointer": self.savers()})
        return int((await graph.ainvoke(state, thread(uuid.uuid4().hex), durability="sync"))["n"])

    async def chain(self, steps: int) -> int:
        return await self._run(self.chains[steps], {"n": 0})

    async def fanout(self, width: int) -> int:
        return await self._run(self.fan, {"n": width})

    async def uneven(self) -> int:
        return await self._run(self.branches, {"a": 0, "b": 0})


@asynccontextmanager
async def open_savers(dsn: str | None, per_run: bool) -> AsyncIterator[Savers]:
    if dsn is None:
        memory = InMemorySaver()
        yield lambda: memory
        return
    kwargs = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    pool: AsyncConnectionPool[Any] = AsyncConnectionPool(dsn, min_size=20, kwargs=kwargs, open=False)
    async with pool:
        await pool.wait()
        shared = AsyncPostgresSaver(pool)
        await shared.setup()
        # A saver holds one lock around every query, so a shared one uses one connection at a time.
        yield lambda: AsyncPostgresSaver(pool) if per_run else shared


async def recovery(args: argparse.Namespace, savers: Savers) -> common.Result:
    graph = sequence(Count, [add_one, slow_add_one, add_one]).compile(checkpointer=savers())
    if args.workload == "worker":  # the library has no worker loop: a process invokes, or idles
        if args.invoke:
            killing.mark("ready")
            await graph.ainvoke({"n": 0}, thread(args.invoke), durability="sync")
        await killing.idle()
        return {}
    run_id = uuid.uuid4().hex

    async def result() -> int:
        while (state := await graph.aget_state(thread(run_id))).next:
            await asyncio.sleep(0.1)
        return int(state.values["n"])

    with killing.workers() as pool:
        await pool.spawn("--dsn", args.dsn)
        await pool.spawn("--dsn", args.dsn, "--invoke", run_id)
        return await pool.kill_and_wait(
            result, lambda _: graph.ainvoke(None, thread(run_id), durability="sync")
        )


async def main() -> None:
    cli = common.parser(__doc__, [*common.TIMED, "recovery", "worker"])
    cli.add_argument("--dsn", help="Postgres URL")
    cli.add_argument("--subgraphs", action="store_true", help="uneven: a subgraph per branch")
    cli.add_argument("--saver-per-run", action="store_true", help="avoid the shared saver's lock")
    cli.add_argument("--invoke", help=argparse.SUPPRESS)
    args = cli.parse_args()
    if args.workload not in common.TIMED and not args.dsn:
        cli.error("recovery needs --dsn")
    async with open_savers(args.dsn, args.saver_per_run) as savers:
        if args.workload in common.TIMED:
            result = await common.measure(
                LangGraphPeer(savers, args.subgraphs, args.steps), args.workload, args
            )
        else:
            result = await recovery(args, savers)
    common.emit(result)


if __name__ == "__main__":
    asyncio.run(main())
