"""The parts of a Harbor task's `task.toml` that rollstream reads. What Harbor refuses in them is refused here too."""

import ipaddress
import re
import unicodedata
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ....schemas.harbor import MAIN_SERVICE, Healthcheck, Network, NetworkMode

_MEGABYTES = {"G": 2**10, "M": 1, "K": 2**-10}
_HOST_NAME = re.compile(r"(?:\*\.)?(?:(?!-)[a-z0-9-]{1,63}(?<!-)(?:\.(?!$)|$))+")
_UNPORTABLE_NAME = re.compile(r'[<>:"/\\|?*\x00-\x1f]|[. ]$')


def _allowed_host(given: str) -> str:
    host = given.strip().lower().rstrip(".")
    if _HOST_NAME.fullmatch(host):
        return host
    try:
        return str(ipaddress.ip_network(host) if "/" in host else ipaddress.ip_address(host))
    except ValueError:
        raise ValueError(
            f"{given!r} is not a host; write a name, *.name, an address or a CIDR range, with no scheme or port"
        ) from None


def _step_name(name: str) -> str:
    if not name or _UNPORTABLE_NAME.search(name) or len(name.encode()) > 255:
        raise ValueError(f"{name!r} cannot be the name of a folder on every system; rename the step")
    return name


def _inner_path(path: str) -> str:
    if not path.strip() or ".." in path.split("/") or "\0" in path:
        raise ValueError(f"{path!r} is not a plain path; write it without '..'")
    return path


Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
ServiceName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9][a-zA-Z0-9._-]*$")]


class _Table(BaseModel):
    # Unknown keys are allowed, because Harbor ignores them too.
    model_config = ConfigDict(extra="ignore", coerce_numbers_to_str=True, defer_build=True)


class _NetworkTable(_Table):
    network_mode: NetworkMode | None = None
    allowed_hosts: list[Annotated[str, AfterValidator(_allowed_host)]] | None = None

    @model_validator(mode="after")
    def _hosts_need_an_allowlist(self) -> Self:
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError('allowed_hosts needs network_mode = "allowlist" in the same table')
        return self

    @property
    def network(self) -> Network | None:
        """The network that this table itself sets."""
        return self.network_mode and Network(mode=self.network_mode, hosts=self.allowed_hosts or [])


class McpServerTable(_Table):
    name: str
    transport: Annotated[
        Literal["sse", "streamable-http", "stdio"],
        BeforeValidator(lambda it: "streamable-http" if it == "http" else it),
    ] = "sse"
    url: str = ""
    headers: dict[str, Annotated[str, Field(pattern=r"^[^\r\n]*$")]] = {}
    command: str = ""
    args: list[str] = []

    @model_validator(mode="after")
    def _fits_its_transport(self) -> Self:
        if self.transport == "stdio" and (not self.command or self.headers):
            raise ValueError("a stdio server needs a command, and takes no headers")
        if self.transport != "stdio" and not re.match(r"https?://[^/\s]|\$\{", self.url):
            raise ValueError(f"a server of the transport {self.transport} needs a url that starts with http")
        return self


class EnvironmentTable(_NetworkTable):
    docker_image: str | None = None
    build_timeout_sec: Positive = 600
    workdir: Annotated[str, Field(pattern="^/")] | None = None
    os: Annotated[Literal["linux", "windows"], BeforeValidator(lambda it: str(it).lower())] = "linux"
    cpus: Positive | None = None
    memory_mb: Positive | None = None
    memory: str | None = None
    storage_mb: Positive | None = None
    storage: str | None = None
    gpus: Annotated[int, Field(ge=0)] | None = None
    gpu_types: list[str] | None = None
    tpu: Any = None
    env: dict[str, str] = {}
    allow_internet: bool | None = None
    healthcheck: Healthcheck | None = None
    mcp_servers: list[McpServerTable] = []
    skills_dir: str | None = None

    @model_validator(mode="after")
    def _read_older_keys(self) -> Self:
        if self.allow_internet is False and self.network_mode is None and self.allowed_hosts is None:
            self.network_mode = "no-network"
        self.memory_mb = _megabytes("memory", self.memory, self.memory_mb)
        self.storage_mb = _megabytes("storage", self.storage, self.storage_mb)
        return self


def _megabytes(key: str, text: str | None, number: float | None) -> float | None:
    if not text:
        return number
    if not (size := re.fullmatch(r"(\d+\.?\d*|\.\d+)([GMK])", text.strip().upper())):
        raise ValueError(f"{key} = {text!r} is not a size such as '2G' or '512M'")
    megabytes = float(size[1]) * _MEGABYTES[size[2]]
    if number and int(number) != int(megabytes):
        raise ValueError(f"{key} and {key}_mb differ; remove {key}")
    return number or megabytes


class ArtifactTable(_Table):
    source: Annotated[str, AfterValidator(_inner_path)]
    exclude: list[str] = []
    service: ServiceName = MAIN_SERVICE

    @model_validator(mode="before")
    @classmethod
    def _read_path(cls, data: Any) -> Any:
        return {"source": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _is_absolute_in_a_sidecar(self) -> Self:
        if self.service != MAIN_SERVICE and not self.source.startswith("/"):
            raise ValueError(f"{self.source!r} is in the service {self.service}, so it must start with /")
        return self


class CollectTable(_Table):
    command: str
    service: ServiceName = MAIN_SERVICE
    timeout_sec: Positive = 60
    user: str | None = None


class AgentTable(_NetworkTable):
    timeout_sec: Positive | None = None
    user: str | None = None


class VerifierTable(AgentTable):
    env: dict[str, str] = {}
    environment_mode: Literal["shared", "separate"] | None = None
    environment: EnvironmentTable | None = None
    collect: list[CollectTable] = []

    @model_validator(mode="after")
    def _read_mode(self) -> Self:
        if self.environment and self.environment_mode == "shared":
            raise ValueError('a verifier with environment_mode = "shared" has no environment of its own; remove one')
        self.environment_mode = "separate" if self.environment else self.environment_mode
        return self


class _SolutionTable(_Table):
    env: dict[str, str] = {}


class StepTable(_Table):
    name: Annotated[str, AfterValidator(_step_name)]
    agent: AgentTable = Field(default_factory=AgentTable)
    verifier: VerifierTable = Field(default_factory=VerifierTable)
    min_reward: Finite | dict[str, Finite] | None = None
    healthcheck: Healthcheck | None = None
    artifacts: list[ArtifactTable] = []


class Settings(_Table):
    metadata: dict[str, Any] = {}
    agent: AgentTable = Field(default_factory=AgentTable)
    verifier: VerifierTable = Field(default_factory=VerifierTable)
    solution: _SolutionTable = Field(default_factory=_SolutionTable)
    environment: EnvironmentTable = Field(default_factory=EnvironmentTable)
    artifacts: list[ArtifactTable] = []
    steps: list[StepTable] = []
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"

    @model_validator(mode="after")
    def _step_names_differ(self) -> Self:
        names = [unicodedata.normalize("NFC", step.name).casefold() for step in self.steps]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two steps are named {repeated!r}; give each a name of its own")
        return self
