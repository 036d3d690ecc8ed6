import os

import nats as nats_py
import pytest


@pytest.fixture
async def nc(nats, client):
    """A bare NATS connection, once the namespace has its streams."""
    connection = await nats_py.connect(nats)
    connection.namespace = os.environ["PLANBUS_NAMESPACE"]
    connection.root = f"planbus.{connection.namespace}"
    yield connection
    await connection.close()
