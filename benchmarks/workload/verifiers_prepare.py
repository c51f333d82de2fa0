"""Builds and locks the environment of verifiers' ACP runner, so that the first rollout does not have to download it."""

import hashlib
import subprocess
from pathlib import Path

from verifiers.v1.acp import ACP_SOURCE
from verifiers.v1.runtimes.subprocess import SubprocessRuntime

runner = Path(SubprocessRuntime.scripts_dir, hashlib.sha256(ACP_SOURCE.encode()).hexdigest() + ".py")
runner.parent.mkdir(parents=True, exist_ok=True)
runner.write_text(ACP_SOURCE)
for step in (["lock"], ["sync", "--compile-bytecode"]):
    subprocess.run(["uv", *step, "--quiet", "--no-config", "--script", runner], check=True)
