"""Each check of `make chaos` passes a true record, and fails a doctored one."""

import random

import pytest

from chaos.faults import KINDS, schedule
from chaos.verdict import CHECKS, Evidence, judge


def call(name, tool, *events):
    return [
        {"event": event, "name": name, "tool": tool, "usd": 5, "receipt": f"for {name}"} for event in events
    ]


def true_record():
    """The executor of one charge died before its effect, and a person had it retried."""
    keys = ["counter/0", "left/o", "right/o"]
    return Evidence(
        orders={
            "o": {"name": "o", "size": 10, "counter": "counter/0", "pays": "late"},
            "denied": {"name": "denied"},
            "hostile": {"kind": "hostile", "code": "invalid_plan", "cause": "too costly"},
            "wide": {"kind": "wide"},
            "parked": {"parked": True},
        },
        runs={
            "o": {
                "status": "succeeded",
                "answer": {
                    "seen": 10,
                    "charges": ["for o-a", "for o-b"],
                    "wire": "for o",
                    "payment": "paid 1",
                },
            },
            "denied": {"status": "failed", "answer": None},
            "hostile": {"status": "failed", "error": "invalid_plan: too costly to check"},
            "wide": {"status": "cancelled"},
            "parked": {"status": "failed", "error": "gave_up: count_v2: repeats_effect"},
        },
        ledger=[
            *[{"event": "wrote", "name": "o", "key": key, "version": 1} for key in keys],
            *call("o-a", "charge", "start", "effect"),
            *call("o-b", "charge", "start", "retry", "start", "effect"),
            *call("o", "wire", "approved", "start", "effect"),
            *call("denied", "wire", "denied"),
            *call("wide/0", "mail", "approved", "start", "effect"),
        ],
        world={key: [{"n": 1, "by": "o"}] for key in keys},
        causes=["a fact"],
        fired={"a fact": 1},
        payments={"payment/o": ["pending", "paid 1", "booked"]},
    )


def drop(evidence, event, name):
    evidence.ledger.remove(entry := first(evidence, event, name))
    return entry


def first(evidence, event, name):
    return next(entry for entry in evidence.noted(event) if entry["name"] == name)


DOCTORED = {
    "runs lost or hung": [
        lambda e: e.runs.pop("o"),
        # A lost wake-up: its payment is in the world.
        lambda e: e.runs["o"].update(status="waiting"),
        lambda e: e.runs.update(child={"status": "running"}),
    ],
    "repeated calls that are not idempotent": [
        lambda e: e.ledger.extend(call("o-a", "charge", "start")),
        lambda e: e.ledger.append(drop(e, "retry", "o-b")),
        lambda e: e.ledger.extend(call("o-a", "charge", "retry", "start", "effect")),
    ],
    "unapproved effects": [
        lambda e: e.ledger.append(drop(e, "approved", "o")),
        lambda e: first(e, "approved", "o").update(usd=4),
        lambda e: e.ledger.extend(call("denied", "wire", "start", "effect")),
        lambda e: drop(e, "approved", "wide/0"),
    ],
    "lost world writes": [
        lambda e: e.world.pop("left/o"),
        lambda e: e.world["counter/0"][0].update(by="another"),
        lambda e: e.world["counter/0"].append({"n": 1, "by": "another"}),
    ],
    "doubled world writes": [lambda e: e.world["counter/0"].append({"n": 2, "by": "o"})],
    "stale snapshots": [lambda e: e.ledger.append({"event": "stale", "name": "o"})],
    "successes that the ledger does not bear out": [
        lambda e: drop(e, "effect", "o-b"),
        lambda e: first(e, "effect", "o").update(receipt="another"),
        lambda e: drop(e, "wrote", "o"),
    ],
    "failures that no order called for": [
        lambda e: drop(e, "denied", "denied"),
        lambda e: e.runs["wide"].update(status="failed"),
        lambda e: e.runs["parked"].update(error="tool_changed: charge"),
    ],
    "hostile runs that did not fail with their cause": [
        lambda e: e.runs["hostile"].update(error="internal: it kept crashing"),
        lambda e: e.runs["hostile"].update(error="invalid_plan: there is no such tool"),
        lambda e: e.runs["hostile"].update(status="succeeded", error=None),
    ],
    "firings of a trigger with no run, or with two": [
        lambda e: e.fired.clear(),
        lambda e: e.fired.update({"a fact": 2}),
    ],
    "waits that ended with a wrong value": [
        lambda e: e.runs["o"]["answer"].update(payment="pending"),
        lambda e: e.runs["o"]["answer"].update(payment="booked"),
        lambda e: e.runs["o"]["answer"].update(payment="paid 2"),
        lambda e: e.payments.clear(),
    ],
    "work that a fault held up": [lambda e: e.ledger.append({"event": "stuck", "name": "o", "what": "end"})],
}


def test_a_true_record_passes():
    assert not any(judge(true_record()).values())


@pytest.mark.parametrize("check", CHECKS)
def test_a_doctored_record_fails_its_check_and_no_other(check):
    for doctor in DOCTORED[check]:
        doctor(evidence := true_record())
        assert [title for title, found in judge(evidence).items() if found] == [check]


@pytest.mark.parametrize("count", [len(KINDS), 103])
def test_a_seed_fixes_the_faults_and_every_kind_is_among_them(count):
    acts = schedule(count, KINDS, 4, random.Random(1))
    kinds = [fault.kind for act in acts for fault in act]
    assert len(kinds) == count and set(kinds) == set(KINDS)
    assert max(fault.seconds for act in acts for fault in act) == 4
    assert acts == schedule(count, KINDS, 4, random.Random(1)) != schedule(count, KINDS, 4, random.Random(2))
