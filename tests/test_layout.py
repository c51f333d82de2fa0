import ast
import subprocess
import sys
import tomllib

import pytest

from .support.world import ROOT

LAYERS = ["configs", "schemas", "pipeline", "workers", "cli"]
SOURCES = sorted(path.relative_to(ROOT) for layer in LAYERS for path in (ROOT / layer).rglob("*.py"))


def imported_layers(path):
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == len(path.parts):
            yield from [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            assert "rollstream" not in ast.unparse(node), f"{path}: source uses relative imports"


def test_a_folder_imports_only_from_those_above_it():
    pairs = {(path.parts[0], layer) for path in SOURCES for layer in imported_layers(path)}
    assert ("cli", "configs") in pairs
    assert [pair for pair in pairs if LAYERS.index(pair[1]) > LAYERS.index(pair[0])] == []


def test_only_the_pipeline_knows_redis():
    knowing = {
        path.parts[0]
        for path in SOURCES
        if any(
            mark in (ROOT / path).read_text() for mark in ('"rollstream:', "from redis", "import redis", ".transition(")
        )
    }
    assert knowing == {"pipeline"}


def test_every_folder_is_packaged():
    packaged = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = [path for layer in LAYERS for path in [ROOT / layer, *(ROOT / layer).rglob("*")] if path.is_dir()]
    names = {".".join(("rollstream", *path.relative_to(ROOT).parts)) for path in folders if path.name != "__pycache__"}
    assert names == set(packaged)


def test_constraints_are_exact_versions_without_urls():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    assert lines
    assert [line for line in lines if "==" not in line or "/" in line] == []


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("rollstream.cli.main", ["pydantic", "redis"]),
        ("rollstream.cli.watch", ["pydantic", "aiohttp"]),
        (
            "rollstream.pipeline.training.trl",
            ["acp", "click", "aiohttp", "torch", "rollstream.workers", "rollstream.cli"],
        ),
        ("rollstream.schemas", ["redis", "aiohttp", "rollstream.workers"]),
        ("rollstream.workers.scorer.child", ["redis", "aiohttp"]),
    ],
)
def test_light_modules_stay_light(module, unwanted):
    code = f"import sys, {module}; print([name for name in {unwanted} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("package", ["configs", "schemas", "pipeline", "workers"])
def test_every_exported_name_exists(package):
    scope = {}
    exec(f"from rollstream.{package} import *", scope)
    assert len(scope) > 3
