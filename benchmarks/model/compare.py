"""Compare the model planner, on the real router, with a plain loop on the same model's function calling.

Replies are kept in --replies, so a run that is interrupted goes on where it was. Without --model,
SmolLM3 is served for as long as this lasts.
"""

import argparse
import asyncio
import hashlib
import json
import sys
from collections import Counter
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from inspect import Parameter, Signature
from itertools import islice, product
from pathlib import Path
from typing import Annotated, Any

import jsonschema_rs
import loop
import msgspec
from cases import BFCL_KINDS, Call, Case, Tool, bfcl
from nestful import NESTFUL_KINDS, nestful
from pydantic import Field
from serve import CACHE, serving

import planbus
from planbus.history.reader import History
from planbus.hosting.app import definition_of
from planbus.models.calling import Model
from planbus.models.chat import ModelError, Prompt, PromptTooLong, Reply
from planbus.models.planner import ModelPlanner
from planbus.models.recording import Recorder, Replayer
from planbus.models.text_calls import calls_text
from planbus_schemas import events as e

sys.path.append(str(Path(__file__).parents[1]))
from deployment import scratch_home

# A model that will not stop is cut off here, in every arm.
MAX_REPLIES = 8
ABSENT = object()
ARMS = ("loop", "auto", "stepwise", "ahead")


class Meter:
    """Counts one run's replies, and takes them from the file where it has them."""

    def __init__(self, model: Model, path: Path) -> None:
        self.recorder, self.path = Recorder(model, path), path
        self.replies: list[Reply] = []
        self.stopped = False
        self.broken: ModelError | None = None

    async def ask(self, prompt: Prompt) -> Reply:
        if len(self.replies) >= MAX_REPLIES:
            self.stopped = True
            raise ModelError("The model was cut off.", final=True)
        try:
            reply = await Replayer(self.path).ask(prompt)
        except ModelError:
            try:
                reply = await self.recorder.ask(prompt)
            except ModelError as error:
                # A prompt that is too long is the arm's own failure. Any other is no result at all.
                self.broken = None if isinstance(error, PromptTooLong) else error
                raise
        self.replies.append(reply)
        return reply


@dataclass
class Trial:
    arm: str
    group: str
    kind: str
    line: int
    ending: str
    right: bool
    tokens: int
    replies: list[str]
    rejections: list[str]
    calls: list[Call]
    #: Calls that reached a tool with bad arguments, or from no plan that the router had accepted.
    invalid_calls: int


def app_for(case: Case, calls: list[Call]) -> planbus.App:
    app = planbus.App()

    def add(tool: Tool) -> None:
        names = {f"arg{number}": name for number, name in enumerate(tool.args["properties"])}

        async def call(**given: Any) -> Any:
            args = {names[key]: value for key, value in given.items() if value is not ABSENT}
            calls.append((tool.name, args))
            return tool.work(**args)

        # These take anything, so that whatever the router lets through is seen.
        call.__signature__ = Signature(
            [
                Parameter(
                    key, Parameter.KEYWORD_ONLY, default=ABSENT, annotation=Annotated[Any, Field(alias=name)]
                )
                for key, name in names.items()
            ]
        )
        app.tool(name=tool.name, effect="read")(call)
        # The schemas are data here, with no annotations to derive them from.
        made = definition_of(app).tools[tool.name]
        made.spec = msgspec.structs.replace(
            made.spec, description=tool.description, args=tool.args, result=tool.result
        )

    for tool in case.tools:
        add(tool)
    return app


def invalid_calls_among(calls: list[Call], case: Case, events: list[e.Event]) -> int:
    accepted = [step for event in events if isinstance(event, e.PlanAccepted) for step in event.steps]
    schemas = {tool.name: tool.args for tool in case.tools}

    def is_planned(tool: str, args: dict[str, Any]) -> bool:
        return any(
            step.tool == tool
            and args.keys() == {*step.args, *step.fill}
            and all(args[key] == value or "${" in json.dumps(value) for key, value in step.args.items())
            for step in accepted
        )

    return sum(
        not (is_planned(*call) and jsonschema_rs.is_valid(schemas[call[0]], call[1])) for call in calls
    )


async def ending_of(run: Any) -> str:
    while True:
        try:
            outcome = await run.result(timeout=2)
        except TimeoutError:
            if (await run.status()).questions:
                await run.cancel()
                return "asked"
        else:
            return str(outcome.error.code if outcome.error else outcome.status)


async def run_planner(case: Case, arm: str, meter: Meter, calls: list[Call]) -> tuple[str, list[e.Event]]:
    # A deployment of its own, since the registry remembers the tools of other cases.
    namespace = f"{arm}-{case.kind}-{case.line}"
    app = app_for(case, calls)
    app.planner(ModelPlanner(meter, planning=arm))
    async with app.serve(namespace=namespace), planbus.connect(namespace=namespace) as client:
        run = await client.submit(case.goal)
        ending = await ending_of(run)
        records = History(client._bus.log, run.id).read_new()
        return ending, [event async for record in records for event in record.events]


