"""Finds the flow of a run: a built-in one, a plugin's, or a function of the user's own."""

import inspect
from collections.abc import Awaitable, Callable

from ...configs.env import WireEnvConfig
from ...configs.registry import BUILT_IN, DEFAULT_ENV, find_code
from ...schemas.job import RunSpec
from ..failures import NotInstalled
from ..redaction import head
from ..user_code import load_function

Flow = Callable[..., Awaitable[None]]


def is_built_in(env: WireEnvConfig) -> bool:
    return (env.id or DEFAULT_ENV) in BUILT_IN["env"]


def find_flow(spec: RunSpec) -> Flow:
    """Return the run's flow. Raises NotInstalled if it cannot be loaded, or does not take the config's arguments."""
    env = spec.config.env
    name = env.id or DEFAULT_ENV
    if is_built_in(env):
        return find_code("env", name)
    try:
        source = spec.user_file(env.file) if env.file else None
        flow = load_function(name, source) if ":" in name else find_code("env", name)
        if not inspect.iscoroutinefunction(flow):
            raise TypeError("it is not an async function")
        inspect.signature(flow).bind(None, **env.arguments())
    except Exception as error:
        problem = head(f"{type(error).__name__}: {error}", 1000)
        raise NotInstalled(f"env.id: cannot call {name} as `await flow(rollout, **args)` ({problem})") from None
    return flow
