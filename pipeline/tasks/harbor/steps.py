"""Reads the steps of a Harbor task. A task without [[steps]] has one."""

from ....configs.run import RunConfig
from ....schemas.harbor import Artifact, CollectCommand, Environment, Network, Phase, Step
from ....schemas.tree import Tree
from .boxes import Boxes
from .files import TaskFiles
from .settings import AgentTable, Settings, StepTable

ARTIFACTS_FOLDER = "/logs/artifacts"


class Steps:
    """After `read`, `verifier_boxes`, `tests` and `solution` have what the steps share."""

    def __init__(self, files: TaskFiles, settings: Settings, config: RunConfig, boxes: Boxes) -> None:
        self._files, self._settings, self._boxes = files, settings, boxes
        self._our_timeouts = config.env.agent.timeout.model_fields_set
        self._is_oracle = config.env.agent.harness.id == "oracle"
        self.verifier_boxes: list[Environment] = []
        self.tests: Tree = {}
        self.solution = files.pack_with_script("solution", "solve.sh") if self._is_oracle else {}

    def read(self, box: Environment, environment_files: Tree) -> list[Step]:
        """`box` is the agent's."""
        tables = self._settings.steps or [StepTable.model_construct(name=None)]
        return [self._step(table, box, environment_files) for table in tables]

    def _step(self, table: StepTable, box: Environment, environment_files: Tree) -> Step:
        task, prefix = self._settings, f"steps/{table.name}/" if table.name else ""
        least = {} if table.min_reward is None else table.min_reward
        step = Step(
            name=table.name,
            prompt=self._prompt(f"{prefix}instruction.md"),
            healthcheck=table.healthcheck,
            agent=self._phase([table.agent, task.agent], box.network, "rollout"),
            artifacts=self._artifacts(table),
            collect=[CollectCommand(**dict(it)) for it in (*task.verifier.collect, *table.verifier.collect)],
            min_reward=least if isinstance(least, dict) else {"reward": least},
        )
        if (table.verifier.environment_mode or task.verifier.environment_mode) == "separate":
            verifiers = [(table.verifier, f"{prefix}tests")] if prefix else []
            box = self._boxes.of_verifier([*verifiers, (task.verifier, "tests")], task.environment, environment_files)
            self.verifier_boxes += [] if box in self.verifier_boxes else [box]
            step.verifier_box = self.verifier_boxes.index(box)
        step.verifier = self._phase([table.verifier, task.verifier], box.network, "finalize")
        step.verifier.env = task.verifier.env | table.verifier.env
        step.tests = None if box.has_own_image else self._tests(prefix)
        if prefix:
            # In Harbor, a step's verifier does not inherit the task's time limit.
            step.verifier.seconds = step.verifier.seconds and table.verifier.timeout_sec
            step.files = self._files.pack(f"{prefix}workdir")
            if "setup.sh" in step.files:
                self._files.check_script(f"{prefix}workdir/setup.sh")
            step.solution = self._files.pack_with_script(f"{prefix}solution", "solve.sh") if self._is_oracle else {}
        if self._is_oracle and "solve.sh" not in (step.solution or self.solution):
            raise ValueError(f"{prefix}solution/solve.sh is missing; add it, or move this task out of the folder")
        return step

    def _prompt(self, path: str) -> str:
        # The task that `harbor init` writes has an empty instruction, and its author's first run is the oracle's.
        if not (prompt := self._files.instruction(path)).strip() and not self._is_oracle:
            raise ValueError(f"{path} is empty; fill it in or remove the task")
        return prompt

    def _phase(self, tables: list[AgentTable], baseline: Network, our_timeout: str) -> Phase:
        """`tables` has the step's, which goes first, and the task's."""
        seconds = next((table.timeout_sec for table in tables if table.timeout_sec), None)
        return Phase(
            seconds=None if our_timeout in self._our_timeouts else seconds,
            user=next((table.user for table in tables if table.user is not None), None),
            network=self._boxes.network(next((table.network for table in tables if table.network), baseline)),
        )

    def _artifacts(self, table: StepTable) -> list[Artifact]:
        listed = [Artifact(**dict(it)) for it in (*self._settings.artifacts, *table.artifacts)]
        implied = Artifact(source=ARTIFACTS_FOLDER)
        is_listed = any((it.source.rstrip("/"), it.service) == (implied.source, implied.service) for it in listed)
        return listed if is_listed else [implied, *listed]

    def _tests(self, prefix: str) -> Tree:
        """Return the step's own tests, which are copied over the task's."""
        self.tests = self.tests or self._files.pack_with_script("tests", "test.sh")
        own = self._files.pack_with_script(f"{prefix}tests", "test.sh") if prefix else {}
        if "test.sh" not in own and "test.sh" not in self.tests:
            raise ValueError(f"{prefix}tests/test.sh is missing; add it, or move this task out of the folder")
        return own
