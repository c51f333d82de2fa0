"""Reads what a Harbor task asks of its boxes: the agent's, and those of its separate verifiers."""

from ....configs.run import RunConfig
from ....configs.runtime import KubernetesConfig, ModalConfig, PrimeConfig, RemoteConfig
from ....schemas.harbor import MAIN_SERVICE, Environment, Network
from ....schemas.tree import Tree
from .. import packing
from ..compose import rules
from ..compose.document import COMPOSE_FILE, LOG_VOLUMES, Document
from ..dockerfile import Dockerfile
from .files import TaskFiles
from .findings import Findings
from .settings import EnvironmentTable, VerifierTable

_UNREAD_COMPOSE_FILES = ("docker-compose.yml", "compose.yaml", "compose.yml")


class Boxes:
    def __init__(self, files: TaskFiles, config: RunConfig, findings: Findings) -> None:
        self._files, self._config, self._findings = files, config, findings
        self._runtime = config.env.agent.runtime
        self._is_bwrap = self._runtime.type == "bwrap"
        self._is_remote = isinstance(self._runtime, RemoteConfig)

    def of_agent(self, table: EnvironmentTable, files: Tree) -> Environment:
        """`files` are those of the folder `environment`."""
        for name in (name for name in _UNREAD_COMPOSE_FILES if name in files and COMPOSE_FILE not in files):
            self._findings.warnings.append(f"environment/{name} is not read, as in Harbor; name it {COMPOSE_FILE}")
        box = self._box(table, files, "environment")
        box.image, box.build = self._image(self._config.taskset.image or table.docker_image, files, box)
        box.workspace = {} if "Dockerfile" in files or COMPOSE_FILE in files else files
        return box

    def of_verifier(
        self, verifiers: list[tuple[VerifierTable, str]], task_table: EnvironmentTable, task_files: Tree
    ) -> Environment:
        """Return a separate verifier's box. `verifiers` has the step's table and tests' folder, then the task's.

        The first of them that names an image or has a Dockerfile defines the box, which then holds the tests already.
        If none does, the box is made like the agent's.
        """
        table = next((verifier.environment for verifier, _ in verifiers if verifier.environment), task_table)
        for verifier, folder in verifiers:
            named = verifier.environment and verifier.environment.docker_image
            if named or self._files.has(f"{folder}/Dockerfile") or self._files.has(f"{folder}/{COMPOSE_FILE}"):
                files = self._files.pack(folder)
                box = self._box(table, files, folder)
                box.image, box.build = self._image(named, files, box)
                box.has_own_image = True
                if self._is_bwrap and "Dockerfile" not in files:
                    self._findings.refusals.append("the tests are in an image, which bwrap lacks; use docker or podman")
                break
        else:
            box = self._box(table, task_files, "environment")
            box.workspace = {} if "Dockerfile" in task_files or COMPOSE_FILE in task_files else task_files
        box.healthcheck = None
        return box

    def network(self, asked: Network) -> Network:
        """Return the network that a box or a phase really gets. The config's `runtime.network` goes first."""
        if (
            "network" in self._runtime.model_fields_set
            and (ours := getattr(self._runtime, "network", None)) is not None
        ):
            return Network(mode="public" if ours else "no-network")
        return asked

    def _box(self, table: EnvironmentTable, files: Tree, folder: str) -> Environment:
        self._check_hardware(table)
        box = Environment(
            env=table.env,
            workdir=table.workdir,
            cpu=table.cpus,
            memory=table.memory_mb and table.memory_mb / 1024,
            disk=table.storage_mb and table.storage_mb / 1024,
            gpus=table.gpus or 0,
            network=self.network(table.network or Network()),
            folder=folder,
            healthcheck=table.healthcheck,
        )
        if COMPOSE_FILE in files:
            self._read_compose(box, files)
        if self._is_bwrap and "Dockerfile" in files:
            self._findings.refusals += Dockerfile.of(files).refusals
        return box

    def _read_compose(self, box: Environment, files: Tree) -> None:
        taskset, findings = self._config.taskset, self._findings
        # Only the worker knows these values, and it checks the file again with them.
        variables = dict.fromkeys(["CPUS", "MEMORY", *(taskset.forward_env or ())], "1") | box.env
        document = Document(files, str(self._files.folder.resolve() / box.folder), variables)
        findings.refusals += rules.refusals(document, taskset.allow_host or ())
        for name in document.variables.required:
            findings.refuse_variable(name)
        for name in document.variables.unset:
            findings.warnings.append(f"{COMPOSE_FILE} reads {name}, which is empty unless taskset.forward_env lists it")
        main = document.services[MAIN_SERVICE]
        box.sidecars = [name for name in document.services if name != MAIN_SERVICE]
        if self._is_remote:
            findings.refusals.append(f"{self._runtime.type} runs no {COMPOSE_FILE}; use docker or podman")
        elif not self._is_bwrap:
            box.compose, box.compose_defines_main = True, bool(main.get("image") or main.get("build"))
        elif box.sidecars or any(it.get("source") not in LOG_VOLUMES.values() for it in main["volumes"]):
            findings.refusals.append(f"bwrap has no other services or mounts of {COMPOSE_FILE}; use docker or podman")
        else:
            findings.warnings.append(f"bwrap does not apply {COMPOSE_FILE}")

    def _check_hardware(self, table: EnvironmentTable) -> None:
        refusals = self._findings.refusals
        refusals += ["Windows is not supported"] if table.os == "windows" else []
        refusals += ["TPUs are not supported"] if table.tpu else []
        refusals += ["bwrap gives no GPU; use docker or podman"] if table.gpus and self._is_bwrap else []
        if table.gpus and isinstance(self._runtime, PrimeConfig | ModalConfig) and not self._runtime.gpu:
            refusals.append(f'it needs a GPU, and {self._runtime.type} needs its type; set runtime.gpu, as in "A100"')
        elif table.gpus and table.gpu_types:
            given = "that the config chooses" if self._is_remote else "that the worker's host has"
            self._findings.warnings.append(f"gpu_types is not checked: the box gets the GPUs {given}")

    def _image(self, named: str | None, files: Tree, box: Environment) -> tuple[str | None, Tree | None]:
        """Return the box's image and the files that the runtime needs for it.

        bwrap builds no image, but it reads the Dockerfile, so it gets the files whenever there is one.
        """
        has_dockerfile = "Dockerfile" in files
        if self._is_bwrap:
            return named, files if has_dockerfile else None
        if has_dockerfile and not named:
            if isinstance(self._runtime, KubernetesConfig):
                remedy = "push the image, and name it in the task's docker_image or in taskset.image"
                self._findings.refusals.append(f"Kubernetes builds no Dockerfile; {remedy}")
            return packing.image_name(files), files
        # A provider does not say what an image's USER and ENTRYPOINT are, so a remote box reads them in the Dockerfile.
        if self._is_remote and has_dockerfile:
            return named, {"Dockerfile": files["Dockerfile"]}
        return named, files if box.compose else None
