"""Sets the config's `mode` and `config_options` on a new ACP session, and refuses what the agent does not offer."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ...configs.harness import AcpSessionConfig
from ...schemas.encoding import dig, encode
from ..failures import ProtocolError, Unsupported
from ..redaction import head
from .connection import Connection

Value = str | bool


@dataclass(frozen=True)
class _Option:
    values: list[Value]
    current: Any
    is_mode: bool


def client_capabilities(config: AcpSessionConfig) -> dict[str, Any]:
    """Return what `initialize` must offer for the config's options. An agent shows boolean ones only if asked to."""
    has_boolean = any(isinstance(value, bool) for value in (config.config_options or {}).values())
    return {"session": {"configOptions": {"boolean": {}}}} if has_boolean else {}


async def configure(connection: Connection, config: AcpSessionConfig, created: dict[str, Any]) -> None:
    """Apply the config to the session, given the answer to `session/new`. Raises Unsupported."""
    session, options = {"sessionId": created["sessionId"]}, _options_in(created)
    wanted, mode = dict(config.config_options or {}), config.mode
    modes = _texts(dig(created, "modes", "availableModes"), "id")
    mode_option = next((name for name, option in options.items() if option.is_mode), None)
    if mode is not None:
        offered = modes or (options[mode_option].values if mode_option else [])
        if mode not in offered:
            raise Unsupported(f"the agent has no mode {mode!r}; {_choose('harness.mode', offered)}")
        if mode_option and wanted.get(mode_option, mode) != mode:
            raise Unsupported(f"harness.mode and harness.config_options.{mode_option} name two modes; remove one")
        # ACP is replacing modes by a config option, so an agent may have only that.
        if mode_option and not modes:
            wanted[mode_option] = mode
    await _set_options(connection, session, wanted, options)
    # The mode comes last, because a change of another option may reset it.
    if mode is not None and modes:
        await _ask(connection, "session/set_mode", {**session, "modeId": mode}, f"the mode {mode!r}")


async def _set_options(
    connection: Connection, session: dict[str, str], wanted: dict[str, Value], options: dict[str, _Option]
) -> None:
    """Set the options in the agent's order, and read its list again after each.

    One option may decide what another offers, as a model does for its levels of effort.
    """
    pending = dict(wanted)
    while pending:
        name = next((name for name, option in options.items() if pending.get(name) in option.values), None)
        if name is None:
            raise Unsupported(_not_offered(*next(iter(pending.items())), options))
        value = pending.pop(name)
        params = {**session, "configId": name, "value": value} | ({"type": "boolean"} if type(value) is bool else {})
        result = await _ask(connection, "session/set_config_option", params, f"{name} = {_shown([value])}")
        if not isinstance(dig(result, "configOptions"), list):
            raise ProtocolError("the agent's answer to session/set_config_option has no configOptions")
        options = _options_in(result)
    for name, value in wanted.items():
        if name not in options or options[name].current != value:
            now = f"reports {_shown([options[name].current])}" if name in options else "no longer offers the option"
            raise Unsupported(
                f"the agent was given {name} = {_shown([value])}, but {now}; "
                "choose harness.config_options that it allows together"
            )


async def _ask(connection: Connection, method: str, params: dict[str, Any], what: str) -> Any:
    response = await connection.response(connection.send_request(method, params))
    if response.get("error") is not None:
        raise Unsupported(
            f"the agent refused {what}; choose another. In full, {connection.describe_error(method, response)}"
        )
    return response.get("result")


def _options_in(result: dict[str, Any]) -> dict[str, _Option]:
    """Return the result's config options by id. ACP tells clients to ignore those of an unknown type."""
    options = {}
    for option in _listed(result.get("configOptions")):
        if isinstance(name := dig(option, "id"), str) and option.get("type") in ("select", "boolean"):
            entries = _listed(option.get("options"))
            grouped = [entry for group in entries for entry in _listed(dig(group, "options"))]
            values = [True, False] if option["type"] == "boolean" else _texts(entries + grouped, "value")
            options[name] = _Option(list(values), option.get("currentValue"), option.get("category") == "mode")
    return options


def _not_offered(name: str, value: Value, options: dict[str, _Option]) -> str:
    if name in options:
        choice = _choose(f"harness.config_options.{name}", options[name].values)
        return f"the agent's option {name!r} has no value {_shown([value])}; {choice}"
    remedy = f"the keys of harness.config_options can be {_shown(options)}"
    return f"the agent has no option {name!r}; {remedy if options else _choose('harness.config_options', [])}"


def _choose(key: str, offered: Iterable[Value]) -> str:
    return f"set {key} to one of {shown}" if (shown := _shown(offered)) else f"it offers none, so remove {key}"


def _shown(values: Iterable[Any]) -> str:
    """Return the values as a config has them, so that `true` and `"true"` can be told apart."""
    return head(", ".join(encode(value).decode() for value in values), 6000)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _texts(entries: Any, key: str) -> list[str]:
    return [text for entry in _listed(entries) if isinstance(text := dig(entry, key), str)]
