"""Prime's API and its boxes' command sessions, as the models and protocol files of prime-sandboxes describe them."""

import asyncio
import contextlib
import json
import shutil
import uuid

from aiohttp import web
from prime_sandboxes._proto.command_session import command_session_pb2 as pb
from prime_sandboxes.models import BuildImageRequest, CreateSandboxRequest

from .machines import NoRoom, StandIn

TIME = "2026-01-01T00:00:00Z"
TOKEN = "token-of-the-gateway"


def _error(kind, detail):
    return kind(text=json.dumps({"detail": detail}), content_type="application/json")


def _found(table, name):
    if name not in table:
        raise _error(web.HTTPNotFound, f"{name} not found")
    return table[name]


def _strictly(model, body):
    if unknown := body.keys() - model.model_fields.keys():
        raise _error(web.HTTPUnprocessableEntity, f"unknown fields: {unknown}")
    return model.model_validate(body)


class Prime(StandIn):
    key = "pit-dummy-key-for-the-stand-in"
    wrong_key = {"PRIME_API_KEY": "pit-dummy-key-that-is-wrong"}

    def start(self):
        self._volumes, self._builds, self._by_key, self._inputs = {}, {}, {}, set()
        super().start()
        self._origin = f"http://127.0.0.1:{self.wire.port}"
        self.env = {"PRIME_API_BASE_URL": self._origin, "PRIME_API_KEY": self.key, "PRIME_TEAM_ID": ""}

    async def serve(self):
        app = web.Application(middlewares=[self._authorize], client_max_size=2**27)
        for method, path, handler in (
            ("POST", "sandbox", self._create),
            ("GET", "sandbox", self._list),
            ("POST", "sandbox/status:batchGet", self._statuses),
            ("POST", "sandbox/checkpoints:batchGet", self._checkpoints),
            ("POST", "sandbox/volumes", self._create_volume),
            ("GET", "sandbox/volumes/{name}", self._get_volume),
            ("GET", "sandbox/{box}", self._get),
            ("DELETE", "sandbox/{box}", self._delete),
            ("POST", "sandbox/{box}/auth", self._auth),
            ("*", "sandbox/{box}/egress-policy", self._egress),
            ("POST", "sandbox/{box}/volumes/{name}/publish", self._publish),
            ("GET", "images", self._images),
            ("POST", "images/build", self._initiate_build),
            ("POST", "images/build/{name}/start", self._start_build),
            ("GET", "images/build/{name}", self._get_build),
        ):
            app.router.add_route(method, f"/api/v1/{path}", handler)
        app.router.add_put("/storage/{name}", self._store)
        app.router.add_post("/user/{box}/command_session.CommandSession/{method}", self._session)
        await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=0.1)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        self.stack.callback(lambda: self.call(runner.cleanup()))
        return runner.addresses[0][1]

    @web.middleware
    async def _authorize(self, request, handler):
        expected = {"api": f"Bearer {self.key}", "user": f"Bearer {TOKEN}", "storage": None}
        if request.headers.get("Authorization") != expected[request.path.split("/")[1]]:
            raise _error(web.HTTPUnauthorized, "Unauthorized")
        try:
            answer = await handler(request)
        except ConnectionError:
            raise web.HTTPBadRequest from None
        return web.json_response(answer) if isinstance(answer, dict) else answer

    def _box(self, request):
        return _found(self.machines, request.match_info["box"])

    def _describe(self, box):
        asked, error = box.request, {"memory": "OOM_KILLED", "exited": None if box.pid else "IMAGE_PULL_FAILED"}
        status = "RUNNING" if box.pid else "PENDING"
        if box.ended:
            status = "ERROR" if error.get(box.ended) or box.ended == "lost" else "TERMINATED"
        sizes = {"cpuCores": asked.cpu_cores, "memoryGB": asked.memory_gb, "diskSizeGB": asked.disk_size_gb}
        return sizes | {
            **{"id": box.id, "name": asked.name, "dockerImage": asked.docker_image, "labels": asked.labels},
            **{"diskMountPath": "/", "gpuCount": asked.gpu_count, "timeoutMinutes": asked.timeout_minutes},
            **{"status": status, "errorType": error.get(box.ended), "createdAt": TIME, "updatedAt": TIME},
        }

    async def _create(self, request):
        asked = _strictly(CreateSandboxRequest, {key: it for key, it in (await request.json()).items() if key != "vm"})
        if not self.has_credit:
            raise _error(web.HTTPPaymentRequired, "Insufficient balance")
        if asked.idempotency_key not in self._by_key:
            heads = [_found(self._volumes, volume.name) for volume in asked.volumes or ()]
            try:
                box = self._by_key[asked.idempotency_key] = self.admit(uuid.uuid4().hex, asked)
            except NoRoom:
                # The SDK itself waits out a 429 for 40 s, which would slow the tests.
                raise _error(web.HTTPForbidden, "Concurrent sandbox limit reached") from None
            self.in_background(self._boot(box, heads))
            if self.loses_answer():
                return web.Response(text="<html>The proxy gave up.")
        return self._describe(self._by_key[asked.idempotency_key])

    async def _boot(self, box, heads):
        asked, binds = box.request, []
        for volume, head in zip(asked.volumes or (), heads, strict=True):
            # What a box writes to a volume is its own until it is published.
            own = self.folder / f"{box.id}-{volume.name}"
            if head and not volume.read_only:
                shutil.copytree(head, own, symlinks=True)
            binds.append(f"{head or own}:{volume.mount_path}:ro" if volume.read_only else f"{own}:{volume.mount_path}")
        argv = [asked.start_command.executable, *asked.start_command.args]
        with contextlib.suppress(OSError):
            await self.boot(box, asked.docker_image, argv, asked.memory_gb * 1024, asked.network_allowlist != [], binds)

    async def _list(self, request):
        labels, start = set(request.query.getall("labels", ())), int(request.query.get("cursor", 0))
        found = [box for box in self.machines.values() if labels <= set(box.request.labels)]
        found = [box for box in found if not (box.ended and request.query.get("is_active") == "true")]
        # The pages are short, so that every test of a listing turns some.
        page = {"sandboxes": list(map(self._describe, found[start : start + 2])), "page": 1, "perPage": 2}
        return page | {"hasNext": start + 2 < len(found), "next_cursor": str(start + 2)}

    async def _statuses(self, request):
        boxes = [self._describe(self.machines[name]) for name in (await request.json())["sandbox_ids"]]
        statuses = [{"sandbox_id": it["id"], "status": it["status"], "error_type": it["errorType"]} for it in boxes]
        return {"statuses": statuses, "errors": []}

    async def _get(self, request):
        return self._describe(self._box(request))

    async def _delete(self, request):
        await self.end(self._box(request), "removed")
        return {}

    async def _auth(self, request):
        place = {"gateway_url": self._origin, "user_ns": "user", "job_id": self._box(request).id}
        return place | {"token": TOKEN, "expires_at": "2100-01-01T00:00:00Z"}

    async def _egress(self, request):
        box = self._box(request)
        if request.method == "PUT":
            box.policy = await request.json()
            box.applying = self.in_background(self.connect(box, box.policy["allowlist"] != []))
        applied = box.applying.done()
        return {"policy": box.policy, "generation": 1, "applied_generation": int(applied), "applied": applied}

    async def _create_volume(self, request):
        if (name := (await request.json())["name"]) in self._volumes:
            raise _error(web.HTTPConflict, "A volume with that name exists")
        self._volumes[name] = None
        return {"name": name, "created_at": TIME}

    async def _get_volume(self, request):
        head = _found(self._volumes, name := request.match_info["name"])
        return {"name": name, "created_at": TIME, "head_checkpoint_id": head and "head"}

    def _checkpoint(self, name):
        times = {"created_at": TIME, "updated_at": TIME}
        return {"id": name, "sandbox_id": name, "state": "DURABLE", "depth": 1, "docker_image": ""} | times

    async def _publish(self, request):
        box, name = self._box(request), request.match_info["name"]
        self._volumes[name] = self.folder / f"{box.id}-{name}"
        return self._checkpoint(box.id)

    async def _checkpoints(self, request):
        return {"checkpoints": list(map(self._checkpoint, (await request.json())["checkpoint_ids"])), "errors": []}

    async def _images(self, request):
        found = [it for it in self._builds.values() if request.query.get("search", "") in it["fullImagePath"]]
        rows = [{key: value for key, value in it.items() if key != "context"} for it in found]
        return {"data": rows, "offset": 0, "limit": 100}

    async def _initiate_build(self, request):
        asked, name = _strictly(BuildImageRequest, await request.json()), uuid.uuid4().hex
        path = f"localhost/user/{asked.image_name}:{asked.image_tag}"
        self._builds[name] = {
            **{"id": name, "artifactType": "CONTAINER_IMAGE", "status": "PENDING", "createdAt": TIME},
            **{"imageName": asked.image_name, "imageTag": asked.image_tag, "fullImagePath": path},
        }
        upload = {"upload_url": f"{self._origin}/storage/{name}", "expires_in": 600}
        return {"build_id": name, "fullImagePath": path} | upload

    async def _store(self, request):
        _found(self._builds, request.match_info["name"])["context"] = await request.read()
        return {}

    async def _start_build(self, request):
        async def build(it):
            error = await self.build(it["fullImagePath"], "-", input=it.pop("context"))
            it.update(status="FAILED" if error else "COMPLETED", errorMessage=error)

        self.in_background(build(_found(self._builds, request.match_info["name"])))
        return {}

    async def _get_build(self, request):
        return {key: it for key, it in _found(self._builds, request.match_info["name"]).items() if key != "context"}

    async def _session(self, request):
        """In the Connect protocol, each message of a stream follows a byte of flags and its length."""
        box, method, body = self._box(request), request.match_info["method"], await request.read()
        is_stream = method in ("Start", "Connect")
        asked = getattr(pb, f"{method}Request").FromString(body[5:] if is_stream else body)
        if method == "Start" and not box.ended:
            running = self.execute(box, asked.session_uuid, [asked.command.cmd, *asked.command.args])
        elif method == "Start" or not (running := box.programs.get(asked.session.session_uuid)):
            return web.json_response({"code": "not_found", "message": "no such session"}, status=404)
        if not is_stream:
            if method == "SendInput" and asked.input_uuid not in self._inputs:
                self._inputs.add(asked.input_uuid)
                await asyncio.shield(running.write(asked.input.stdin))
            return web.Response(content_type="application/proto")
        await (stream := web.StreamResponse(headers={"Content-Type": "application/connect+proto"})).prepare(request)

        async def send(**event):
            data = getattr(pb, f"{method}Response")(event=event).SerializeToString()
            await stream.write(b"\0" + len(data).to_bytes(4) + data)

        with contextlib.suppress(ConnectionError):
            await send(start={"pid": 100, "output_replay": True})
            async for sequence, descriptor, data in running.follow(asked.after_sequence):
                await send(data={"sequence": sequence, "stdout" if descriptor == 1 else "stderr": data})
            await send(end={"exit_code": running.status, "exited": True, "output_sequence": len(running.output)})
            await stream.write(b"\2\0\0\0\2{}")
        return stream
