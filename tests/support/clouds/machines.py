"""The boxes of the stand-ins for Prime and Modal: containers on a Docker engine of their own."""

import asyncio
import contextlib
import json
import subprocess
from dataclasses import dataclass, field

import aiohttp

from ..engines import OwnEngine
from ..images import BASE, base_archive
from ..world import program
from .cloud import IMAGE, Cloud


class NoRoom(Exception):
    pass


@dataclass
class Machine:
    id: str
    request: object
    pid: int = 0
    is_connected: bool = False
    ended: str | None = None
    """Why it has ended: "removed", "exited", "memory" or "lost"."""
    programs: dict = field(default_factory=dict)


class Program:
    """It outlives its client. Its output is kept, as (descriptor, bytes), for one that connects again."""

    def __init__(self):
        self.output, self.status, self.input_bytes = [], None, 0
        self.started, self._changed = asyncio.Event(), asyncio.Event()

    async def write(self, data):
        await self.started.wait()
        self.input_bytes += len(data)
        self.stdin.write(data)
        with contextlib.suppress(OSError):
            await self.stdin.drain()

    def notify(self):
        self._changed.set()
        self._changed = asyncio.Event()

    async def follow(self, position=0):
        while position < len(self.output) or self.status is None:
            if position < len(self.output):
                position += 1
                yield position, *self.output[position - 1]
            else:
                await self._changed.wait()


class StandIn(Cloud):
    """`has_credit` can be turned off. `loses_answers` is how many of the next creations happen, but report an error."""

    def start(self):
        self.engine = self.stack.enter_context(OwnEngine("docker"))
        self.enter = self.engine.enter
        # Prime's SDK starts every program with /bin/bash.
        self.engine("import", "-", f"{BASE}:plain", input=base_archive())
        dockerfile = f"""FROM {BASE}:plain\nRUN printf '#!/bin/sh\\nexec sh "$@"\\n' > /bin/bash; chmod +x /bin/bash"""
        self.engine("build", "--tag", IMAGE, "--tag", BASE, "-", input=dockerfile.encode())
        self._socket = self.engine.env["DOCKER_HOST"].removeprefix("unix://")
        self.machines, self._tasks = {}, set()
        self.quota, self.has_credit, self.loses_answers, self.refused = None, True, 0, 0
        self._docker = self.call(self._open_docker())
        self.stack.callback(lambda: self.call(self._docker.close()))
        self.open_wire(self.call(self.serve()))

    async def _open_docker(self):
        connector = aiohttp.UnixConnector(self._socket, limit=0)
        return aiohttp.ClientSession("http://docker", connector=connector, timeout=aiohttp.ClientTimeout())

    def boxes(self):
        return [box.id for box in list(self.machines.values()) if not box.ended]

    def destroy(self, box):
        self.call(self.end(self.machines[box], "lost"))

    def set_quota(self, boxes):
        self.quota = boxes

    def reset(self):
        super().reset()
        self.has_credit, self.loses_answers, self.refused = True, 0, 0
        self.machines.clear()

    def in_background(self, coroutine):
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)
        return task

    async def docker(self, method, path, body=None):
        async with self._docker.request(method, path, json=body) as answer:
            text = await answer.text()
        if answer.status >= 400:
            raise OSError(text)
        return json.loads(text) if text else None

    async def build(self, tag, *arguments, **options):
        """Return the error, if it fails."""
        done = await asyncio.to_thread(self.engine.run, "build", "--force-rm", "--tag", tag, *arguments, **options)
        return (done.stdout + done.stderr).decode() if done.returncode else None

    def admit(self, name, request):
        if self.quota is not None and len(self.boxes()) >= self.quota:
            self.refused += 1
            raise NoRoom
        self.machines[name] = Machine(name, request)
        return self.machines[name]

    def loses_answer(self):
        self.loses_answers -= (loses := self.loses_answers > 0)
        return loses

    async def boot(self, box, image, argv, memory_mb, connected, binds=()):
        """Programs run as root, whatever the image says. Raises OSError."""
        host = {"NetworkMode": "bridge" if connected else "none", "Binds": list(binds), "PidsLimit": 512}
        host |= dict.fromkeys(("Memory", "MemorySwap"), int(memory_mb * 2**20))
        body = {"Image": image, "Entrypoint": list(argv), "User": "0", "HostConfig": host}
        try:
            await self.docker("POST", f"/containers/create?name={box.id}", body)
            await self.docker("POST", f"/containers/{box.id}/start")
            box.pid = (await self.docker("GET", f"/containers/{box.id}/json"))["State"]["Pid"]
        finally:
            box.is_connected = connected
            if box.ended or not box.pid:
                await self.end(box, "exited")
        self.in_background(self._end_with_its_program(box))

    async def _end_with_its_program(self, box):
        with contextlib.suppress(OSError, aiohttp.ClientError):
            await self.docker("POST", f"/containers/{box.id}/wait")
            state = (await self.docker("GET", f"/containers/{box.id}/json"))["State"]
            await self.end(box, "memory" if state["OOMKilled"] and state["ExitCode"] else "exited")

    async def end(self, box, why):
        box.ended = box.ended or why
        with contextlib.suppress(OSError):
            await asyncio.shield(self.in_background(self.docker("DELETE", f"/containers/{box.id}?force=1")))
        box.programs.clear()

    async def connect(self, box, connected):
        if connected != box.is_connected:
            old, new = ("none", "bridge") if connected else ("bridge", "none")
            await self.docker("POST", f"/networks/{old}/disconnect", {"Container": box.id})
            await self.docker("POST", f"/networks/{new}/connect", {"Container": box.id})
            box.is_connected = connected

    async def as_its_host(self, box, *argv):
        """Run a program among the box's mounts, with the privileges that the box lacks."""
        await asyncio.to_thread(subprocess.check_call, [program("nsenter"), "--mount", f"--target={box.pid}", *argv])

    def execute(self, box, name, argv):
        """A name that was used before gives the same program, so that a request can be sent twice."""
        if name not in box.programs:
            box.programs[name] = Program()
            self.in_background(self._run(box.programs[name], box, list(argv)))
        return box.programs[name]

    async def _run(self, running, box, argv):
        status = 137
        reader, running.stdin = await asyncio.open_unix_connection(self._socket)
        with contextlib.closing(running.stdin), contextlib.suppress(OSError, EOFError):
            attached = dict.fromkeys(("AttachStdin", "AttachStdout", "AttachStderr"), True)
            made = (await self.docker("POST", f"/containers/{box.id}/exec", attached | {"Cmd": argv}))["Id"]
            headers = "Host: docker\r\nUpgrade: tcp\r\nConnection: Upgrade\r\nContent-Type: application/json"
            running.stdin.write(
                f"POST /exec/{made}/start HTTP/1.1\r\n{headers}\r\nContent-Length: 2\r\n\r\n{{}}".encode()
            )
            await reader.readuntil(b"\r\n\r\n")
            running.started.set()
            with contextlib.suppress(OSError, EOFError):
                while header := await reader.readexactly(8):
                    running.output.append((header[0], await reader.readexactly(int.from_bytes(header[4:]))))
                    running.notify()
            status = (await self.docker("GET", f"/exec/{made}/json"))["ExitCode"] or 0
        running.status = status
        running.started.set()
        running.notify()
