"""The config of a runtime, which selects where a rollout's programs run."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, SerializerFunctionWrapHandler, model_serializer, model_validator

from .base import Config, Loose, Omitted
from .registry import find_config_type
from .resume import MayChange


class RuntimeConfig(Config):
    """The keys of every runtime. A plugin subclasses this to add its own."""

    type: str


class SubprocessConfig(RuntimeConfig):
    misplaced: ClassVar[dict[str, str]] = dict.fromkeys(
        ("cpu", "memory", "disk", "processes", "shared_memory"),
        "the subprocess runtime sets no limits; remove this key, or use another runtime, such as bwrap",
    )

    type: str = "subprocess"


AbsolutePath = Annotated[str, Field(pattern="^/")]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class SandboxConfig(RuntimeConfig):
    """The limits that every sandboxed runtime takes. One that is unset takes the task's value, if the task has one."""

    cpu: Omitted[Annotated[Amount, Field(ge=0.01)]] = None
    memory: Omitted[Amount] = None
    """The memory limit, in GiB."""
    disk: Omitted[Annotated[Amount, Field(ge=0.001)]] = None
    """The limit on the box's own files, in GiB."""
    processes: Omitted[Annotated[int, Field(ge=16, le=2**22)]] = None
    """The limit on processes and threads together."""
    shared_memory: Omitted[Amount] = None
    """The size of /dev/shm, in GiB."""


class BwrapConfig(SandboxConfig):
    misplaced: ClassVar[dict[str, str]] = {
        "image": "bwrap uses the host's programs; remove this key, or use docker or podman"
    }

    type: str = "bwrap"
    workdir: Omitted[AbsolutePath] = None
    network: bool = False
    """Whether the box shares the host's network, including its loopback interface."""


class ImageConfig(SandboxConfig):
    """The keys of every runtime that starts boxes from images. One that is unset takes the task's value, if any."""

    image: Omitted[Annotated[str, Field(min_length=1)]] = None
    """An image's name, or the path of a Dockerfile. A value that starts with "/" or "." is a path."""
    workdir: Omitted[AbsolutePath] = None
    network: Omitted[bool] = None

    # `network` is serialized as `allow`, because verifiers uses that name and refuses a record with an unknown key.
    @model_serializer(mode="wrap")
    def _write_allow(self, write: SerializerFunctionWrapHandler) -> dict[str, Any]:
        table = write(self)
        if "network" in table:
            table["allow"] = ["*"] if table.pop("network") else []
        return table

    @model_validator(mode="wrap")
    @classmethod
    def _read_allow(cls, data: Any, read: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(data, dict) and data.get("allow") in ([], ["*"]):
            data = {key: value for key, value in data.items() if key != "allow"} | {"network": bool(data["allow"])}
        return read(data)

    @property
    def dockerfile(self) -> str | None:
        return self.image if self.image and self.image.startswith(("/", ".")) else None


class ContainerConfig(ImageConfig):
    """The config of docker and podman."""

    type: str = "docker"


Text = Annotated[str, Field(min_length=1)]
Arch = Literal["amd64", "arm64"]


class RemoteConfig(ImageConfig):
    """The keys of every runtime whose boxes are at a provider."""

    gpu: Omitted[Annotated[str, Field(pattern=r"^([A-Za-z][\w./!+-]*(:[1-9]\d*)?|[1-9]\d*)$")]] = None
    """A type, a type and a count as in "A100:2", or a count."""
    lifetime: MayChange[Omitted[Annotated[float, Field(ge=60, le=30 * 86400)]]] = None
    """The seconds after which the provider ends a box, whatever happens."""
    creates_per_second: MayChange[Omitted[Amount]] = None
    """The most boxes that the whole fleet asks this account for in a second."""


class PrimeConfig(RemoteConfig):
    type: str = "prime"
    region: MayChange[Omitted[Text]] = None
    arch: Omitted[Arch] = None


class ModalConfig(RemoteConfig):
    type: str = "modal"
    region: MayChange[Omitted[Text]] = None
    lifetime: MayChange[Omitted[Annotated[float, Field(ge=60, le=86400)]]] = None


KubernetesName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$", max_length=253)]


class KubernetesConfig(RemoteConfig):
    type: str = "kubernetes"
    arch: Omitted[Arch] = None
    context: MayChange[Omitted[Text]] = None
    namespace: MayChange[Omitted[KubernetesName]] = None
    kit_claim: MayChange[Omitted[KubernetesName]] = None
    """A PersistentVolumeClaim that many pods can mount, so that the kit is uploaded only once."""
    pod: Omitted[dict[str, Any]] = None
    """Fields to merge into each pod's spec."""
    container: Omitted[dict[str, Any]] = None
    """Fields to merge into the pod's container."""


class WireRuntimeConfig(Loose):
    """Any runtime's config, read without its plugin."""

    type: str = "subprocess"


def narrow_runtime(value: Any) -> Any:
    """Validate a table with the model of the runtime that it names."""
    if isinstance(value, WireRuntimeConfig):
        value = value.model_dump()
    if not isinstance(value, dict):
        return value
    name = str(value.get("type", "subprocess"))
    return find_config_type("runtime", name).model_validate({**value, "type": name})
