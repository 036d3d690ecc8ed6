"""Random plans, planners, policies and faults against what must always hold.

PLANBUS_SEEDS=0:50000 runs more seeds, and PLANBUS_SEEDS=17:18 only the one that failed.
"""

import os
from collections import Counter

import pytest

from support.random_runs.family import Family

FIRST, LAST = map(int, os.environ.get("PLANBUS_SEEDS", "0:200").split(":"))
BATCH = 200


def play(seed):
    family = Family(seed)
    try:
        family.play()
    except BaseException as error:
        for bench in family.bench.runs.values():
            if not bench.run.submission.parent:
                error.add_note("\n".join([f"--- {bench.run.id}", *bench.transcript.lines[-80:]]))
        error.add_note(f"To see it again: PLANBUS_SEEDS={seed}:{seed + 1}")
        raise
    return family.run


@pytest.mark.parametrize("first", range(FIRST, LAST, BATCH))
@pytest.mark.slow
def test_random_runs_end_and_break_no_rule(first):
    endings = Counter(play(seed).status for seed in range(first, min(first + BATCH, LAST)))
    # Were every plan rejected, no rule could break.
    assert endings.total() < BATCH or min(endings["succeeded"], endings["failed"]) > BATCH / 10
