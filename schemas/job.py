"""The private records that pass between the stages."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import msgspec

from ..configs.agent import AgentConfig, WireAgentConfig
from ..configs.base import Omitted
from ..configs.env import PRIMARY
from ..configs.loading import CONFIG_DIR, replace_text
from ..configs.rewards import JUDGE_DELIVERY_ARGS
from ..configs.run import WireRunConfig
from .messages import Error
from .record import Record
from .task import Task, Tree
from .trace import AgentInfo, RolloutInfo, RuntimeInfo, WireTrace

Remedy = Literal["retry", "none", "stop"]
"""What a failed attempt calls for: another attempt, nothing, or an end to the run if all fail like this."""


class RunSpec(Record):
    """All that a worker needs to know of a run, apart from its tasks."""

    uid: str
    config: WireRunConfig
    config_dir: str
    sources: dict[str, str] = {}
    """The text of each reward file, and of a flow's."""
    tasks: int = 0
    build: Omitted[Tree] = None
    """What the runtime's image is built from."""

    @property
    def name(self) -> str:
        return self.config.name

    @cached_property
    def strict_seats(self) -> dict[str, AgentConfig]:
        """By role. It needs their plugins, and raises ValidationError without them."""
        return {role: AgentConfig.model_validate(seat) for role, seat in self.config.env.seats().items()}

    def changed_settings(self, newer: "RunSpec") -> list[str]:
        """The changes to what decides a score. Results from before and after one do not belong in the same run."""
        old, new = self._score_settings(), newer._score_settings()
        return [
            f"{key.removesuffix('.source')}: its file was {_file_change(old.get(key), new.get(key))}"
            if key.endswith(".source")
            else f"{key}: {_brief(old.get(key))} is now {_brief(new.get(key))}"
            for key in old | new
            if old.get(key) != new.get(key)
        ]

    def _score_settings(self) -> dict[str, Any]:
        config = replace_text(self.config.model_dump(), self.config_dir, CONFIG_DIR)
        env = config["env"]
        for seat in map(env.get, self.config.env.seats()):
            seat["timeout"] = {"rollout": seat["timeout"]["rollout"]}
            seat["harness"].pop("forward_env")
            for key in ("client", "retries"):
                seat.pop(key, None)
        if file := self.config.env.file:
            env["id"], env["source"] = env["id"].rpartition(":")[2], self.sources.get(file)
        taskset = {key: config["taskset"].get(key) for key in ("setup", "verify", "artifacts", "artifact_max_bytes")}
        # Where a server is, and its key, are delivery, like the model's endpoint.
        taskset["mcp_servers"] = {
            name: server if "command" in server else "HTTP"
            for name, server in config["taskset"].get("mcp_servers", {}).items()
        }
        settings = {"env": env, "taskset": taskset}
        for key, function in self.config.functions().items():
            table = settings[key] = replace_text(function.model_dump(), self.config_dir, CONFIG_DIR)
            if function.file:
                table["fn"] = table["fn"].rpartition(":")[2]
                table["source"] = self.sources[function.file]
            if function.fn == "judge":
                table["args"] = {key: arg for key, arg in table["args"].items() if key not in JUDGE_DELIVERY_ARGS}
        return _flatten(settings)

    def new_trace(self, job: "Job", task: Task, role: str = PRIMARY) -> WireTrace:
        group, _, index = job.rollout.rpartition("-")
        agent = self.config.env.seats()[role]
        rollout = RolloutInfo(
            run=self.name,
            run_uid=self.uid,
            id=job.rollout,
            group=group,
            group_size=self.config.rollouts,
            index=int(index),
            attempt=job.attempt,
            revision=job.revision,
            policy_version=task.policy_version,
            env=self.config.env.id,
        )
        seat = AgentInfo[WireAgentConfig](name=role, config=agent, runtime=RuntimeInfo(**agent.runtime.model_dump()))
        return WireTrace(
            rollout=rollout, task=task.info, agent=seat, errors=job.earlier_errors() if role == PRIMARY else []
        )


def _file_change(old: str | None, new: str | None) -> str:
    return "added" if old is None else "removed" if new is None else "edited"


def _brief(value: Any) -> str:
    return "unset" if value is None else msgspec.json.encode(value).decode()[:120]


def _flatten(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = value
    return flat


@dataclass(frozen=True, eq=False)
class Job:
    """One attempt at one rollout, as a worker holds it."""

    run: str
    uid: str
    spec_version: int
    rollout: str
    attempt: int
    revision: int
    token: str
    """Proof of holding the attempt: the fencing token for a session worker, the entry's id for a scorer."""
    task: bytes
    errors: bytes
    """The errors of earlier attempts, one JSON object a line."""

    @classmethod
    def first(cls, spec: RunSpec, rollout: str) -> "Job":
        """For a rollout that never passes through Redis."""
        return cls(spec.name, spec.uid, 1, rollout, attempt=1, revision=1, token="", task=b"", errors=b"")

    def earlier_errors(self) -> list[Error]:
        return [Error.model_validate(msgspec.json.decode(line)) for line in self.errors.splitlines()]
