"""Takes the clocks, the randomness and the NATS client away from the product, for one simulation."""

import random
import secrets
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import nats.aio.client

from planbus_bus.transport.connection import Subscription
from planbus_bus.transport.consumer import Delivery
from simulator.model.client import Client


def _no_threads(thread):
    raise RuntimeError(f"The thread {thread.name!r} would make the simulation depend on the scheduler.")


@contextmanager
def simulated(kernel, server, seed):
    state = random.getstate()
    random.seed(seed)
    replacements = [
        (time, "time", kernel.wall_clock),
        (time, "monotonic", lambda: kernel.now),
        (secrets, "token_bytes", random.Random(f"{seed} tokens").randbytes),
        (threading.Thread, "start", _no_threads),
        (Client, "server", server),
        # These are kept in sets, whose order would otherwise follow their addresses.
        (Delivery, "__hash__", lambda delivery: hash(delivery._reply)),
        (Subscription, "__hash__", lambda subscription: hash(subscription.subject)),
    ]
    for name, module in list(sys.modules.items()):
        for attribute, value in vars(module).items() if name.startswith("planbus_bus.") else ():
            if isinstance(value, type) and issubclass(value, nats.aio.client.Client):
                replacements.append((module, attribute, Client))
    with ExitStack() as stack:
        stack.callback(random.setstate, state)
        for each in replacements:
            stack.enter_context(patch.object(*each))
        stack.callback(kernel.close)
        yield