async def try_case(case: Case, arm: str, meter: Meter) -> Trial:
    calls: list[Call] = []
    if arm == "loop":
        ending, events = await loop.run(case, meter, calls), []
    else:
        ending, events = await run_planner(case, arm, meter, calls)
    if meter.stopped:
        ending = "cut_off"
    if meter.broken:
        sys.exit(f"{meter.broken}\nRun this again to go on from here.")
    return Trial(
        *(arm, case.group, case.kind, case.line, ending, case.is_right(ending, calls)),
        tokens=sum(reply.cost.tokens for reply in meter.replies),
        replies=[reply.text + calls_text(reply.calls) for reply in meter.replies],
        rejections=[event.problems[0].message for event in events if isinstance(event, e.PlanRejected)],
        calls=calls,
        invalid_calls=0 if arm == "loop" else invalid_calls_among(calls, case, events),
    )


def report(trials: list[Trial]) -> str:
    groups: dict[tuple[str, str], list[Trial]] = {}
    for trial in trials:
        groups.setdefault((trial.group, trial.arm), []).append(trial)
    lines = ["| cases | by | right | replies a case | tokens a case |", "|---" * 5 + "|"]
    notes = []
    for (data, arm), group in sorted(groups.items(), key=lambda each: each[0][0]):
        count, right = len(group), Counter(t.kind for t in group if t.right)
        cells = [f"{count} of {data}", arm, f"{right.total()} ({right.total() / count:.0%})"]
        cells += [f"{sum(len(t.replies) for t in group) / count:.1f}"]
        cells += [f"{sum(t.tokens for t in group) / count:,.0f}"]
        lines.append(f"| {' | '.join(cells)} |")
        notes.append(f"{data}, {arm}: right {dict(right)}, ended {dict(Counter(t.ending for t in group))}")
    planned = [trial for trial in trials if trial.arm != "loop"]
    totals = (
        f"The planner's rejected replies: {sum(len(t.rejections) for t in planned)}. "
        f"Its calls that reached a tool: {sum(len(t.calls) for t in planned)}. "
        f"Of those, invalid or from no accepted plan: {sum(t.invalid_calls for t in planned)}."
    )
    return "\n".join([*lines, "", *notes, "", totals])


async def compare(cases: list[Case], arms: list[str], name: str, folder: Path) -> list[Trial]:
    model, trials = Model(name), []
    model.check()
    # The address is left out of the folder's name, as the port differs from one day to the next.
    settings = ",".join(part for part in name.split(",") if not part.startswith("url="))
    folder /= hashlib.sha256(settings.encode()).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    # This keeps the embedded server up between cases.
    async with planbus.connect():
        for case, arm in product(cases, arms):
            stem = f"{arm}-{case.kind}-{case.line}"
            trials.append(trial := await try_case(case, arm, Meter(model, folder / f"{stem}.json")))
            (folder / f"{stem}.trial.json").write_text(json.dumps(asdict(trial)))
            verdict = "right" if trial.right else "wrong"
            print(f"{stem}: {trial.ending}, {verdict}, {trial.tokens:,} tokens", file=sys.stderr)
    print(f"Each trial is in {folder}", file=sys.stderr)
    return trials


def load(data: Path, options: argparse.Namespace) -> list[Case]:
    sources = [(bfcl(data, kind, options.tuning), options.bfcl) for kind in BFCL_KINDS]
    sources += [(nestful(data, kind, options.tuning), options.nestful) for kind in NESTFUL_KINDS]
    return [case for cases, count in sources for case in islice(cases, options.skip, options.skip + count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds nestful-v1/ and bfcl/")
    parser.add_argument("--model", help="any name that `planbus run --model` takes")
    parser.add_argument("--bfcl", type=int, default=15, help="cases of each of BFCL's three kinds")
    parser.add_argument("--nestful", type=int, default=10, help="goals of each of NESTFUL's two kinds")
    parser.add_argument("--skip", type=int, default=0, help="how many to pass over first, of each kind")
    parser.add_argument("--arm", choices=ARMS, action="append")
    parser.add_argument("--tuning", action="store_true", help="use the tuning cases, not the held-out ones")
    parser.add_argument("--replies", type=Path, default=CACHE / "replies")
    options = parser.parse_args()
    if min(options.bfcl, options.nestful, options.skip) < 0:
        parser.error("a count cannot be negative")
    cases = load(options.data, options)
    with scratch_home(), nullcontext(options.model) if options.model else serving() as name:
        try:
            trials = asyncio.run(compare(cases, options.arm or list(ARMS), name, options.replies))
        except planbus.PlanbusError as error:
            sys.exit(str(error))
    print(report(trials))
    sys.exit(any(trial.invalid_calls for trial in trials))


if __name__ == "__main__":
    main()
