"""`explain`."""

from collections.abc import Iterator

import msgspec
from rich.text import Text

from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.cli.inspect.breakdown import cost_lines, time_lines
from planbus.cli.inspect.logs import Logs, read_logs
from planbus.cli.render.pages import COLOURS, cropped, emit_rows, heading, screen_width, wrapped
from planbus.cli.render.questions import instructions
from planbus.common.text import listing
from planbus.insight import display, explanation
from planbus.insight.findings import Finding, brief
from planbus.insight.formatting import format_offset
from planbus.insight.pauses import PAUSED
from planbus.insight.spans import Party
from planbus.insight.story import Entry, story_of
from planbus_schemas.codes import Code

# A run that ends sooner than this has no delay worth explaining.
_QUICK_SECONDS = 1.0
_DEFAULT_SERVER = ConnectionOptions(None, None)
_FIRST, _LAST, _CHANGES = 15, 25, 8


def explain(server: ConnectionOptions, run_id: str, *, everything: bool, json: bool) -> None:
    logs = read_logs(server, run_id)
    if json:
        found = explanation.explain(logs.family, run_id, logs.now, logs.pause_of)
        story = story_of(run_id, logs.records, everything=everything)
        output.emit_json({**msgspec.to_builtins(found), "story": story})
        return
    emit_rows(page(logs, run_id, screen_width(), everything=everything, server=server))
    if questions := list(logs.family[run_id].run.questions.values()):
        output.emit("\n" + display.visible(instructions(server, questions)))


def page(
    logs: Logs,
    run_id: str,
    width: int,
    *,
    everything: bool = False,
    server: ConnectionOptions = _DEFAULT_SERVER,
) -> list[Text]:
    found = explanation.explain(logs.family, run_id, logs.now, logs.pause_of)
    run, root = logs.family[run_id].run, logs.family[run_id].root
    next_step = ""
    if (
        run.end
        and run.end.error
        and not run.submission.parent
        and any(t.released for t in run.tasks.values())
    ):
        next_step = f"`{server.command('fork', run_id)}` starts a new run from the work that was finished."
    story = story_of(run_id, logs.records, everything=everything)
    sections = [
        heading(run_id, found.status, found.seconds, width) + list(_verdict(found, width, next_step)),
        list(_story(story, root.start, width, everything)) if root else [],
        list(time_lines(logs.family, found, width, everything)),
        list(cost_lines(found.cost, width, everything)) if root else [],
    ]
    return [line for section in sections if section for line in (Text(), *section)][1:]


def _verdict(found: explanation.Explanation, width: int, next_step: str) -> Iterator[Text]:
    failure, delay, error = found.failure, found.delay, found.error
    if failure and error:
        lead = "It was stopped by" if failure.cause == Code.CANCELLED else "The failure lay with"
        last = ""
        if failure.cause != error.code or failure.layer.value not in (error.layer.value, Party.PERSON.value):
            last = f"{error.code}, in the {error.layer} layer: {brief(error.message)}."
        yield from _finding(lead, failure, width, last)
        yield from wrapped(next_step, width, f"  {'Then':<12}")
    if found.skipped and not failure:
        yield from wrapped(
            f"It went on without optional steps that failed: {listing(found.skipped, 6)}.", width
        )
    if delay is None or (failure and delay.summary in failure.summary):
        return
    if found.seconds >= _QUICK_SECONDS or not found.status.ended:
        yield from [Text()] * bool(failure)
        most = "Most" if found.layers[delay.layer] >= found.seconds / 2 else "The largest share"
        lead = "It waits for" if delay.cause == PAUSED else f"{most} of the time lay with"
        yield from _finding(lead, delay, width)
    elif not failure:
        yield Text("Nothing held it up.")


def _finding(lead: str, finding: Finding, width: int, last_error: str = "") -> Iterator[Text]:
    yield from wrapped(f"{lead} {finding.who}.", width, style=f"bold {COLOURS[finding.layer]}")
    fields = [("Root cause" if last_error else "Cause", finding.summary), ("Last error", last_error)]
    fields += [("" if index else "Evidence", each) for index, each in enumerate(finding.evidence)]
    for name, text in [*fields, ("Next", finding.advice)]:
        yield from wrapped(text, width, f"  {name:<12}")


def _story(story: list[Entry], origin: float, width: int, everything: bool) -> Iterator[Text]:
    if not story:
        return
    yield Text("Story", "bold")
    whole = story[-1].at - origin
    indent = " " * (len(format_offset(0, whole)) + 6)
    if not everything and (left_out := len(story) - _FIRST - _LAST) > 1:
        gap = Entry(at=story[_FIRST].at, event="", text=f"({left_out:,} more, which --all shows)")
        story = [*story[:_FIRST], gap, *story[-_LAST:]]
    for entry in story:
        more = f" (and {entry.repeats:,} more like it)" if entry.repeats else ""
        when = format_offset(max(entry.at - origin, 0), whole)
        yield from wrapped(entry.text + more, width, f"  {when}  ", hang=len(indent))
        changes = entry.changes if everything else entry.changes[:_CHANGES]
        for change in changes:
            yield cropped(Text(indent + display.one_line(change, 1000), "dim"), width)
        if rest := len(entry.changes) - len(changes):
            yield Text(f"{indent}({display.counted(rest, 'more line')})", "dim")
