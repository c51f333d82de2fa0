"""Fits a request in the neutral form to an endpoint's API, and the answer's tool calls to the agent's tools."""

import hashlib
import re
from collections.abc import Mapping

from msgspec.structs import replace

from ...schemas.encoding import dig, parse_object
from ...schemas.messages import ToolCall
from .apis.base import EndpointApi
from .apis.neutral import (
    TEXT_ARGUMENT,
    Json,
    PromptMessage,
    Request,
    Tool,
    Untranslatable,
    as_text,
    given,
    valid_arguments,
)
from .endpoints.caller import Caller
from .exchange import Exchange

AGENTS_TOOLS = ("function", "custom", "tool_search")
"""The kinds of tool that the agent runs. The others are run by one provider, and no other has them."""

# The names and ids that all providers take.
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_TEXT_SCHEMA = {
    "type": "object",
    "properties": {TEXT_ARGUMENT: {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": [TEXT_ARGUMENT],
}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _function_name(name: str, taken: Mapping[str, Tool] = {}) -> str:
    plain = name.replace(".", "__")
    if _NAME.fullmatch(plain) and plain not in taken:
        return plain
    return f"t_{re.sub(r'[^A-Za-z0-9_-]', '_', plain)[-48:]}_{_digest(name)}"


def _results_after_their_calls(messages: list[PromptMessage]) -> list[PromptMessage]:
    """Responses lets other messages stand between a tool call and its result. The other APIs do not."""
    groups: list[list[PromptMessage]] = []
    group_of: dict[str | None, list[PromptMessage]] = {}
    for message in messages:
        if message.call_id in group_of:
            group_of[message.call_id].append(message)
        else:
            groups.append([message])
            for call in message.calls:
                group_of[call.id] = groups[-1]
    return [message for group in groups for message in group]


class Translation:
    """One request, as the endpoint gets it."""

    def __init__(
        self,
        api: EndpointApi,
        request: Request,
        model: str,
        sampling: Json,
        opaque: Mapping[int, object] = {},
        providers_ids: frozenset[str] | set[str] = frozenset(),
    ) -> None:
        """Raises Untranslatable, or one of MALFORMED.

        `sampling` is the config's, which replaces the request's and is never left out. `opaque` is what the provider
        wants back, by the position of its message. `providers_ids` are tool call ids that the provider itself gave.
        """
        if kind := next((kind for message in request.messages for kind in message.untranslatable), None):
            raise Untranslatable(f"content of the type {kind!r}")
        if any(it.role in ("system", "assistant") and it.parts and it.pictures for it in request.messages):
            raise Untranslatable("a picture in a system message or in an answer")
        self.left_out = {*request.left_out, *(hint for message in request.messages for hint in message.hints)}
        """The names of what the agent sent and the endpoint does not get."""
        self._api, self._model, self._sampling = api, model, sampling
        self._request, self._opaque, self._providers_ids = request, opaque, providers_ids
        self._tools: dict[str, Tool] = {}
        """The agent's tools, by the names that the model knows them by."""
        self._choose_tools()
        self._names = {tool.name: name for name, tool in self._tools.items()}
        self._ids: set[str] = set()
        self.body = self._write(with_opaque=True)

    def exchange(self, caller: Caller) -> Exchange:
        configured = self._api.with_sampling({}, self._sampling)
        has_limit = self._sampling.keys() & {"max_tokens", "max_completion_tokens"}
        optional = [
            name
            for name in self._api.optional_fields
            if dig(configured, *name.split(".")) is None and not (has_limit and name.startswith("max_"))
        ]
        has_opaque = self._opaque or any(message.reasoning for message in self._request.messages)
        without_opaque = (lambda: self._write(with_opaque=False)) if has_opaque else None
        return Exchange(caller, self._api, self.body, optional, without_opaque)

    def call_for_agent(self, call: ToolCall, spare_id: str) -> tuple[ToolCall, Tool | None]:
        """Return one of the model's tool calls as the agent must get it, and the agent's tool that it calls."""
        tool, arguments = self._tools.get(call.name), call.arguments
        if tool and tool.kind == "custom" and isinstance(text := dig(parse_object(arguments), TEXT_ARGUMENT), str):
            arguments = text
        elif not arguments.strip():
            arguments = "{}"
        # Some servers give no id, or the same one in every answer. Agents need them to differ.
        call_id = call.id if call.id and call.id not in self._ids else spare_id
        self._ids.add(call_id)
        return ToolCall(id=call_id, name=tool.name if tool else call.name, arguments=arguments), tool

    def _choose_tools(self) -> None:
        request = self._request
        offered = [it for it in request.tools if request.forced_tool or it.name in (request.allowed_tools or [it.name])]
        for tool in offered:
            if tool.kind in AGENTS_TOOLS:
                self._tools[_function_name(tool.name, self._tools)] = tool
            else:
                self.left_out.add(f"the tool {tool.kind}")
        # A request that has only a provider's tool, or demands it, is there for that tool. Without it the model would
        # make up what the tool was to find.
        names = {tool.name for tool in self._tools.values()}
        if (offered and not names) or (request.forced_tool and request.forced_tool not in names):
            raise Untranslatable(f"the tool {request.forced_tool or offered[0].kind!r}")

    def _function(self, name: str, tool: Tool) -> Tool:
        """Return the tool as a function, the one kind of tool that every model has."""
        fields, description = tool.fields, tool.fields.get("description")
        if tool.namespace_description:
            description = f"{tool.namespace_description}\n\n{description or ''}"
        known = ("type", "name", "description", "parameters", "strict", "execution", "defer_loading")
        self.left_out.update(f"tools.{key}" for key in fields.keys() - known if fields[key])
        # The model can still follow a custom tool's grammar, though nothing enforces it.
        if grammar := dig(fields, "format", "definition") or dig(fields, "format", "grammar", "definition"):
            description = f"{description or ''}\n\nThe text in `{TEXT_ARGUMENT}` must follow this grammar:\n{grammar}"
        schema = {"type": "object", "properties": {}} | (fields.get("parameters") or {})
        schema = _TEXT_SCHEMA if tool.kind == "custom" else schema
        return Tool(
            "function",
            given(name=name, description=description, parameters=schema, strict=fields.get("strict") or None),
        )

    def _write(self, with_opaque: bool) -> Json:
        api, asked = self._api, self._request
        self.left_out.update(asked.sampling.keys() - api.sampling_keys - self._sampling.keys())
        sampling = {key: value for key, value in (asked.sampling | self._sampling).items() if key in api.sampling_keys}
        request = replace(
            asked,
            messages=_results_after_their_calls(self._messages(with_opaque)),
            tools=[self._function(name, tool) for name, tool in self._tools.items()],
            allowed_tools=[self._names[asked.forced_tool]] if asked.forced_tool else [],
            sampling=sampling,
            left_out=[],
        )
        body = api.with_sampling(api.write_request(request), self._sampling) | {"model": self._model}
        self.left_out.update(set(request.left_out) - self._sampling.keys())
        return body

    def _messages(self, with_opaque: bool) -> list[PromptMessage]:
        messages, new_ids = [], {}
        self._ids.clear()
        for position, message in enumerate(self._request.messages):
            if message.role == "assistant":
                calls = []
                for call in message.calls:
                    calls.append(self._call_for_model(call, position))
                    new_ids[call.id] = calls[-1].id
                # What is kept has the reasoning in the provider's own form, so the agent's copy is not needed.
                reasoning = message.reasoning if with_opaque and position not in self._opaque else ""
                opaque = self._opaque.get(position) if with_opaque else None
                message = replace(message, calls=calls, reasoning=reasoning, opaque=opaque)
            elif (new_id := new_ids.get(message.call_id, message.call_id)) != message.call_id:
                message = replace(message, call_id=new_id)
            messages.append(message)
        return messages

    def _call_for_model(self, call: ToolCall, position: int) -> ToolCall:
        name = self._names.get(call.name) or _function_name(call.name)
        is_custom = name in self._tools and self._tools[name].kind == "custom"
        arguments = as_text({TEXT_ARGUMENT: call.arguments}) if is_custom else valid_arguments(call.arguments)
        is_usable = call.id not in self._ids and (call.id in self._providers_ids or _ID.fullmatch(call.id))
        call_id = call.id if is_usable else f"call_{_digest(f'{call.id} {position} {len(self._ids)}')}"
        self._ids.add(call_id)
        if (call_id, name, arguments) == (call.id, call.name, call.arguments):
            return call
        return ToolCall(id=call_id, name=name, arguments=arguments)
