import os

import pytest

from planbus.app import trigger_registration
from planbus.router import triggers


@pytest.fixture(autouse=True)
def quick_rounds(monkeypatch):
    """For the roles in this process."""
    monkeypatch.setattr(trigger_registration, "_RECONCILE_SECONDS", 0.1)
    for name, seconds in ("_RECONCILE_SECONDS", 0.3), ("_SAVE_SECONDS", 0.3), ("POLL_SECONDS", 0.05):
        monkeypatch.setattr(triggers, name, seconds)


@pytest.fixture
def docs(nats):
    """The first word of this test's subjects. Namespaces on one server cannot share a subject."""
    return os.environ["PLANBUS_NAMESPACE"]
