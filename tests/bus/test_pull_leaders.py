import pytest

from planbus_bus.bus import open_bus
from support.cluster import Cluster
from support.parts import pulling


@pytest.mark.slow
async def test_a_change_of_leader_loses_no_message_and_is_not_reported(tmp_path, caplog):
    with Cluster(tmp_path) as cluster:
        async with (
            open_bus(cluster.url, None, name="test", retry_timeout=60) as bus,
            pulling(lambda deliver: bus.calls.queue("p", 4, deliver)) as take,
        ):
            for _ in range(2):
                await bus.js.api(f"CONSUMER.LEADER.STEPDOWN.{bus.subjects.stream('call')}.p")
                for _ in range(10):
                    seq = await bus.js.store(bus.subjects.queue("p"), b"x")
                    while (delivery := await take()).seq != seq:
                        await delivery.ack()
                    await delivery.ack()
    assert not [message for message in caplog.messages if "Cannot pull" in message]
