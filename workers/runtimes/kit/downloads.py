"""Gets the Linux builds of interpreters and packages, for a worker whose own programs cannot run in its boxes.

None of what it downloads is run on this host.
"""

import asyncio
import hashlib
import logging
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from ....configs.paths import cache_folder
from ...failures import NotInstalled
from ...host.cache import exclusively
from ...host.reaper import remove_tree
from ...redaction import tail

log = logging.getLogger(__name__)

GLIBC = "2.34"
"""The first build on conda-forge whose loader takes `--argv0`."""
_CONDA_PLATFORMS = {"amd64": "linux-64", "arm64": "linux-aarch64"}


def _cached(what: str, arch: str, key: bytes, download: Callable[[Path], None]) -> Path:
    folder = cache_folder() / "linux" / f"{arch}-{hashlib.sha256(key).hexdigest()[:16]}"
    finished = folder.with_suffix(".finished")
    with exclusively(str(folder)):
        if not (finished.exists() and folder.exists()):
            log.warning("Downloading %s for Linux on %s, once for this host", what, arch)
            remove_tree(str(folder))
            folder.mkdir(parents=True)
            try:
                download(folder)
            except Exception as error:
                raise NotInstalled(
                    f"cannot download {what} for the box ({tail(str(error), 1500)}); give this host access to "
                    f"conda-forge, npm and PyPI, or run the worker on Linux on {arch}"
                ) from None
            finished.touch()
    return folder


def conda_prefix(spec: str, arch: str) -> Path:
    """Return a folder in which that package of conda-forge is installed, with what it needs."""

    async def install(folder: Path) -> None:
        import rattler

        platform, cache = rattler.Subdir(_CONDA_PLATFORMS[arch]), folder.parent / "packages"  # pyright: ignore
        system = [
            rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
            for name, version in (("__glibc", GLIBC), ("__linux", "5.14"), ("__unix", "0"))
        ]
        gateway = rattler.Gateway(cache_dir=cache / "index")
        found = await rattler.solve(["conda-forge"], [spec], gateway, [platform, "noarch"], virtual_packages=system)
        await rattler.install(found, folder, cache, platform=platform, execute_link_scripts=False, show_progress=False)

    return _cached(spec, arch, spec.encode(), lambda folder: asyncio.run(install(folder)))


def system_libraries(arch: str) -> Path:
    prefix = conda_prefix(f"sysroot_{_CONDA_PLATFORMS[arch]}={GLIBC}", arch)
    return next(prefix.glob("*/sysroot/lib64"))


def npm_folder(installed: Path, arch: str) -> Path:
    """Return a folder with the same packages as in `installed`, but with their binaries for Linux."""

    def install(folder: Path) -> None:
        for name in ("package.json", "package-lock.json"):
            shutil.copy(installed / name, folder)
        platform = ["--os=linux", "--libc=glibc", f"--cpu={'x64' if arch == 'amd64' else arch}"]
        _run(["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund", *platform], folder)

    return _cached(installed.name, arch, (installed / "package-lock.json").read_bytes(), install)


def wheels_folder(requirements: Sequence[str], version: str, arch: str) -> Path:
    """Return a folder in which those Python packages are installed, without what they need."""

    def install(folder: Path) -> None:
        machine = "x86_64" if arch == "amd64" else "aarch64"
        tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, int(GLIBC[2:]) + 1))]
        options = ["--target=.", "--no-deps", "--no-compile", "--only-binary=:all:", f"--python-version={version}"]
        options += [f"--platform={tag}_{machine}" for tag in tags]
        _run([sys.executable, "-P", "-m", "pip", "install", "--quiet", *options, *requirements], folder)

    return _cached(", ".join(requirements), arch, repr((version, sorted(requirements))).encode(), install)


def _run(argv: Sequence[str], folder: Path) -> None:
    done = subprocess.run(argv, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        raise OSError((done.stdout + done.stderr).decode(errors="replace").strip())
