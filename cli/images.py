"""`rollstream images`"""

from ..configs.errors import UsageError
from ..workers.failures import BoxError, NotInstalled
from ..workers.runtimes.images import Images, images_of
from .exits import Exit
from .startup import run_with_children
from .terminal import one_line, say, show, table


def images(engine: str | None, remove: bool) -> int:
    engines, problems = dict[str, Images](), []
    for name in [engine] if engine else ["docker", "podman"]:
        try:
            engines[name] = images_of(name)
        except NotInstalled as problem:
            problems.append(str(problem))
    if not engines:
        raise UsageError("\n".join(problems))
    try:
        return run_with_children(_list_or_remove(engines, remove))
    except BoxError as error:
        raise UsageError(str(error)) from None


async def _list_or_remove(engines: dict[str, Images], remove: bool) -> int:
    rows, status = [], Exit.OK
    for engine, known in engines.items():
        for name, (origin, size) in (await known.ours()).items():
            try:
                if remove:
                    await known.remove(name)
                rows.append((engine, name, origin, size))
            except BoxError as error:
                say(f"Kept {name}: {one_line(str(error), 300)}")
                status = Exit.FAILURES
    if rows:
        show(table([("engine", "removed" if remove else "image", "origin", "size"), *rows]))
    elif status == Exit.OK:
        say("rollstream has built or pulled no image that is still on this host.")
    return status
