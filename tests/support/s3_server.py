"""A real S3 server of our own, SeaweedFS, behind a relay that counts requests and can cut them off."""

import contextlib
import json
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import uuid
from pathlib import Path

from .redis_server import lasting_ports
from .world import ROOT, accepts, program, require, wait_for

KEY_ID, KEY, READER_ID = "test-key-id", "test-secret-of-the-store", "reader-key-id"
BUCKET = "bucket"
_REQUEST = re.compile(rb"(?:GET|HEAD|PUT|POST|DELETE) /\S* HTTP/1\.1\r\n")


class Relay:
    """`mode` is "open", "refusing", "deaf" or "deaf once". A deaf one passes requests on, and loses their answers."""

    def __init__(self, target):
        self.target, self.mode, self.requests = target, "open", 0
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", self.target)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(
                target=self._copy, args=(server, client, ("refusing", "deaf", "deaf once")), daemon=True
            ).start()
            self._copy(client, server, ("refusing",))

    def _copy(self, source, target, cut_in):
        with contextlib.suppress(OSError):
            while (data := source.recv(2**20)) and self.mode not in cut_in:
                self.requests += bool(_REQUEST.match(data))
                target.sendall(data)
            if data and self.mode == "deaf once":
                self.mode = "open"
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


class S3Server:
    def __init__(self):
        program("curl")
        weed = require(shutil.which("weed") or shutil.which(ROOT / ".venv-seaweedfs/bin/weed"), "SeaweedFS's weed")
        # It is outside the tests' TMPDIR, because the server outlives each test.
        self._folder = Path(tempfile.mkdtemp(prefix="s3-", dir="/tmp"))
        identities = [
            {"name": name, "credentials": [{"accessKey": name, "secretKey": KEY}], "actions": actions}
            for name, actions in ((KEY_ID, ["Admin", "Read", "Write", "List"]), (READER_ID, ["Read", "List"]))
        ]
        (self._folder / "s3.json").write_text(json.dumps({"identities": identities}))
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        ports = self._ports = dict(zip(names, lasting_ports(len(names)), strict=True))
        self._port = ports["s3.port"]
        options = ports | {"dir": self._folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.port.iceberg": 0}
        options |= {"s3.config": self._folder / "s3.json", "master.telemetry": "false", "volume.max": 100}
        options |= {"master.volumeSizeLimitMB": 1000, "master.raftHashicorp": "true", "master.electionTimeout": "1s"}
        options |= {f"{part}.localSocket": self._folder / f"{part}.sock" for part in ("filer", "s3")}
        self._argv = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        self.relay = Relay(self._port)
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.relay.port}",
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": KEY,
        }
        self.start()
        wait_for(self.takes_writes, "the S3 server")

    def start(self):
        with (self._folder / "log").open("ab") as log:
            self.process = subprocess.Popen(self._argv, cwd=self._folder, env={}, stdout=log, stderr=log)

    def takes_writes(self):
        assert self.process.poll() is None, (self._folder / "log").read_text()[-2000:]
        return (
            accepts(self._port) and self._curl("PUT", "") in ("200", "409") and self._curl("PUT", "/up", "x") == "200"
        )

    def _curl(self, method, key, data=""):
        sign = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{KEY_ID}:{KEY}"]
        argv = [
            "curl",
            "-s",
            "--max-time",
            "2",
            "--noproxy",
            "*",
            "-o",
            "/dev/null",
            "-w",
            "%{http_code}",
            "-X",
            method,
            *sign,
        ]
        argv += ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--data-binary", data]
        return subprocess.run(
            [*argv, f"http://127.0.0.1:{self._port}/{BUCKET}{key}"], capture_output=True, text=True
        ).stdout

    def client(self, url):
        """A client for what is under the URL, which goes around the relay."""
        from obstore.store import S3Store

        settings = {"endpoint": f"http://127.0.0.1:{self._port}", "access_key_id": KEY_ID, "secret_access_key": KEY}
        return S3Store.from_url(url, config=settings, client_options={"allow_http": True})

    def new_folder(self):
        return f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}"

    def names(self, url):
        return sorted(it["path"] for it in self.client(url).list().collect())

    def read(self, url, name):
        return bytes(self.client(url).get(name).bytes())

    def traces(self, url):
        """A finished run's traces by rollout id. It fails if the file has a rollout twice."""
        lines = [json.loads(line) for line in self.read(url, "traces.jsonl").splitlines()]
        by_id = {trace["rollout"]["id"]: trace for trace in lines}
        assert len(by_id) == len(lines)
        return by_id

    def kill(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()

    def close(self):
        self.relay.close()
        self.kill()
        shutil.rmtree(self._folder)
        for port in self._ports.values():
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()
