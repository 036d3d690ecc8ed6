"""An event loop on a thread of its own, which no user code can block."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future

from planbus.common.threads import run_loop


def run_on_thread(
    name: str, main: Callable[[], Awaitable[None]], abort: Future[None]
) -> asyncio.Future[None]:
    """Completing `abort` cancels `main`, which is no error. The result is done once the loop has closed."""
    ended: Future[None] = Future()

    async def abortable() -> None:
        this = asyncio.current_task()
        asyncio.wrap_future(abort).add_done_callback(lambda _: this and this.cancel())
        await main()

    def thread() -> None:
        try:
            with contextlib.suppress(asyncio.CancelledError):
                run_loop(abortable())
            ended.set_result(None)
        except BaseException as error:
            ended.set_exception(error)

    threading.Thread(target=thread, name=name, daemon=True).start()
    return asyncio.wrap_future(ended)
