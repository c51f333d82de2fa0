"""The real npm and pip install a preset's tested dependencies, although newer ones have been published."""

import io
import json
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rollstream.workers.presets.packages import Npm, PyPi

from ..support.world import program

pytestmark = pytest.mark.slow


@pytest.fixture
def published(tmp_path, monkeypatch):
    """An empty folder to publish packages in, and a cache of the test's own."""
    monkeypatch.setenv("ROLLSTREAM_CACHE", str(tmp_path / "cache"))
    (tmp_path / "published").mkdir()
    return tmp_path / "published"


@pytest.fixture
def registry(published, tmp_path, monkeypatch):
    """The URL of a server of the published folder, which is npm's registry. npm's config is `npmrc`."""
    program("npm")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=published)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "registry": url,
            "userconfig": tmp_path / "npmrc",
            "cache": tmp_path / "npm",
            "noproxy": "127.0.0.1",
        }
        for name, value in (settings | {"update_notifier": "false"}).items():
            monkeypatch.delenv(f"NPM_CONFIG_{name.upper()}", raising=False)
            monkeypatch.setenv(f"npm_config_{name}", str(value))
        yield url
        server.shutdown()


def publish_to_npm(folder, url, name, days, dependencies):
    versions = {}
    for version in days:
        manifest = {"name": name, "version": version, "dependencies": dependencies}
        versions[version] = manifest | {"dist": {"tarball": f"{url}/{name}-{version}.tgz"}}
        member, data = tarfile.TarInfo("package/package.json"), json.dumps(manifest).encode()
        member.size = len(data)
        with tarfile.open(folder / f"{name}-{version}.tgz", "w:gz") as archive:
            archive.addfile(member, io.BytesIO(data))
    listing = {"name": name, "versions": versions, "time": days, "dist-tags": {"latest": max(days)}}
    (folder / name).write_text(json.dumps(listing))


@pytest.mark.parametrize(("npmrc", "expected"), [("", "1.1.0"), ("before=2020-01-15", "1.0.0")])
def test_npm_ignores_what_came_after_the_presets_date_or_the_users(published, registry, tmp_path, npmrc, expected):
    (tmp_path / "npmrc").write_text(npmrc)
    publish_to_npm(published, registry, "agent", {"1.0.0": "2020-01-01"}, {"part": "^1.0.0"})
    days = {"1.0.0": "2020-01-01", "1.1.0": "2020-02-01", "1.2.0": "2020-03-01"}
    publish_to_npm(published, registry, "part", days, {})
    packages = Npm("agent", "1.0.0", ["agent@1.0.0"], as_of="2020-02-15", node=(0, 0))
    packages.install()
    assert json.loads((packages.folder / "node_modules/part/package.json").read_text())["version"] == expected
    assert bool(packages.warning()) == bool(npmrc)


def publish_wheel(folder, name, version, more=""):
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        about = f"{name}-{version}.dist-info"
        wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{more}")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{about}/RECORD", "")


def test_pip_takes_the_pinned_version_of_a_dependency(published, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(published))
    publish_wheel(published, "agent", "1.0", "Requires-Dist: part\n")
    for version in ("1.0", "2.0"):
        publish_wheel(published, "part", version)
    packages = PyPi("agent", "1.0", ["agent==1.0"], pins=["part==1.0"])
    packages.install()
    assert [path.name for path in packages.folder.glob("lib/*/site-packages/part-*")] == ["part-1.0.dist-info"]
