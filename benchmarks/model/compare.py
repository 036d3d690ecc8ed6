"""Compare the model planner with a plain loop, with and without repair, on one model and the real router.

Replies are kept in --replies, so a run that is interrupted goes on where it was, and a prompt that two
arms share is paid for once. Without --model, SmolLM2 is served for as long as this lasts.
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
from pathlib import Path
from typing import Annotated, Any

import jsonschema_rs
import loop
import msgspec
from cases import Call, Case, Tool, load
from pydantic import Field
from serve import CACHE, serving

import planbus
from planbus.history.reader import History
from planbus.hosting.app import definition_of
from planbus.models.calling import Model
from planbus.models.chat import ModelError, Prompt, PromptTooLong, Reply
from planbus.models.planner import ModelPlanner
from planbus.models.recording import Recorder, Replayer
from planbus_schemas import events as e

sys.path.append(str(Path(__file__).parents[1]))
from deployment import scratch_home

# A model that will not stop is cut off at either of these, in every arm.
MAX_REPLIES = 10
MAX_CHARACTERS = 2500
POLICY = {"rules": [{"principal": {"repair": False}, "repairs": 0}]}
ABSENT = object()


ARMS = {"planner": ModelPlanner, "loop": loop.planner}


class Meter:
    """Counts one run's replies, and takes them from the file where it has them."""

    def __init__(self, model: Model, path: Path) -> None:
        self.recorder, self.path = Recorder(model, path), path
        self.replies: list[Reply] = []
        self.stopped = False
        self.broken: ModelError | None = None

    async def ask(self, prompt: Prompt) -> Reply:
        if len(self.replies) >= MAX_REPLIES or sum(len(each.text) for each in self.replies) >= MAX_CHARACTERS:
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
    repair: bool
    kind: str
    line: int
    ending: str
    answer: Any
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
            try:
                return tool.work(**args)
            except ArithmeticError as error:
                raise planbus.ToolError(str(error)) from None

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


async def ending_of(run: Any) -> tuple[str, Any]:
    while True:
        try:
            outcome = await run.result(timeout=2)
        except TimeoutError:
            if (await run.status()).questions:
                await run.cancel()
                return "asked", None
        else:
            return str(outcome.error.code if outcome.error else outcome.status), outcome.answer


async def try_case(case: Case, arm: str, repair: bool, meter: Meter) -> Trial:
    calls: list[Call] = []
    # A deployment of its own, since the registry remembers the tools of other cases.
    namespace = f"{arm}-{case.kind}-{case.line}-{repair:d}"
    app = app_for(case, calls)
    app.planner(ARMS[arm](meter))
    async with app.serve(namespace=namespace, policy=POLICY), planbus.connect(namespace=namespace) as client:
        run = await client.submit(case.goal, principal={"repair": repair})
        ending, answer = await ending_of(run)
        events = [
            event async for record in History(client._bus.log, run.id).read_new() for event in record.events
        ]
    if meter.stopped:
        ending = "cut_off"
    if meter.broken:
        sys.exit(f"{meter.broken}\nRun this again to go on from here.")
    return Trial(
        *(arm, repair, case.kind, case.line, ending, answer, case.is_right(ending, answer, calls)),
        tokens=sum(reply.cost.tokens for reply in meter.replies),
        replies=[reply.text for reply in meter.replies],
        rejections=[event.problems[0].message for event in events if isinstance(event, e.PlanRejected)],
        calls=calls,
        invalid_calls=invalid_calls_among(calls, case, events),
    )


def report(trials: list[Trial]) -> str:
    groups: dict[tuple[str, str, bool], list[Trial]] = {}
    for trial in trials:
        data = "NESTFUL" if trial.kind == "arithmetic" else "BFCL"
        groups.setdefault((data, trial.arm, trial.repair), []).append(trial)
    lines = ["| cases | arm | repair | valid | right | replies a case | tokens a case |", "|---" * 7 + "|"]
    notes = []
    for (data, arm, repair), group in groups.items():
        count = len(group)
        shares = sum(t.ending != "invalid_plan" for t in group), sum(t.right for t in group)
        cells = [f"{count} of {data}", arm, "on" if repair else "off"]
        cells += [f"{share} ({share / count:.0%})" for share in shares]
        cells += [f"{sum(len(t.replies) for t in group) / count:.1f}"]
        cells += [f"{sum(t.tokens for t in group) / count:,.0f}"]
        lines.append(f"| {' | '.join(cells)} |")
        right, endings = Counter(t.kind for t in group if t.right), Counter(t.ending for t in group)
        notes.append(f"{data}, {arm}, repair {cells[2]}: right {dict(right)}, ended {dict(endings)}")
    totals = (
        f"Rejected replies: {sum(len(t.rejections) for t in trials)}. "
        f"Calls that reached a tool: {sum(len(t.calls) for t in trials)}. "
        f"Of those, invalid or from no accepted plan: {sum(t.invalid_calls for t in trials)}."
    )
    return "\n".join([*lines, "", *notes, "", totals])


async def compare(cases: list[Case], arms: list[str], name: str, folder: Path) -> list[Trial]:
    model, trials = Model(name), []
    model.check()
    # The address is left out of the folder's name, as the port differs from one day to the next.
    settings = ",".join(part for part in name.split(",") if not part.startswith("url="))
    folder /= hashlib.sha256(settings.encode()).hexdigest()[:12]
    # This keeps the embedded server up between cases.
    async with planbus.connect():
        for arm in arms:
            for case in cases:
                path = folder / f"{arm}-{case.kind}-{case.line}.json"
                trial = await try_case(case, arm, True, Meter(model, path))
                trials += [trial, await try_case(case, arm, False, Meter(model, path))]
                verdict = "right" if trial.right else "wrong"
                print(f"{arm}, {case.kind} {case.line}: {trial.ending}, {verdict}", file=sys.stderr)
    (folder / "trials.jsonl").write_text("".join(json.dumps(asdict(trial)) + "\n" for trial in trials))
    print(f"Each trial is in {folder / 'trials.jsonl'}", file=sys.stderr)
    return trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds nestful-v2/ and bfcl/")
    parser.add_argument("--model", help="any name that `planbus run --model` takes")
    parser.add_argument("--count", type=int, default=30, help="cases from each of the two sets")
    parser.add_argument("--arm", choices=ARMS, action="append")
    parser.add_argument("--tuning", action="store_true", help="use the tuning cases, not the held-out ones")
    parser.add_argument("--replies", type=Path, default=CACHE / "replies")
    options = parser.parse_args()
    if options.count < 1:
        parser.error("--count must be 1 or more")
    cases = load(options.data, options.count, options.tuning)
    with scratch_home(), nullcontext(options.model) if options.model else serving() as name:
        try:
            trials = asyncio.run(compare(cases, options.arm or list(ARMS), name, options.replies))
        except planbus.PlanbusError as error:
            sys.exit(str(error))
    print(report(trials))
    sys.exit(any(trial.invalid_calls for trial in trials))


if __name__ == "__main__":
    main()
