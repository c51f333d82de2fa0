"""Modal's API and its command router, served from the protocol files in its SDK. Any other call is unimplemented."""

import asyncio
import base64
import hashlib
import json
import re
import shutil
import socket
import uuid

from grpclib import GRPCError, Status
from grpclib.const import Cardinality, Handler
from grpclib.server import Server
from modal_proto import api_pb2 as api
from modal_proto import task_command_router_pb2 as router

from .machines import NoRoom, StandIn

JWT = ".".join(base64.urlsafe_b64encode(json.dumps(it).encode()).decode() for it in ({}, {"exp": 2**32}, ""))
REASONS = {"removed": "USER_TERMINATED", "exited": "EXITED", "memory": "MEMORY_LIMIT", "lost": "PREEMPTED"}


def _found(table, name):
    if name not in table:
        raise GRPCError(Status.NOT_FOUND, f"{name} not found")
    return table[name]


def _allows_all(policy):
    return all(
        route.any.redirect.WhichOneof(route.any.redirect.DESCRIPTOR.oneofs[0].name) != "block"
        for route in policy.routes
    )


class Modal(StandIn):
    key = "as-dummy-secret-for-the-stand-in"
    wrong_key = {"MODAL_TOKEN_SECRET": "as-dummy-secret-that-is-wrong"}

    def start(self):
        self._files, self._mounts, self._images, self._tags = {}, {}, {}, {}
        (self.folder / "snapshots").mkdir()
        super().start()
        self._access = {"jwt": JWT, "url": f"http://127.0.0.1:{self.wire.port}"}
        self.env = {"MODAL_SERVER_URL": self._access["url"], "MODAL_TOKEN_ID": "ak-dummy-id"}
        self.env |= {"MODAL_TOKEN_SECRET": self.key, "MODAL_CONFIG_PATH": str(self.folder / "home/.modal.toml")}

    async def serve(self):
        listener, server = socket.create_server(("127.0.0.1", 0), backlog=1024), Server([self])
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await server.start(sock=listener, backlog=1024)
        self.stack.callback(self._loop.call_soon_threadsafe, server.close)
        return listener.getsockname()[1]

    def __mapping__(self):
        handlers = {}
        for service in (*api.DESCRIPTOR.services_by_name.values(), *router.DESCRIPTOR.services_by_name.values()):
            # Boxes with GPUs use the older calls, which have no V2 in their names.
            for method in (it for it in service.methods if hasattr(self, it.name.removesuffix("V2"))):
                kind = Cardinality.UNARY_STREAM if method.server_streaming else Cardinality.UNARY_UNARY
                types = method.input_type._concrete_class, method.output_type._concrete_class
                handlers[f"/{service.full_name}/{method.name}"] = Handler(self._handler(method, types[1]), kind, *types)
        return handlers

    def _handler(self, method, answer):
        async def handle(stream):
            given = stream.metadata.get("x-modal-token-secret") or stream.metadata.get("authorization")
            if given != (self.key if method.containing_service.file is api.DESCRIPTOR else f"Bearer {JWT}"):
                raise GRPCError(Status.UNAUTHENTICATED, "Token validation failed")
            result = getattr(self, method.name.removesuffix("V2"))(await stream.recv_message())
            if method.server_streaming:
                async for fields in result:
                    await stream.send_message(answer(**fields))
            else:
                await stream.send_message(answer(**await asyncio.shield(self.in_background(result)) or {}))

        return handle

    async def AppGetOrCreate(self, request):
        return {"app_id": "ap-1", "handle_metadata": {"app_id": "ap-1", "description": request.app_name}}

    async def EnvironmentGetOrCreate(self, _):
        return {"environment_id": "en-1", "metadata": {"settings": {"image_builder_version": "2025.06"}}}

    async def AuthTokenGet(self, _):
        return {"token": JWT}

    async def MountBatchedCheckExistence(self, request):
        return {"missing_sha256_hex_hashes": set(request.sha256_hex_hashes) - self._files.keys()}

    async def MountPutFile(self, request):
        if request.HasField("data"):
            self._files[hashlib.sha256(request.data).hexdigest()] = request.data
        return {"exists": request.sha256_hex in self._files}

    async def MountGetOrCreate(self, request):
        name = f"mo-{hashlib.sha256(str(request.files).encode()).hexdigest()[:22]}"
        self._mounts[name] = request.files
        return {"mount_id": name}

    async def ImageGetOrCreate(self, request):
        image = request.image
        name = f"im-{hashlib.sha256(image.SerializeToString(deterministic=True)).hexdigest()[:22]}"
        if name not in self._images:
            self._images[name] = self.in_background(self._build(name, image))
        return {"image_id": name}

    async def _build(self, name, image):
        files = [(it.filename, it.data, 0o644) for it in image.context_files]
        mounted = self._mounts[image.context_mount_id] if image.context_mount_id else ()
        files += [(it.filename, self._files[it.sha256_hex], it.mode) for it in mounted]
        text = "\n".join(image.dockerfile_commands)
        for base in image.base_images:
            text = re.sub(rf"(?m)^FROM {base.docker_tag}$", f"FROM {base.image_id}", text)
        for path, data, mode in [*files, ("Dockerfile", text.encode(), 0o644)]:
            (file := self.folder / name / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
            file.chmod(mode)
        return await self.build(name, str(self.folder / name))

    async def ImageJoinStreaming(self, request):
        error = await asyncio.shield(_found(self._images, request.image_id))
        status = "GENERIC_STATUS_FAILURE" if error else "GENERIC_STATUS_SUCCESS"
        yield {"result": {"status": status, "exception": error or ""}, "eof": True}

    async def ImageFromId(self, request):
        _found(self._images, request.image_id)
        return {"image_id": request.image_id}

    async def ImageGetByTag(self, request):
        return {"image_id": _found(self._tags, request.tag)}

    async def ImagePublish(self, request):
        self._tags[request.tag] = request.image_id
        return {"image_id": request.image_id}

    async def SandboxCreate(self, request):
        asked, is_old = request.definition, isinstance(request, api.SandboxCreateRequest)
        if not self.has_credit:
            raise GRPCError(Status.RESOURCE_EXHAUSTED, "Workspace billing cycle spend limit reached")
        if not 10 <= asked.timeout_secs <= 86400:
            raise GRPCError(Status.INVALID_ARGUMENT, "Timeout must be between 10 and 86400 seconds")
        try:
            box = self.admit(f"sb-{uuid.uuid4().hex[: 22 if is_old else 26]}", request)
        except NoRoom:
            raise GRPCError(Status.RESOURCE_EXHAUSTED, "Concurrent sandbox limit reached") from None
        connected = not asked.block_network and asked.network_access.network_access_type != api.NetworkAccess.BLOCKED
        box.is_blocked, memory = not connected, asked.resources.memory_mb_max or 2048
        connected &= _allows_all(asked.outbound_policy)
        binds = [f"{self.folder}/snapshots:/.snapshots:ro"]
        box.booting = self.in_background(
            self.boot(box, asked.image_id, asked.entrypoint_args, memory, connected, binds)
        )
        if self.loses_answer():
            raise GRPCError(Status.DATA_LOSS, "The proxy gave up")
        access = {} if is_old else {"task_id": box.id, "command_router_access": self._access}
        return {"sandbox_id": box.id, "metadata": {"app_id": request.app_id}} | access

    async def SandboxGetTaskId(self, request):
        return {"task_id": request.sandbox_id}

    async def SandboxGetCommandRouterAccess(self, _):
        return self._access

    TaskGetCommandRouterAccess = SandboxGetCommandRouterAccess

    async def SandboxGetStatus(self, request):
        if ended := _found(self.machines, request.sandbox_id).ended:
            reason = {"termination_reason": f"TERMINATION_REASON_{REASONS[ended]}"}
            return {"status": {"state": "STATE_TERMINATED", "termination_reason_str": REASONS[ended]} | reason}
        return {"status": {"state": "STATE_READY", "is_running": True}}

    async def SandboxListPage(self, request):
        found = [name for name in self.boxes() if all(it in self.machines[name].request.tags for it in request.tags)]
        # The pages are short, so that every test of a listing turns some.
        end = int(request.page_token or 0) + 2
        page = [{"sandbox": {"id": name}} for name in found[end - 2 : end]]
        return {"sandboxes": page, "next_page_token": str(end) if end < len(found) else ""}

    async def SandboxTagsGet(self, request):
        return {"tags": _found(self.machines, request.sandbox_id).request.tags}

    async def SandboxTerminate(self, request):
        await self.end(_found(self.machines, request.sandbox_id), "removed")

    async def SandboxSetOutboundPolicy(self, request):
        if (box := await self._running(request.sandbox_id)).is_blocked:
            raise GRPCError(Status.INVALID_ARGUMENT, "The sandbox was created with block_network")
        await self.connect(box, _allows_all(request.outbound_policy))

    async def _running(self, name):
        await asyncio.wait([(box := _found(self.machines, name)).booting])
        if box.ended:
            raise GRPCError(Status.NOT_FOUND, "The sandbox has already shut down")
        return box

    async def TaskExecStart(self, request):
        self.execute(await self._running(request.task_id), request.exec_id, request.command_args)

    async def TaskExecStdinWrite(self, request):
        running = _found((await self._running(request.task_id)).programs, request.exec_id)
        await running.started.wait()
        if request.offset > running.input_bytes:
            raise GRPCError(Status.FAILED_PRECONDITION, "The offset is past the end of the input")
        await running.write(request.data[running.input_bytes - request.offset :])

    async def TaskExecStdioRead(self, request):
        running, skip = _found((await self._running(request.task_id)).programs, request.exec_id), request.offset
        wanted = 1 if request.file_descriptor == router.TASK_EXEC_STDIO_FILE_DESCRIPTOR_STDOUT else 2
        async for _, descriptor, data in running.follow():
            if descriptor == wanted:
                if data[skip:]:
                    yield {"data": data[skip:]}
                skip = max(0, skip - len(data))

    async def TaskSnapshotDirectory(self, request):
        box, name = await self._running(request.task_id), f"im-{uuid.uuid4().hex[:22]}"
        source = f"/proc/{box.pid}/root{request.path.decode()}"
        await asyncio.to_thread(shutil.copytree, source, self.folder / "snapshots" / name, symlinks=True)
        return {"image_id": name}

    async def TaskMountDirectory(self, request):
        box, script = await self._running(request.task_id), 'mkdir -p "$1" && mount --bind "/.snapshots/$0" "$1"'
        await self.as_its_host(box, "/bin/sh", "-c", script, request.image_id, request.path.decode())
