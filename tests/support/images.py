"""Images for podman, made with no registry."""

import contextlib
import io
import re
import subprocess
import tarfile

from .world import program

BASE = "localhost/rollstream-test-base"
ACCOUNTS = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\nguest:x:1000:1000::/home/guest:/bin/sh\n",
    "etc/group": "root:x:0:\n",
}


def podman(*args, **options):
    return subprocess.run([program("podman"), *args], check=True, capture_output=True, **options).stdout.decode()


def our_containers(scratch_name):
    return podman("ps", "--all", "--quiet", "--filter", f"label=rollstream.worker={scratch_name}").split()


def base_archive(**host_programs):
    """`host_programs` has paths by name. They are copied with their libraries, in place of busybox's."""
    busybox, archive = program("busybox"), io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        tar.add(busybox, "bin/busybox")
        for name, path in host_programs.items():
            tar.add(path, f"bin/{name}")
        if host_programs:
            libraries = subprocess.run(["ldd", *host_programs.values()], capture_output=True, text=True, check=False)
            for library in set(re.findall(r"(/\S+) \(", libraries.stdout)):
                tar.add(library)
            tar.add("/tmp", "tmp", recursive=False)
        for applet in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {
            "busybox",
            *host_programs,
        }:
            link = tarfile.TarInfo(f"bin/{applet}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(link)
        for path, text in ACCOUNTS.items():
            member = tarfile.TarInfo(path)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return archive.getvalue()


@contextlib.contextmanager
def base_image(name=BASE, **host_programs):
    before = set(podman("images", "--quiet", "localhost/rollstream").split())
    podman("import", "-", name, input=base_archive(**host_programs))
    try:
        yield name
    finally:
        built = set(podman("images", "--quiet", "localhost/rollstream").split()) - before
        podman("rmi", "--force", "--ignore", *built, name)
