"""`rollstream serve-env`"""

import asyncio
import contextlib
import signal

from ..pipeline.trainers.prime_rl import EnvServer
from ..pipeline.training.run import AsyncRun
from .exits import Exit
from .logs import set_up_logging
from .terminal import say


def serve_env(config: str, address: str, url: str | None, fresh: bool) -> int:
    async def serve() -> None:
        with contextlib.closing(EnvServer(address)) as server:
            async with AsyncRun(config, redis=url, fresh=fresh) as run:
                serving = asyncio.create_task(server.serve(run))
                for number in (signal.SIGTERM, signal.SIGINT):
                    asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
                say(f"Serving {run.name} at {server.address}")
                with contextlib.suppress(asyncio.CancelledError):
                    await serving

    set_up_logging()
    asyncio.run(serve())
    return Exit.OK
