"""A Harbor task's boxes, steps and tests, as a session worker receives them."""

import re
from typing import Any, Literal

from pydantic import Field, model_validator

from .record import Record
from .tree import Tree

VARIABLE = re.compile(r"\$\{(?P<name>[^}:]+)(?::-(?P<default>.*))?\}", re.DOTALL)
"""Matches `${NAME}` or `${NAME:-default}`, with which a Harbor task's `env` refers to a variable of the worker."""
INNER_VARIABLE = re.compile(r"\$\{(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?::-(?P<default>[^}]*))?\}")
"""The same, as a part of a longer text, such as the header `Bearer ${TOKEN}`."""
MAIN_SERVICE = "main"
"""The compose service in which the agent works."""
NetworkMode = Literal["public", "no-network", "allowlist"]


class Network(Record):
    mode: NetworkMode = "public"
    hosts: list[str] = []
    """What an allowlist allows: names, names with a leading `*.`, addresses and CIDR ranges."""


class Healthcheck(Record):
    command: str
    interval_sec: float = 5
    timeout_sec: float = 30
    start_period_sec: float = 0
    start_interval_sec: float = 5
    retries: int = 3


class Environment(Record):
    """What a task asks of one box: the agent's, or a separate verifier's."""

    image: str | None = None
    build: Tree | None = None
    """The files of a verifier's own image. The agent's box has the task's `image` and `build`, and not these two."""
    has_own_image: bool = False
    """Whether a verifier's box is defined by `image` and `build`. If not, it is made like the agent's."""
    workspace: Tree = {}
    """Files to copy to the working directory."""
    env: dict[str, str] = {}
    workdir: str | None = None
    cpu: float | None = None
    memory: float | None = None
    disk: float | None = None
    gpus: int = 0
    network: Network = Field(default_factory=Network)
    """The network outside the agent's turns and the tests."""
    compose: bool = False
    compose_defines_main: bool = False
    """Whether the compose file itself gives the main service an image or a build."""
    sidecars: list[str] = []
    folder: str = "environment"
    """The folder of the task that defines the box."""
    healthcheck: Healthcheck | None = None


class Phase(Record):
    """How the agent, or the tests, run in a step. If `seconds` is None, the seat's timeout applies."""

    seconds: float | None = None
    user: str | None = None
    env: dict[str, str] = {}
    network: Network = Field(default_factory=Network)


class Artifact(Record):
    source: str
    exclude: list[str] = []
    service: str = MAIN_SERVICE


class CollectCommand(Record):
    command: str
    service: str = MAIN_SERVICE
    timeout_sec: float = 60
    user: str | None = None


class McpServer(Record):
    name: str
    transport: Literal["sse", "streamable-http", "stdio"]
    url: str = ""
    headers: dict[str, str] = {}
    command: list[str] = []


class Step(Record):
    """A prompt and its tests. A task without [[steps]] has one, with no name, whose prompt is the task's."""

    name: str | None = None
    prompt: str = ""
    files: Tree = {}
    """Copied to the working directory before the step. A `setup.sh` among them is then run."""
    healthcheck: Healthcheck | None = None
    agent: Phase = Field(default_factory=Phase)
    solution: Tree = {}
    """If empty, the task's is used."""
    verifier: Phase = Field(default_factory=Phase)
    tests: Tree | None = {}
    """Copied over the task's tests. None if the verifier's image holds the tests, so that nothing is copied."""
    verifier_box: int | None = None
    """An index into `HarborParts.verifier_boxes`, or None if the tests run in the agent's box."""
    artifacts: list[Artifact] = []
    collect: list[CollectCommand] = []
    min_reward: dict[str, float] = {}
    """No later step runs unless the verdict reaches each of these."""


class HarborParts(Record):
    """The parts of a Harbor task other than its first prompt and its image."""

    folder: str
    """The task folder's resolved path on the producer's host, so that a box on that host can hide it from the agent."""
    environment: Environment
    verifier_boxes: list[Environment] = []
    build_seconds: float
    steps: list[Step]
    strategy: Literal["mean", "final"] = "mean"
    """How the steps' verdicts make the task's."""
    tests: Tree
    solution: Tree
    solution_env: dict[str, str]
    mcp_servers: list[McpServer] = []
    skills_dir: str | None = None
    warnings: list[str] = Field(default_factory=list, exclude=True)
    """What the producer warns of. Each is worded the same for every task that it fits."""

    @property
    def has_steps(self) -> bool:
        return self.steps[0].name is not None

    @model_validator(mode="before")
    @classmethod
    def _read_flat_form(cls, data: Any) -> Any:
        """Read a task that an earlier release queued. It had one step and one box, and kept their keys side by side."""
        if not isinstance(data, dict) or "steps" in data:
            return data
        rest = dict(data)
        network = {"mode": "public" if rest.pop("network") else "no-network"}
        box = {key: rest.pop(key) for key in ("workspace", "env", "workdir", "cpu", "memory", "healthcheck")}
        step = {
            phase: {"seconds": rest.pop(f"{phase}_seconds"), "user": rest.pop(f"{phase}_user"), "network": network}
            for phase in ("agent", "verifier")
        }
        step["verifier"]["env"] = rest.pop("verifier_env")
        return rest | {"environment": box | {"network": network}, "steps": [step]}
