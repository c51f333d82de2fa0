"""The shell scripts that run in a remote box before, and beside, the supervisor. They need only a POSIX `sh`."""

import asyncio
import shlex
from pathlib import Path

from ...failures import BoxError, Unsupported
from ...host.process import Tail
from ...supervisor.records import PID_FILE
from ..kit.contents import FOLDER, MOUNT
from .provider import Stream

UNCLAIMED_SECONDS = 1800
UPLOAD_BYTES = 2**20
SILENT_SECONDS = 180
_SEND, _READY, _LACKS = "rollstream: send", "rollstream: ready", "rollstream: the image lacks"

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
    """A stream has only stdout, so errors go there too."""
    return ["/bin/sh", "-c", f"exec 2>&1; {script}"]


def attach_command(supervisor: list[str], name: str, may_start: bool) -> list[str]:
    return in_shell(f"exec {shlex.join([*supervisor, name, 'start' if may_start else 'attach'])}")


def unpack_command(size: int, name: str) -> list[str]:
    """Unpack a kit from stdin, unless it is there already. Boxes that share the folder may do this together."""
    draft = f"{MOUNT}/{name}"
    return in_shell(f"""[ -d {FOLDER} ] && echo {_READY} && exit
for it in head gzip tar mkdir mv sleep; do command -v $it >/dev/null || {{ echo {_LACKS} $it; exit 1; }}; done
mkdir -p {draft} || exit; echo {_SEND}
head -c {size} | gzip -d | tar -xf - -C {draft} && {{ [ -d {FOLDER} ] || mv {draft} {FOLDER}; }}
rm -rf {draft}; [ -d {FOLDER} ] && echo {_READY}""")


async def upload(stream: Stream, archive: Path) -> None:
    """Send the kit to a running `unpack_command`. If the stream drops, its own exception is raised."""
    output = Tail(2000)
    if await _hears(stream, output, _SEND, _READY) == _SEND:
        with archive.open("rb") as file:
            while data := file.read(UPLOAD_BYTES):
                async with asyncio.timeout(SILENT_SECONDS):
                    await stream.write(data)
        await _hears(stream, output, _READY)


async def _hears(stream: Stream, output: Tail, *expected: str) -> str:
    while not (heard := [words for words in expected if words in str(output)]):
        async with asyncio.timeout(SILENT_SECONDS):
            data = await stream.read()
        said = str(output).replace(_SEND, "").strip()
        if not data and _LACKS in said:
            raise Unsupported(f"the image lacks `{said.split()[-1]}`, which unpacks the agent; add it to the image")
        if not data:
            raise BoxError(f"the box could not unpack the agent in {MOUNT}: {said or 'it gave no reason'}")
        output(data)
    return heard[0]
