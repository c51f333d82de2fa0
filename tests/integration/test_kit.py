"""What a remote box is sent. The kit runs in a sandbox that has only busybox beside it."""

import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from rollstream.workers.failures import NotInstalled
from rollstream.workers.runtimes.base import Needs
from rollstream.workers.runtimes.kit import building, interpreters
from rollstream.workers.runtimes.kit.contents import FOLDER
from rollstream.workers.runtimes.supervised import SUPERVISOR

from ..support.world import program


async def run_in_a_bare_root(kit, folder, *argv):
    with tarfile.open(await kit.archive()) as tar:
        tar.extractall(folder / "kit", filter="tar")
    mounts = ["--ro-bind", folder / "kit", FOLDER, "--ro-bind", program("busybox"), "/bin/sh", "--dev", "/dev"]
    bare = [program("bwrap"), "--unshare-all", "--proc", "/proc", *mounts]
    return subprocess.run([*bare, *argv], env={}, capture_output=True, text=True, check=False)


async def test_only_the_packages_that_an_agent_imports_go_with_it_and_an_edit_needs_no_new_kit(tmp_path):
    (agent := tmp_path / "agent.py").write_text("import msgspec")
    needs = Needs.of_command([alias := str(Path(sys.executable).with_name("python")), str(agent)])
    kit = await building.kit_for(needs, (), "amd64")
    assert {name.split("site-packages/")[1][:7] for name in kit.files if "site-packages/" in name} == {"msgspec"}
    agent.write_text("import msgspec  # edited")
    edited = await building.kit_for(needs, (), "amd64")
    assert (edited.digest, kit.programs[alias]) == (kit.digest, kit.programs[sys.executable])
    assert edited.mounts[str(tmp_path)]["agent.py"][1].endswith(b"edited")


async def test_hidden_files_stay_out_of_a_mounted_folder_and_a_huge_one_is_refused(tmp_path, monkeypatch):
    for name in ("tasks.jsonl", "tool"):
        (tmp_path / name).touch()
    needs = Needs(mounts=(str(tmp_path),))
    kit = await building.kit_for(needs, [str(tmp_path / "tasks.jsonl")], "amd64")
    assert list(kit.mounts[str(tmp_path.parent)]) == [tmp_path.name, f"{tmp_path.name}/tool"]
    monkeypatch.setattr(building, "MAX_MOUNTED_FILES", 2)
    with pytest.raises(NotInstalled, match="over 2 files; mount less"):
        await building.kit_for(needs, (), "amd64")


@pytest.mark.slow
async def test_a_worker_on_another_system_downloads_what_runs_in_the_box(tmp_path, monkeypatch):
    monkeypatch.setattr(interpreters, "runs_own_programs", lambda _: False)
    monkeypatch.setenv("ROLLSTREAM_CACHE", str(tmp_path / "cache"))
    (agent := tmp_path / "agent.py").write_text("import msgspec")
    kit = await building.kit_for(Needs(mounts=(str(agent),)), (), "amd64")
    ours = (tmp_path, Path(SUPERVISOR))
    assert not [it for it in kit.files.values() if isinstance(it, Path) and not any(map(it.is_relative_to, ours))]
    code = "import ctypes, msgspec, ssl, sys; print(ssl.OPENSSL_VERSION)"
    done = await run_in_a_bare_root(kit, tmp_path, kit.programs[sys.executable], "-c", code)
    assert "OpenSSL" in done.stdout, done.stderr
