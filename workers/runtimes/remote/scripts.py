"""The shell scripts that run in a remote box before, and beside, the supervisor. They need only a POSIX `sh`."""

import asyncio
import shlex
from collections.abc import Callable
from pathlib import Path

from ...failures import BoxError, Unsupported
from ...host.process import Tail, within
from ...supervisor.records import PID_FILE
from ..kit.contents import FOLDER, MOUNT
from .provider import Stream

UNCLAIMED_SECONDS = 1800
UPLOAD_BYTES = 2**20
SILENT_SECONDS = 180
_SEND, _READY, _LACKS = "kit: send", "kit: ready", "kit: the image lacks"

# The box's main program. The provider ends the box when it exits, which it does when the relay has, or if no worker
# starts a relay. So a box whose worker has died ends by itself.
MAIN = [
    "/bin/sh",
    "-c",
    f"""trap '' HUP INT QUIT TERM; waited=0
until [ -s {PID_FILE} ]; do [ $waited -lt {UNCLAIMED_SECONDS} ] || exit 0; waited=$((waited + 1)); sleep 1; done
read -r relay < {PID_FILE}; rm -f {PID_FILE}
while kill -0 "$relay" 2>/dev/null; do sleep 5; done""",
]


def in_shell(script: str) -> list[str]:
    """A stream has only stdout, so errors go there too.

    The old stderr is kept open, because containerd closes a program's stdin as soon as either output closes.
    """
    return ["/bin/sh", "-c", f"exec 9>&2 2>&1; {script}"]


def attach_command(supervisor: list[str], name: str, may_start: bool) -> list[str]:
    return in_shell(f"exec {shlex.join([*supervisor, name, 'start' if may_start else 'attach'])}")


def unpack_command(size: int, name: str) -> list[str]:
    """Unpack a kit from stdin, unless it is there already. Boxes that share the folder may do this together.

    After a failure it reads the rest, since a stream that is closed while data arrives can lose the error message.
    """
    draft = f"{MOUNT}/{name}"
    return in_shell(f"""[ -d {FOLDER} ] && echo {_READY} && exit
for it in cat head gzip tar mkdir mv sleep; do command -v $it >/dev/null || {{ echo {_LACKS} $it; exit 1; }}; done
mkdir -p {draft} || exit; echo {_SEND}
head -c {size} | {{ gzip -d | tar -xf - -C {draft} && {{ [ -d {FOLDER} ] || mv {draft} {FOLDER}; }}; cat >/dev/null; }}
rm -rf {draft}; [ -d {FOLDER} ] && echo {_READY}""")


async def upload(stream: Stream, archive: Path) -> None:
    """Send the kit to a running `unpack_command`. If the stream drops, its own exception is raised."""
    output = Tail(2000)
    if await asyncio.wait_for(_hears(stream, output, _SEND, _READY), SILENT_SECONDS) == _SEND:
        # A write fails when the program has exited, and only its output says why.
        hearing = asyncio.create_task(_hears(stream, output, _READY))
        try:
            try:
                await _send(stream, archive, hearing.done)
            except Exception:
                if not await within(1, hearing):
                    raise
            await asyncio.wait_for(hearing, SILENT_SECONDS)
        finally:
            hearing.cancel()
            await asyncio.gather(hearing, return_exceptions=True)


async def _send(stream: Stream, archive: Path, has_ended: Callable[[], bool]) -> None:
    with archive.open("rb") as file:
        while not has_ended() and (data := file.read(UPLOAD_BYTES)):
            await asyncio.wait_for(stream.write(data), SILENT_SECONDS)


async def _hears(stream: Stream, output: Tail, *expected: str) -> str:
    while not (heard := [words for words in expected if words in str(output)]):
        data = await stream.read()
        said = str(output).replace(_SEND, "").strip()
        if not data and _LACKS in said:
            raise Unsupported(f"the image lacks `{said.split()[-1]}`, which unpacks the agent; add it to the image")
        if not data:
            raise BoxError(f"the box could not unpack the agent in {MOUNT}: {said or 'it gave no reason'}")
        output(data)
    return heard[0]
