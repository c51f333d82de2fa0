"""Which files count as the agent's."""

import hashlib
import sys

import pytest

from rollstream.configs import load_config
from rollstream.pipeline.producer import Plan


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ([sys.executable, "{config_dir}/agent.py"], ["agent.py"]),
        (["/bin/sh", "{config_dir}/my agent.sh", "--settings={config_dir}/a.yaml"], ["a.yaml", "my agent.sh"]),
        (["sh", "-c", "X=1 python3 '{config_dir}/my agent.sh';{config_dir}/agent.py"], ["agent.py", "my agent.sh"]),
        (["sh", "-c", "echo x >> {config_dir}/a.yaml; it's", "--log", "{config_dir}/out.log"], []),
        (["sh", "-c", "cd {config_dir} && python3 agent.py"], ["agent.py"]),
        (["env", "PYTHONPATH={config_dir}", "python3", "-m", "agent"], ["agent.py"]),
        (["agent", "agent.py", "{config_dir}/run.jsonl", "/" + "x" * 5000], []),
    ],
)
def test_the_files_that_a_command_names_have_digests(project, command, expected):
    for name in ("agent.py", "my agent.sh", "a.yaml", "out.log"):
        project.write(name, name)
    path = project.config(["a"], agent={"harness": {"command": command}})
    found = Plan(load_config(path), project.path).spec.provenance.agent_files
    assert found == {f"{{config_dir}}/{name}": hashlib.sha256(name.encode()).hexdigest() for name in expected}
