"""A tool that counts in the world, and that can stop between a write and its result to be killed there."""

import os
import time
from pathlib import Path

from planbus import App, SyncContext

app = App()


@app.tool(effect="write", idempotent=True)
def count(name: str, times: int, stall_after: int, ctx: SyncContext) -> list[int]:
    """Gives the value that each of its increments wrote. It stalls on one attempt only."""
    mark = Path(os.environ["LEDGER"], f"stalled-{name}")
    written = []
    for _ in range(times):
        written.append(ctx.world.update("count", lambda n: n + 1, default=0).value)
        if len(written) == stall_after and not mark.is_symlink():
            # A link appears whole, so nobody reads half a process id.
            mark.symlink_to(str(os.getpid()))
            time.sleep(120)
    return written
