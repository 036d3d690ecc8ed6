"""Runs played through the real core on a virtual clock, and what every timeline must hold to."""

from itertools import pairwise

import pytest

from planbus.cli.inspect import explanations, traces
from planbus.cli.inspect.logs import Logs
from planbus.insight.explanation import explain
from planbus.insight.timeline import Timeline
from planbus_schemas.outcomes import Work


def timeline_of(records):
    timeline = Timeline(records[0].run_id)
    for record in records:
        timeline.add(record)
    return timeline


def logs_of(story, *children, now=None):
    family = {each.run.id: timeline_of(each.bench.records) for each in (story, *children)}
    return Logs(family, story.bench.records, story.bench.now if now is None else now)


def explained(story, *children, now=None):
    logs = logs_of(story, *children, now=now)
    return explain(logs.family, story.run.id, logs.now)


def explain_text(story, *children, width=100, **options):
    page = explanations.page(logs_of(story, *children), story.run.id, width, **options)
    return "\n".join(line.plain for line in page)


def drawn(story, *children, width=120, **options):
    page = traces.page(logs_of(story, *children), story.run.id, width, **options)
    return "\n".join(line.plain for line in page)


def work(story, seconds, *, queued=0, in_inbox=0, skew=0, agent="executor-1"):
    """Lets the time pass that a request spends queued, running, and with its reply in the router's inbox."""
    began = story.bench.now + queued
    story.bench.move_to(began + seconds + in_inbox)
    return {"work": Work(agent, began + skew, seconds)}


def thought(story, seconds, **times):
    return work(story, seconds, agent="planner-1", **times)


def stored(story, seconds_ago):
    """The server stamped the message of the last turn that long before the router read it."""
    record = story.bench.records[-1]
    record.stored_at = record.at - seconds_ago


def assert_sound(timeline, found):
    spans, now = timeline.spans, timeline.root.start + found.seconds
    for span in spans.values():
        assert span.start <= span.until(now), span
        assert (span.end is None) == (span.outcome is None), span
        if parent := spans.get(span.parent):
            assert parent.start <= span.start, (parent, span)
            assert parent.end is None or (span.end is not None and span.end <= parent.end), (parent, span)
    path = found.critical_path
    assert sum(part.seconds for part in path) == pytest.approx(found.seconds)
    assert sum(found.layers.values()) == pytest.approx(found.seconds)
    assert all(a.end == b.start for a, b in pairwise(path))
    for part in path:
        # No time is put down to an activity that was not under way.
        if part.run_id == timeline.run.id:
            span = spans[part.span]
            assert span.start <= part.start and part.end <= span.until(now) + 1e-6, (part, span)
    costs = [found.cost.planner, *found.cost.steps.values()]
    assert sum(cost.usd for cost in costs) == pytest.approx(found.cost.total.usd)
