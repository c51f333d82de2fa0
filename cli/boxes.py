"""`rollstream boxes`"""

import asyncio
from collections.abc import Mapping, Sequence

from ..configs.errors import UsageError
from ..configs.loading import load_source
from ..configs.registry import REMOTE_RUNTIMES
from ..configs.runtime import RemoteConfig, narrow_runtime
from ..workers.failures import Failure
from ..workers.runtimes.remote.account import ACCOUNT_KEYS
from ..workers.runtimes.remote.accounts import Accounts
from .exits import Exit
from .terminal import say, show, table


def boxes(config: str, overrides: Mapping[str, str], only: str | None, remove: bool) -> int:
    try:
        rows = asyncio.run(_list_or_remove(_accounts_of(config, overrides), only, remove))
    except Failure as problem:
        raise UsageError(str(problem)) from None
    if rows:
        show(table([("runtime", "removed" if remove else "box", "run", "worker"), *rows]))
    else:
        say("rollstream has no box there" + (f" for the run {only}." if only else "."))
    return Exit.OK


def _accounts_of(source: str, overrides: Mapping[str, str]) -> list[RemoteConfig]:
    """Return one runtime's config for each account that the source uses."""
    if source in REMOTE_RUNTIMES:
        if overrides:
            raise UsageError(f"--{next(iter(overrides))} overrides a config's key; name a config in place of {source}")
        return [narrow_runtime({"type": source})]
    runtimes = [seat.runtime for seat in load_source(source, overrides)[0].env.seats().values()]
    remote = [narrow_runtime(runtime) for runtime in runtimes if runtime.type in REMOTE_RUNTIMES]
    if not remote:
        raise UsageError(f"{source} has no remote runtime; name another config, or {', '.join(REMOTE_RUNTIMES)}")
    return list({runtime.model_dump_json(include=ACCOUNT_KEYS): runtime for runtime in remote}.values())


async def _list_or_remove(configs: Sequence[RemoteConfig], only: str | None, remove: bool) -> list[tuple[str, ...]]:
    rows = []
    for config in configs:
        async with Accounts().use(config) as account:
            found = [box for box in await account.list() if only in (None, box.run)]
            if remove:
                await account.remove(found)
            rows += [(config.type, box.id, box.run or "-", box.owner) for box in found]
    return rows
