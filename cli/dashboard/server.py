"""`rollstream dashboard`"""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable
from pathlib import Path

from aiohttp import web

from ...configs.errors import UsageError
from ...pipeline.files.base import Location
from ...pipeline.files.opening import open_files
from ...pipeline.redis.store import RedisAway, open_store
from ..exits import Exit
from ..logs import set_up_logging
from ..terminal import say, show
from .catalog import Catalog, NoSuchRun
from .comparison_pages import ComparisonPages
from .rendering import render
from .rollout_pages import RolloutPages
from .run_pages import RunPages
from .search_pages import SearchPages

HEADERS = {
    # A second defence after escaping: only our own script file may run, and nothing loads from another origin.
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
PAGES = (RunPages, RolloutPages, SearchPages, ComparisonPages)
LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")


@web.middleware
async def _guard(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    # Prevent DNS rebinding: any web page could point its own host name at 127.0.0.1 and then read the dashboard.
    if request.url.host not in LOOPBACK_NAMES:
        return web.Response(status=403, text="Open the dashboard as 127.0.0.1 or localhost.", headers=HEADERS)
    try:
        response = await handler(request)
    except web.HTTPNotFound:
        response = render("problem.html", status=404, problem="There is no such page.")
    except (UsageError, OSError) as problem:
        may_pass = isinstance(problem, NoSuchRun | RedisAway)
        status = 503 if isinstance(problem, RedisAway) else 404
        response = render("problem.html", status=status, problem=str(problem), live=may_pass)
    response.headers.update(HEADERS)
    return response


def dashboard(folder: Location, url: str | None, port: int, host: str = "127.0.0.1") -> int:
    async def serve() -> None:
        stopped = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopped.set)
        async with contextlib.aclosing(Catalog(root, open_store(url) if url else None)) as catalog:
            drop_last_slash = web.normalize_path_middleware(append_slash=False, remove_slash=True, merge_slashes=False)
            app = web.Application(middlewares=[_guard, drop_last_slash])
            for pages in PAGES:
                app.add_routes(pages(catalog).routes())
            app.router.add_static("/static", Path(__file__).with_name("static"))
            runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
            await runner.setup()
            try:
                await _listen(runner, host, port)
                await stopped.wait()
            finally:
                await runner.cleanup()

    set_up_logging()
    if not (root := open_files(folder)).exists():
        say(f"Note: there is no folder {folder} yet. New runs will appear; to see runs elsewhere, pass their folder.")
    asyncio.run(serve())
    return Exit.OK


async def _listen(runner: web.AppRunner, host: str, port: int) -> None:
    try:
        await web.TCPSite(runner, host, port).start()
    except OSError:
        raise UsageError(f"cannot listen on port {port} of {host}, which may be in use; pass another --port") from None
    show(f"Dashboard: http://127.0.0.1:{runner.addresses[0][1]}/")
