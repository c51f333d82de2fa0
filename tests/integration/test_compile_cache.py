"""A real Node.js uses the compile cache of an install, never changes it, and gives the same result without it."""

import json
import shutil
import subprocess

import pytest

from rollstream.workers.presets.compile_cache import preload_script
from rollstream.workers.presets.packages import FINISHED, Npm

from ..support.world import ROOT, require

AGENT = """
import fs from "node:fs";
import { word } from "./part.mjs";
fs.writeFileSync(new URL("ran", import.meta.url), "");
await import("./late.mjs");
console.log(JSON.stringify([word, process.execArgv, Object.keys(process.env).filter((it) => /CACHE/.test(it))]));
"""


@pytest.fixture
def packages(tmp_path, monkeypatch):
    """An install as an earlier release made it, with no compile cache, on which `install` has been run again."""
    monkeypatch.setenv("ROLLSTREAM_CACHE", str(tmp_path))
    packages = Npm("agent", "1", [], as_of="2020-01-01", compiled={"agent": ["agent.mjs"]})
    (modules := packages.folder / "node_modules").mkdir(parents=True)
    for name, text in {"agent": AGENT, "part": "export const word = 'old';", "late": "export {};"}.items():
        (modules / f"{name}.mjs").write_text(text)
    packages.interpreter.symlink_to(require(shutil.which(ROOT / ".venv-node/bin/node"), "the Node.js of .ci/run"))
    (packages.folder / FINISHED).touch()
    assert (packages.installed, packages.compile_caches(), packages.install()) == (True, {}, False)
    return packages


def start(packages, cache, preload):
    """Return what the agent printed, and how many modules Node took from the cache."""
    preload.write_text(preload_script(cache, str(preload)))
    argv = [packages.interpreter, f"--require={preload}", packages.folder / "node_modules/agent.mjs"]
    done = subprocess.run(argv, env={"NODE_DEBUG_NATIVE": "COMPILE_CACHE"}, capture_output=True, text=True, check=True)
    return json.loads(done.stdout), done.stderr.count("was accepted")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_install_runs_none_of_the_agent_and_a_rollout_only_reads_its_cache(packages, tmp_path):
    assert not (packages.folder / "node_modules/ran").exists()
    before = contents(cache := packages.compile_caches()["agent"])
    assert start(packages, cache, tmp_path / "first.cjs") == (["old", [], []], 2)
    assert contents(cache) == before
    assert len(contents(tmp_path / "first.cjs.cache")) == len(before) + 1


def test_a_stale_damaged_or_missing_cache_changes_no_result(packages, tmp_path):
    cache = packages.compile_caches()["agent"]
    (packages.folder / "node_modules/part.mjs").write_text("export const word = 'new';")
    assert start(packages, cache, tmp_path / "stale.cjs") == (["new", [], []], 1)
    for path, data in contents(cache).items():
        path.unlink()
        path.write_bytes(data[:-8] + b"damaged!")
    assert start(packages, cache, tmp_path / "damaged.cjs") == (["new", [], []], 0)
    assert start(packages, tmp_path / "none", tmp_path / "missing.cjs") == (["new", [], []], 0)
