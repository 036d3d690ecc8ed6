"""The timelines of random runs. INSIGHT_SEEDS sets how many."""

import os
import random

import msgspec
import pytest
from rich.cells import cell_len

from insight.logs import assert_sound
from planbus.cli.inspect import explanations, traces
from planbus.cli.inspect.logs import Logs
from planbus.insight.explanation import explain
from planbus.insight.timeline import Timeline
from planbus_schemas import events as e
from planbus_schemas.outcomes import Work
from support.random_runs.family import Family


def with_timings(records, rng):
    """The driver's agents report no times. These do, by clocks that are right, wrong or absurd."""
    sent = {}
    for index, record in enumerate(records):
        events = []
        for event in record.events:
            key = getattr(event, "step", None)
            if isinstance(event, e.Dispatched | e.Consulted):
                sent[key] = event.call if key else event.request, record.at
            elif key in sent and isinstance(event, e.StepSucceeded | e.Retrying | e.PlanAccepted):
                request, at = sent.pop(key)
                began = rng.uniform(at, record.at) + rng.choice([0, 0, 0, -3600, 3600])
                seconds = rng.choice([rng.uniform(0, record.at - at), -1, 1e12])
                events.append(e.Worked(request=request, work=Work(f"agent-{index % 3}", began, seconds)))
            events.append(event)
        stored_at = record.at - rng.choice([0, 0.01, 5, -5])
        yield msgspec.structs.replace(record, events=events, stored_at=stored_at)


def timeline_up_to(run_id, records):
    """A span is handed over once, after its children, and never changes again."""
    timeline, ended = Timeline(run_id), {}
    for record in records:
        for span in timeline.add(record):
            assert span.id not in ended and span.parent not in ended
            ended[span.id] = msgspec.to_builtins(span)
    over = [span for span in timeline.spans.values() if timeline.run.end or span.end is not None]
    assert ended == {span.id: msgspec.to_builtins(span) for span in over}
    return timeline


@pytest.mark.parametrize("seed", range(int(os.environ.get("INSIGHT_SEEDS", 12))))
def test_spans_nest_and_the_path_adds_up(seed):
    played, rng = Family(seed), random.Random(seed)
    played.play()
    whole = {name: list(with_timings(world.bench.records, rng)) for name, world in played.worlds.items()}
    unfinished = {name: records[: rng.randint(1, len(records))] for name, records in whole.items()}
    for logs in (whole, unfinished):
        family = {name: timeline_up_to(name, records) for name, records in logs.items()}
        now, width = played.bench.now + 60, rng.choice([40, 80, 130])
        for name, timeline in family.items():
            found = explain(family, name, now)
            assert_sound(timeline, found)
            assert (found.failure is None) == (found.error is None)
            for page in (traces.page, explanations.page) if not timeline.run.submission.parent else ():
                lines = page(Logs(family, logs[name], now), name, width)
                assert max(cell_len(line.plain) for line in lines) <= width
