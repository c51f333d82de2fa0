"""Commands and libraries that must start quickly import nothing heavy."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("rollstream.cli.main", ["pydantic", "redis"]),
        ("rollstream.cli.watch", ["pydantic", "aiohttp"]),
        (
            "rollstream.pipeline.trainers.trl",
            ["acp", "click", "aiohttp", "torch", "rollstream.workers", "rollstream.cli"],
        ),
        (
            ", ".join(f"rollstream.pipeline.trainers.{name}" for name in ("verl", "skyrl", "slime", "prime_rl")),
            ["zmq", "numpy", "rollstream.workers"],
        ),
        ("rollstream.schemas", ["redis", "aiohttp", "rollstream.workers"]),
        ("rollstream.workers.scorer.child", ["redis", "aiohttp"]),
        ("rollstream.cli.run, rollstream.cli.doctor, rollstream.cli.harness", ["acp", "pytest"]),
    ],
)
def test_light_modules_stay_light(module, unwanted):
    code = f"import sys, {module}; print([name for name in {unwanted} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True).strip() == "[]"
