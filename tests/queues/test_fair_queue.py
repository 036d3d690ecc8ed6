"""The order in which held requests go."""

import itertools
import math

from planbus.router.fair_queue import FairQueue, QueueUsage, binding_starts
from planbus_bus.stores.held_calls import POOL_KEY, HeldRequest, Limit

SEQS = itertools.count(1)


def queue_of(*batches):
    queue = FairQueue()
    for tenant, run, count, *limits in batches:
        for _ in range(count):
            queue.add(HeldRequest(next(SEQS), tenant, run, tuple(limits), 100))
    return queue


def take(queue, count, usage=None, max_bytes=10**9):
    return " ".join(each.run for each in queue.take(count, max_bytes, usage or QueueUsage([], 0, {}, 0)))


def test_tenants_take_turns_and_so_do_a_tenants_runs():
    queue = queue_of(("a", "a1", 3), ("a", "a2", 2), ("b", "b1", 2))
    assert [take(queue, 1) for _ in range(3)] == ["a1", "b1", "a2"]
    assert take(queue, 10) == "b1 a1 a2 a1"
    assert not queue


def test_a_tenant_at_its_limit_is_passed_over_and_leaves_the_pool_open():
    two = Limit("a", concurrency=2)
    queue, usage = queue_of(("a", "a", 5, two), ("b", "b", 3)), QueueUsage([(two,)], 0, {}, 0)
    assert take(queue, 2, usage) == "a b"
    assert queue.is_contended(usage)
    assert take(queue, 10, usage) == "b b"
    assert (queue.is_contended(usage), queue.next_start(usage)) == (False, math.inf)


def starts_within(queue, seconds):
    starts, found = {}, []
    for now in (tick / 128 for tick in range(seconds * 128)):
        usage = QueueUsage([], 0, binding_starts(starts, now), now)
        found += [(now, run) for run in take(queue, 100, usage).split()]
        starts = usage.starts
    return found


def test_a_rate_spaces_out_each_tenants_starts():
    queue = queue_of(("a", "a", 50, Limit("a", rate=2)), ("b", "b", 50, Limit("b", rate=1)))
    found = starts_within(queue, 2)
    assert [[at for at, run in found if run == name] for name in "ab"] == [[0, 0.5, 1, 1.5], [0, 1]]


def test_tenants_take_turns_at_a_rate_that_they_share():
    shared = Limit(POOL_KEY, rate=1)
    found = starts_within(queue_of(("a", "a", 50, shared), ("b", "b", 50, shared)), 4)
    assert [run for _, run in found] == [*"abab"]


def test_rated_requests_do_not_pile_up_where_no_worker_takes_them():
    slow = Limit("a", rate=1)
    assert take(queue_of(("a", "a", 5, slow)), 5, QueueUsage([(slow,)], 1, {}, 100)) == ""
    assert take(queue_of(("a", "a", 5, slow)), 5, QueueUsage([(slow,)], 0, {}, 100)) == "a"


def test_a_start_from_a_clock_that_is_ahead_delays_by_one_turn_at_most():
    assert binding_starts({"a/1.0": 10**9, "b/1.0": 3}, 100) == {"a/1.0": 100}


def test_one_step_takes_a_bounded_number_of_bytes():
    assert take(queue_of(("a", "a", 5)), 5, max_bytes=200) == "a a"
