"""Answer a question about a folder of logs, with counts, a timeline and citations.

planbus run 'When did "connection refused" start?' --app examples/logsearch/app.py --input root=/var/log
"""

from logsearch_lib.names import why
from logsearch_lib.onset import Claim, account, earliest_corroborated
from logsearch_lib.queries import Query, describe, queries_for
from logsearch_lib.report import claims, report
from logsearch_lib.scan import Hits, scan
from logsearch_lib.sources import Source, Sources, find
from logsearch_lib.stamps import Clock
from logsearch_lib.text import render

from planbus import Answer, App, GiveUp, Intent, Plan, State, Step, SyncContext, ToolError, literal

START = "logsearch/start"

app = App()
app.declare(START, schema={"type": "string"}, rule=earliest_corroborated)


@app.tool(effect="read", timeout=600)
def find_sources(root: str, zone: str = "UTC", ctx: SyncContext | None = None) -> Sources:
    """List the logs under a folder, and what was skipped. `zone` is for times that name none."""
    try:
        return find(root, zone, cancelled=lambda: ctx is not None and ctx.cancelled)
    except OSError as error:
        raise ToolError(why(error)) from error


@app.tool(effect="read", timeout=3600)
def search(
    path: str, query: Query, clock: Clock, salvage: bool = False, ctx: SyncContext | None = None
) -> Hits:
    """Count, date and cite a log's matching lines. With `salvage`, read a damaged log as far as it goes."""
    try:
        return scan(path, query, clock, salvage, cancelled=lambda: ctx is not None and ctx.cancelled)
    except OSError as error:
        raise ToolError(why(error)) from error


@app.tool(effect="write", idempotent=True)
def propose_start(claim: Claim, ctx: SyncContext) -> None:
    """Record one log's belief about when the incident began, beside those of the others."""
    cited = claim["evidence"]
    author = cited["file"][-1000:]  # The longest name that an author may have.
    ctx.run_world.propose(START, claim["time"], author=author, evidence=cited, confidence=claim["confidence"])


@app.planner(facts=[START])
def plan(state: State) -> Intent:
    """Called at the start, and again whenever the plan runs out. It works out the next move from `state`."""
    queries = queries_for(state.goal)
    if not queries:
        return GiveUp('The question names nothing to search for. Put the text in quotes: "disk full".')
    if "root" not in state.input:
        return GiveUp("Say where the logs are, with --input root=FOLDER.")
    if state.reason in ("failure", "rejected"):
        causes = [it.message for it in state.triggers or state.failures.values()]
        return GiveUp(f"Cannot search the logs: {'; '.join(causes)}.")

    if "sources" not in state.results:
        where = {"root": str(state.input["root"]), "zone": str(state.input.get("zone", "UTC"))}
        sources = Step(id="sources", tool="find_sources", args=literal(where), why="find the logs")
        return Plan(steps=[sources, search_each("search1", "${sources.files}", queries[0])])

    files = state.results["sources"]["files"]
    for n, query in enumerate(queries, 1):
        if f"search{n}" not in state.results:  # The last query found nothing, so try a broader one.
            return Plan(steps=[search_each(f"search{n}", "${sources.files}", query)])
        found = outcomes(state, f"search{n}", files)

        if failed := [file for file in files if isinstance(found[file["path"]], str)]:
            if f"salvage{n}" not in state.results:
                return Plan(steps=[search_each(f"salvage{n}", literal(failed), query, salvage=True)])
            found |= outcomes(state, f"salvage{n}", failed)

        answer = report(state.results["sources"], queries[:n], found)
        if answer["unread"] and not any(file["lines"] for file in answer["files"]):
            return GiveUp("No log could be read. {file}: {why}.".format(**answer["unread"][0]))
        if answer["total"]:
            break

    dated = claims(state.results["sources"], found)
    if dated and "start" not in state.results:
        return Plan(steps=[propose_each(dated)])
    answer["start"] = account(state.facts[START].value, state.facts[START].beliefs) if dated else None
    return Answer({"text": render(answer), **answer})


def search_each(step: str, files: str | list[Source], query: Query, salvage: bool = False) -> Step:
    """One call per file, in parallel. It is optional, so that one bad file does not stop the rest."""
    return Step(
        id=step,
        tool="search",
        for_each=files,
        args={"path": "${item.path}", "clock": "${item.clock}", "query": literal(query), "salvage": salvage},
        optional=True,
        why="read what is left of the files that failed" if salvage else f"look for {describe(query)}",
    )


def propose_each(dated: list[Claim]) -> Step:
    """One call per log. They take turns, as they all write one key."""
    return Step(
        id="start",
        tool="propose_start",
        for_each=literal(dated),
        args={"claim": "${item}"},
        concurrency=1,
        why="reconcile when each log says that it began",
    )


def outcomes(state: State, step: str, files: list[Source]) -> dict[str, Hits | str]:
    """Each file's hits, or the reason why its call failed."""
    return {
        file["path"]: state.results[step][i] or state.failures[f"{step}[{i}]"].message
        for i, file in enumerate(files)
    }
