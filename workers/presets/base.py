"""The base class of the presets. It finds the agent's program, and starts a session from the preset's LaunchPlan."""

import json
import shlex
import shutil
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from ...configs.presets import PresetConfig
from ...configs.registry import PRESETS
from ..failures import NotInstalled, Unsupported
from ..harnesses.acp import PLAIN, AcpSession, Dialect
from ..harnesses.base import Harness, HarnessSession, SessionContext
from ..runtimes.base import Needs, Runtime
from .compile_cache import preload_script
from .packages import Packages

PresetConfigT = TypeVar("PresetConfigT", bound=PresetConfig)

KEY_VARIABLE = "OPENAI_API_KEY"
PROVIDER = "rollstream"
"""The provider name under which an agent's own config lists the gateway."""


@dataclass(frozen=True)
class LaunchContext:
    """The values that `Preset.declare` needs: the model, the gateway's address and key, and paths in the box."""

    context: SessionContext
    compile_caches: Mapping[str, Path] = field(default_factory=dict)
    """By program, the compile caches that this session uses."""

    @property
    def model(self) -> str:
        return self.context.env["OPENAI_MODEL"]

    @property
    def base_url(self) -> str:
        return self.context.env["OPENAI_BASE_URL"]

    @property
    def key(self) -> str:
        return self.context.env[KEY_VARIABLE]

    def path(self, name: str) -> str:
        """Return the path of a file in the agent's private HOME, which is removed with the box."""
        return f"{self.context.box.home}/{name}"

    def mcp_table(self) -> dict[str, dict[str, Any]]:
        """Return the task's MCP servers by name, in the form that most agents' config files use."""
        if any(server.get("type") == "sse" or server.get("headers") for server in self.context.mcp_servers):
            raise Unsupported("this agent is given no MCP server that has headers or the transport sse; use another")
        return {
            server["name"]: {"url": server["url"]}
            if "url" in server
            else {
                "command": server["command"],
                "args": server["args"],
                "env": {item["name"]: item["value"] for item in server["env"]},
            }
            for server in self.context.mcp_servers
        }


@dataclass(frozen=True)
class LaunchPlan:
    """How to start an agent: its arguments, environment variables and config files."""

    args: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, Any] = field(default_factory=dict)
    """The files to write, by their path under HOME. A value that is not a string is written as JSON."""
    dialect: Dialect = PLAIN
    mcp_in_config: bool = False
    """Whether `files` configures the MCP servers. If so, they are left out of `session/new`."""


class Preset(Harness[PresetConfigT]):
    """The harness of one third-party agent. A subclass sets `program` and `packages` or `source`, and has `declare`."""

    takes_images = takes_mcp_servers = only_relays = True

    program: ClassVar[str]
    needs_bash: ClassVar[bool] = False
    """Whether to check that the box has bash. Without bash, such an agent runs on while all its commands fail."""
    packages: ClassVar[Packages | None] = None
    """What `rollstream harness install` installs. None if the agent is not on npm or PyPI."""
    source: ClassVar[str] = ""
    """For an agent without `packages`: where it is published, and the version that this preset is written for."""
    tested: ClassVar[str] = "run by make test-agents"
    """How this preset is tested, as `rollstream harness list` shows it."""

    @abstractmethod
    def declare(self, launch: LaunchContext) -> LaunchPlan:
        """Return how to start the agent so that it uses the gateway and the task's MCP servers."""

    def check_host(self) -> None:
        if self.installation or self.own_copy:
            return
        if self.config.program:
            raise NotInstalled(f"{self.config.program!r} is not an executable program; correct harness.program")
        remedy = f"run `rollstream harness install {self.config.id}`" if self.packages else self.how_to_get()
        raise NotInstalled(f"{self.config.id} is not installed on this host; {remedy}")

    @classmethod
    def how_to_get(cls) -> str:
        """Return instructions for installing an agent that has no `packages`."""
        return f"get {cls.source}, and put {cls.program!r} on PATH or name it in harness.program"

    @property
    def installation(self) -> Packages | None:
        """The installed packages to run, or None if they are not installed or `harness.program` is set."""
        return self.packages if self.packages and not self.config.program and self.packages.installed else None

    @property
    def own_copy(self) -> str | None:
        """The path of the user's own copy of the program, from `harness.program` or PATH, or None."""
        found = shutil.which(self.config.program or self.program)
        return found and str(Path(found).absolute())

    def needs(self) -> Needs:
        if installation := self.installation:
            return Needs(code=(str(installation.folder),), interpreters=(str(installation.interpreter),))
        return Needs.of_command([self.own_copy or self.program])

    def argv(self, launch: LaunchContext, program: str) -> list[str]:
        """Return the command that runs one of the agent's programs in the box."""
        if installation := self.installation:
            box = launch.context.box
            interpreter, script = str(installation.interpreter), str(installation.script(program))
            options = [f"--require={launch.path(_preload_of(program))}"] if program in launch.compile_caches else []
            return [box.host_program(interpreter), *options, box.host_path(script)]
        return [self.own_copy or program] if program == self.program else [program]

    def _compile_caches(self, box: Runtime) -> dict[str, Path]:
        """Node finds a module's entry by its path, so a cache is of no use in a box that has the agent at another."""
        caches = self.installation.compile_caches() if self.installation else {}
        return {program: cache for program, cache in caches.items() if box.host_path(str(cache)) == str(cache)}

    def script(self, launch: LaunchContext, program: str) -> str:
        """Return a shell script that runs the command of `argv`, for an agent that needs a single executable path."""
        return f'#!/bin/sh\nexec {shlex.join(self.argv(launch, program))} "$@"\n'

    def settings(self, ours: dict[str, Any]) -> dict[str, Any]:
        """Return the preset's settings for the agent, with the config's `harness.settings` merged over them."""
        return merged(ours, self.config.settings)

    async def open_session(self, context: SessionContext) -> HarnessSession:
        self.check_host()
        if self.needs_bash and (await context.box.run(["sh", "-c", "command -v bash"])).exit_code:
            raise NotInstalled(f"{self.config.id} runs its commands in bash, which the box lacks; add it to the image")
        launch = LaunchContext(context, self._compile_caches(context.box))
        plan = self.declare(launch)
        files = {name: item if isinstance(item, str) else json.dumps(item) for name, item in plan.files.items()}
        for program, cache in launch.compile_caches.items():
            files[_preload_of(program)] = preload_script(cache, launch.path(_preload_of(program)))
        await context.box.write_files(context.box.home, files)
        servers = () if plan.mcp_in_config else context.mcp_servers
        context = replace(context, env={**plan.env, **context.env}, mcp_servers=servers)
        argv = [*self.argv(replace(launch, context=context), self.program), *plan.args, *self.config.args]
        return await self.start(context, plan.dialect, argv)

    async def start(self, context: SessionContext, dialect: Dialect, argv: Sequence[str]) -> HarnessSession:
        """Launch the agent and return its session. A preset overrides this if it needs its own session class."""
        return await AcpSession(context, self.config, dialect).start(argv)


def _preload_of(program: str) -> str:
    return f".rollstream/{program}.cjs"


def default_preset(name: str) -> Preset[PresetConfig]:
    """Return the built-in preset of that name with its default config, to check or install its program."""
    return PRESETS[name].load()(PRESETS[name].config_type()(id=name))


def merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with the values of `over`. Tables that both have are merged in the same way."""
    return base | {
        key: merged(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in over.items()
    }
