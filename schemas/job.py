"""The private records that pass between the stages."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from ..configs.agent import WireAgentConfig
from ..configs.loading import CONFIG_DIR, replace_text
from ..configs.rewards import JUDGE_DELIVERY_ARGS
from ..configs.run import WireRunConfig
from .messages import Error
from .record import Record
from .task import TaskInfo
from .trace import AgentInfo, RolloutInfo, RuntimeInfo, WireTrace

Remedy = Literal["retry", "none", "stop"]
"""What a failed attempt calls for: another attempt, nothing, or an end to the run if all fail like this."""


class RunSpec(Record):
    """All that a worker needs to know of a run, apart from its tasks."""

    uid: str
    config: WireRunConfig
    config_dir: str
    sources: dict[str, str] = {}
    """The text of each reward file."""
    tasks: int = 0

    @property
    def name(self) -> str:
        return self.config.name

    def changed_settings(self, newer: "RunSpec") -> list[str]:
        """The changes to what decides a score. Results from before and after one do not belong in the same run."""
        old, new = self._score_settings(), newer._score_settings()
        return [
            f"{key.removesuffix('.source')}: its file was edited"
            if key.endswith(".source")
            else f"{key}: {_brief(old.get(key))} is now {_brief(new.get(key))}"
            for key in old | new
            if old.get(key) != new.get(key)
        ]

    def _score_settings(self) -> dict[str, Any]:
        config = replace_text(self.config.model_dump(), self.config_dir, CONFIG_DIR)
        agent = config["env"]["agent"]
        agent["timeout"] = {"rollout": agent["timeout"]["rollout"]}
        agent["harness"].pop("forward_env")
        for key in ("client", "retries"):
            agent.pop(key, None)
        taskset = {key: config["taskset"].get(key) for key in ("setup", "verify", "artifacts", "artifact_max_bytes")}
        settings = {"env.agent": agent, "taskset": taskset}
        for key, function in self.config.functions().items():
            table = settings[key] = replace_text(function.model_dump(), self.config_dir, CONFIG_DIR)
            if function.file:
                table["fn"] = table["fn"].rpartition(":")[2]
                table["source"] = self.sources[function.file]
            if function.fn == "judge":
                table["args"] = {key: arg for key, arg in table["args"].items() if key not in JUDGE_DELIVERY_ARGS}
        return _flatten(settings)

    def new_trace(self, job: "Job", task: TaskInfo) -> WireTrace:
        group, _, index = job.rollout.rpartition("-")
        agent = self.config.env.agent
        rollout = RolloutInfo(
            run=self.name,
            run_uid=self.uid,
            id=job.rollout,
            group=group,
            group_size=self.config.rollouts,
            index=int(index),
            attempt=job.attempt,
            revision=job.revision,
        )
        seat = AgentInfo[WireAgentConfig](config=agent, runtime=RuntimeInfo(**agent.runtime.model_dump()))
        return WireTrace(rollout=rollout, task=task, agent=seat, errors=job.earlier_errors())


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

    def earlier_errors(self) -> list[Error]:
        return [Error.model_validate(msgspec.json.decode(line)) for line in self.errors.splitlines()]
