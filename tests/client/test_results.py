import pytest

import planbus


async def test_a_wait_that_times_out_says_where_to_look(nats):
    async with planbus.connect() as client:
        run = await client.submit("anything", run_id="unrouted")
        with pytest.raises(TimeoutError, match=r'"unrouted" has not ended within 0\.05 s.*planbus explain'):
            await run.result(timeout=0.05)
