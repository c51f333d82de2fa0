"""A real cluster of one node, in network and mount namespaces of its own. Workers use it as `deploy/` lets them."""

import concurrent.futures
import contextlib
import ctypes
import hashlib
import io
import json
import os
import shutil
import socket
import subprocess
import tarfile
import threading

from ..engines import HOST_ADDRESS, PATH
from ..images import base_archive
from ..world import ROOT, program, require, wait_for
from .cloud import IMAGE, Cloud

PROGRAMS = ROOT / ".venv-kubernetes"
NAMESPACE = "rollstream-boxes"
SERVICE_ADDRESS = "10.96.0.1"
# It is process 1 of the cluster, and exits when its input closes, so also when the tests are killed.
NODE = f"""
mount --make-rprivate /
for it in /run /var/lib /var/log; do mount -t tmpfs node $it; done
# The kubelet changes these settings of the kernel, so it gets files in their place.
for it in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_maxkeys \\
        kernel/keys/root_maxbytes; do
    echo 0 > /run/${{it##*/}}; mount --bind /run/${{it##*/}} /proc/sys/$it
done
mount --make-rshared /
ip link set lo up; ip address add {HOST_ADDRESS}/32 dev lo; ip address add {SERVICE_ADDRESS}/32 dev lo
start() {{ ("$@" || echo "$1" >>crashed) >$1.log 2>&1 </dev/null & }}
start etcd --data-dir /run/etcd
start containerd --config containerd.toml
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir . --secure-port 443 --token-auth-file tokens \\
    --advertise-address {HOST_ADDRESS} --service-cluster-ip-range 10.96.0.0/24 --authorization-mode RBAC \\
    --service-account-issuer test --service-account-key-file key --service-account-signing-key-file key \\
    --kubelet-preferred-address-types InternalIP
until kubectl get --raw /readyz >/dev/null 2>&1; do sleep 0.3; done
ctr --namespace k8s.io images import image.tar >ctr.log
start kube-controller-manager --kubeconfig admin --leader-elect=false --secure-port 0 \\
    --controllers resourcequota,serviceaccount,persistentvolume-binder,pvc-protection
start kube-scheduler --kubeconfig admin --leader-elect=false --secure-port 0
start kubelet --kubeconfig admin --config kubelet.json --hostname-override node --node-ip {HOST_ADDRESS} \\
    --root-dir "$PWD/kubelet"
read -r _
"""


def _kubeconfig(port, token):
    cluster = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    context = {"cluster": "test", "user": "test", "namespace": NAMESPACE}
    tables = {"cluster": cluster, "user": {"token": token}, "context": context}
    return json.dumps(
        {f"{key}s": [{"name": "test", key: it}] for key, it in tables.items()} | {"current-context": "test"}
    )


