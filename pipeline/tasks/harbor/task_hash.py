"""The hash of a Harbor task, by which a resume tells that the task was edited."""

import hashlib
import json
from typing import Any

from ....schemas.harbor import Environment, HarborParts, Step
from ....schemas.task import WireTaskData
from ....schemas.tree import Tree
from .. import packing
from .settings import Settings


def hash_task(data: WireTaskData, parts: HarborParts, settings: Settings, environment_files: Tree) -> str:
    """The verifier's and the build's timeouts are left out, so that they may change on a resume.

    Runs of earlier releases must resume, so a task that those could run keeps its hash: all that they did not read
    goes in a last item, which such a task does not have.
    """
    box, step = parts.environment, parts.steps[0]
    basics = {
        "agent_seconds": step.agent.seconds,
        "agent_user": step.agent.user,
        "verifier_user": step.verifier.user,
        "verifier_env": step.verifier.env,
        "solution_env": parts.solution_env,
        "network": settings.environment.network_mode in (None, "public"),
    } | box.model_dump(include={"env", "workdir", "cpu", "memory", "healthcheck"})
    trees = (parts.tests, parts.solution, box.workspace, environment_files)
    content: list[Any] = [data.model_dump(), basics, [packing.digest(tree) for tree in trees]]
    networks = [box.network, step.agent.network, step.verifier.network]
    has_one_plain_network = all(it == box.network and it.mode != "allowlist" for it in networks)
    features = (parts.has_steps, parts.verifier_boxes, parts.mcp_servers, parts.skills_dir, box.gpus, step.collect)
    if any(features) or not has_one_plain_network:
        rest = parts.model_dump(include={"strategy", "mcp_servers", "skills_dir"})
        boxes = [_with_digests(it) for it in (box, *parts.verifier_boxes)]
        content.append([rest, boxes, [_with_digests(it) for it in parts.steps]])
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _with_digests(part: Environment | Step) -> dict[str, Any]:
    trees = ("build", "workspace") if isinstance(part, Environment) else ("files", "solution", "tests")
    # Defaults are left out, so that a field that a later release adds does not change the hash.
    table = part.model_dump(exclude=dict.fromkeys(trees, True) | {"verifier": {"seconds"}}, exclude_defaults=True)
    return table | {name: packing.digest(getattr(part, name) or {}) for name in trees}