def _image_archive(images):
    """In the format of `docker save`. `images` has each name's settings."""
    layer, files, manifest = base_archive(), {}, []
    for number, (name, settings) in enumerate(images.items()):
        layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
        image = {"os": "linux", "architecture": "amd64", "config": settings, "rootfs": layers}
        files[f"{number}.json"] = json.dumps(image).encode()
        manifest.append({"Config": f"{number}.json", "RepoTags": [name], "Layers": ["layer.tar"]})
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name, data in (files | {"layer.tar": layer, "manifest.json": json.dumps(manifest).encode()}).items():
            (member := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return archive.getvalue()


class Kubernetes(Cloud):
    """conda-forge has no network plugin that enforces policies. `enforcing` does that, with iptables."""

    def start(self):
        require(os.getuid() == 0, "root, to start a cluster")
        require(PROGRAMS.exists() and shutil.which("containerd", path=PATH), "Kubernetes, as .ci/run installs it")
        self._write_settings()
        self._env = {"PATH": f"{PROGRAMS}/bin:{PATH}", "KUBECONFIG": "admin", "HOME": str(self.folder)}
        namespaces = [program("unshare"), "--net", "--mount", "--pid", "--fork", "--mount-proc"]
        node = subprocess.Popen(
            ["setsid", "--fork", "sh", "-c", 'echo $$; exec "$@"', "-", *namespaces, "sh", "-ec", NODE],
            **{"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": self._env, "cwd": self.folder},
        )
        node.wait()
        network = f"/proc/{int(node.stdout.readline())}/ns/net"
        self.stack.callback(node.communicate)
        self.enter = [program("nsenter"), f"--net={network}"]
        try:
            wait_for(lambda: (self.folder / "kubelet.log").exists(), "the API server")
            self.applied = self.kubectl("apply", "--warnings-as-errors", "-k", ROOT / "deploy/kubernetes")
            # Nothing here removes the taint that a new node has.
            wait_for(lambda: " Ready" in self.kubectl("get", "nodes"), "the node")
            self.kubectl("taint", "node", "node", "node.kubernetes.io/not-ready-")
        except AssertionError as error:
            for log in self.folder.glob("*.log"):
                error.add_note(f"{log.name}: {log.read_text()[-1500:]}")
            raise
        inside = self.stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        with open(network) as file:  # noqa: PTH123
            assert inside.submit(ctypes.CDLL(None).setns, file.fileno(), 0).result() == 0
        self.open_wire(443, lambda: inside.submit(socket.socket).result())
        self.key = self.kubectl("create", "token", "session", "--namespace=rollstream", "--duration=24h").strip()
        for name, token in (("worker", self.key), ("stranger", "a-dummy-token-that-is-wrong")):
            (self.folder / name).write_text(_kubeconfig(self.wire.port, token))
        self.env, self.wrong_key = ({"KUBECONFIG": str(self.folder / name)} for name in ("worker", "stranger"))
        # Without `enforcing`, a box that must have no network is refused.
        self.runtime["network"], self._has_quota = True, False

    def _write_settings(self):
        folder, pause = self.folder, "localhost/pause:1"
        kubelet = {
            **{"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "failSwapOn": False},
            **{"cgroupsPerQOS": False, "enforceNodeAllocatable": [], "resolvConf": "", "oomScoreAdj": 0},
            **{"evictionHard": {"nodefs.available": "1Mi"}, "imageGCHighThresholdPercent": 100, "podPidsLimit": 512},
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            # The kubelet may try to resize a pod that was just deleted. With no cgroup for each pod, that crashes it.
            "featureGates": {"InPlacePodVerticalScaling": False},
        }
        bridge = {"type": "bridge", "isDefaultGateway": True, "ipam": {"type": "host-local", "subnet": "10.88.0.0/22"}}
        files = {
            "admin": _kubeconfig(443, "admin"),
            "tokens": "admin,admin,admin,system:masters\n",
            "kubelet.json": json.dumps(kubelet),
            "cni/pods.conflist": json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}),
            "containerd.toml": f"""version = 2
                root = "{folder}/containerd"
                [plugins."io.containerd.grpc.v1.cri"]
                sandbox_image = "{pause}"
                restrict_oom_score_adj = true
                cni = {{ bin_dir = "{PROGRAMS}/lib/cni", conf_dir = "{folder}/cni" }}""",
        }
        (folder / "cni").mkdir()
        for name, text in files.items():
            (folder / name).write_text(text)
        images = {IMAGE: {}, f"{IMAGE}-guest": {"User": "guest", "WorkingDir": "/app"}}
        images[pause] = {"Entrypoint": ["/bin/sh", "-c", "trap exit TERM; sleep 999999 & wait"]}
        (folder / "image.tar").write_bytes(_image_archive(images))
        subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)

    def on_node(self, *argv, **options):
        options |= {"env": self._env, "cwd": self.folder, "capture_output": True, "text": True}
        done = subprocess.run([*self.enter, *argv], check=False, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def check(self):
        for crashed in self.folder.glob("crashed"):
            name = crashed.read_text().split()[0]
            raise AssertionError(f"{name} crashed: {(self.folder / f'{name}.log').read_text()[-3000:]}")

    def kubectl(self, *args, **options):
        return self.on_node("kubectl", *args, **options)

    def items(self, kind, group="api/v1"):
        return json.loads(self.kubectl("get", "--raw", f"/{group}/namespaces/{NAMESPACE}/{kind}"))["items"]

    def boxes(self):
        return [pod["metadata"]["name"] for pod in self.items("pods")]

    def destroy(self, box):
        self.kubectl("delete", "pod", box, "--ignore-not-found", "--wait=false")

    def set_quota(self, boxes):
        if self._has_quota:
            self.kubectl("delete", "quota", "few")
        if boxes is not None:
            self.kubectl("create", "quota", "few", f"--hard=pods={boxes}")
        self._has_quota = boxes is not None

    @contextlib.contextmanager
    def enforcing(self):
        """Drop all that a pod sends, if a policy for egress with no rules selects it."""
        policies = [it["spec"] for it in self.items("networkpolicies", "apis/networking.k8s.io/v1")]
        selectors = [it["podSelector"]["matchLabels"] for it in policies if it["policyTypes"] == ["Egress"]]
        stopped = threading.Event()

        def apply(pods):
            closed = [it for it in pods if any(want.items() <= it["metadata"]["labels"].items() for want in selectors)]
            rules = [f"-A INPUT -s {it['status']['podIP']} -j DROP\n" for it in closed if "podIP" in it["status"]]
            self.on_node("iptables-restore", input=f"*filter\n{''.join(rules)}COMMIT\n")

        def keep_applying():
            while not stopped.wait(0.5):
                apply(self.items("pods"))
            apply([])

        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            applying = pool.submit(keep_applying)
            try:
                yield
            finally:
                stopped.set()
                applying.result()
