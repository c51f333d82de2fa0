"""Google's Gemini API. Only agents speak it here: as a provider, Gemini is reached through its chat completions."""

import re
import secrets
from typing import Any

from ....schemas.encoding import encode
from ....schemas.messages import ToolCall, Usage, image_part
from ...failures import ContextExceeded, Failure
from .base import NO_USAGE, Api, Writer
from .neutral import (
    Ending,
    Json,
    PromptMessage,
    Request,
    Tool,
    Untranslatable,
    arguments_object,
    as_text,
    effort_for,
    given,
)

_FINISH_REASONS = {"length": "MAX_TOKENS", "refusal": "SAFETY"}
_TOOL_CHOICES = {"ANY": "required", "NONE": "none"}
_STATUSES = {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED", 404: "NOT_FOUND", 429: "RESOURCE_EXHAUSTED"}
_SAMPLING = {
    "temperature": "temperature",
    "topP": "top_p",
    "topK": "top_k",
    "maxOutputTokens": "max_tokens",
    "stopSequences": "stop",
    "seed": "seed",
    "presencePenalty": "presence_penalty",
    "frequencyPenalty": "frequency_penalty",
}
_OPTIONS = ("model", "stream", "contents", "systemInstruction", "tools", "toolConfig", "generationConfig")
_GENERATION = ("thinkingConfig", "responseMimeType", "responseSchema", "responseJsonSchema", "candidateCount")
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")


def _camel(table: Json | None) -> Json:
    """Return a table with its keys in camel case. The API takes snake case too, and Google's clients mix them."""
    return {
        re.sub(r"_([a-z])", lambda match: match[1].upper(), key) if "_" in key else key: value
        for key, value in (table or {}).items()
        if value is not None
    }


def _section(table: Json, *path: str) -> Json:
    """Return the nested table at that path, or an empty one."""
    return _section(_camel(table).get(path[0]) or {}, *path[1:]) if path else _camel(table)


def _json_schema(schema: Json) -> Json:
    """Convert the API's own kind of schema, which has upper-case types and counts as text, to JSON Schema."""
    converted = _camel(schema)
    converted.pop("propertyOrdering", None)
    converted |= {key: int(converted[key]) for key in _COUNTS if key in converted}
    is_nullable = converted.pop("nullable", False)
    if kind := converted.get("type"):
        converted["type"] = [kind.lower(), "null"] if is_nullable else kind.lower()
    if "properties" in converted:
        converted["properties"] = {name: _json_schema(it) for name, it in converted["properties"].items()}
    if "items" in converted:
        converted["items"] = _json_schema(converted["items"])
    if "anyOf" in converted:
        converted["anyOf"] = list(map(_json_schema, converted["anyOf"]))
    return converted


def _schema_in(table: Json, name: str, json_name: str) -> Json | None:
    return table.get(json_name) or (_json_schema(table[name]) if name in table else None)


def _parts(content: Json) -> list[Json]:
    return list(map(_camel, content.get("parts") or []))


def _add_part(message: PromptMessage, part: Json) -> None:
    data = _camel(part.get("inlineData") or part.get("fileData"))
    is_picture = data.get("mimeType", "").startswith("image/")
    if "text" in part and part.get("thought"):
        message.reasoning += part["text"]
    elif "text" in part:
        message.add_text(part["text"])
    elif call := part.get("functionCall"):
        arguments = as_text(call.get("args") or {})
        message.calls.append(ToolCall(id=call.get("id") or "", name=call["name"], arguments=arguments))
    elif is_picture and "data" in data:
        # Google's Python client writes the URL-safe kind of base64, which a data URL cannot hold.
        encoded = data["data"].replace("-", "+").replace("_", "/")
        message.parts.append(image_part(f"data:{data['mimeType']};base64,{encoded}"))
    elif is_picture:
        message.parts.append(image_part(as_text(data["fileUri"])))
    elif kinds := part.keys() - {"thought", "thoughtSignature"}:
        message.add_untranslatable(data.get("mimeType") or min(kinds), part)


def _read_result(response: Json, unanswered: list[ToolCall]) -> PromptMessage:
    """Ids are optional in this API, so a result with no known id answers the first open call of its name."""
    by_id = [call for call in unanswered if call.id == response.get("id")]
    call = next(iter(by_id or (call for call in unanswered if call.name == response.get("name"))), None)
    if call:
        unanswered.remove(call)
    result, output = (
        PromptMessage("tool", call_id=call.id if call else response.get("id") or ""),
        response.get("response") or {},
    )
    result.add_text(next(iter(output.values())) if list(output) in (["output"], ["result"]) else output)
    for part in _parts(response):
        _add_part(result, part)
    return result


class CandidateWriter(Writer):
    def __init__(self, request: Json, model: str) -> None:
        super().__init__(request, model)
        self._common = {"modelVersion": model, "responseId": secrets.token_hex(12)}
        self._parts: list[Json] = []
        self._shows_thoughts = _section(request, "generationConfig", "thinkingConfig").get("includeThoughts")

    def keep_alive(self) -> bytes:
        # Google's Python client takes a comment for an error.
        return b"\n\n"

    def _chunk(self, parts: list[Json], **more: Any) -> Json:
        return self._common | {"candidates": [{"index": 0, "content": {"role": "model", "parts": parts}, **more}]}

    def _add_part(self, part: Json) -> None:
        self._send(self._chunk([part]))
        last = self._parts[-1] if self._parts else {}
        if "text" in part and last.keys() == part.keys():
            last["text"] += part["text"]
        else:
            self._parts.append(part)

    def add_reasoning(self, text: str) -> None:
        if self._shows_thoughts:
            self._add_part({"text": text, "thought": True})

    def add_text(self, text: str) -> None:
        self._add_part({"text": text})

    def add_call(self, call: ToolCall, tool: Tool | None) -> None:
        self._add_part({"functionCall": {"id": call.id, "name": call.name, "args": arguments_object(call.arguments)}})

    def finish(self, ending: Ending, usage: Usage | None) -> Json:
        usage, reason = usage or NO_USAGE, _FINISH_REASONS.get(ending, "STOP")
        counts = given(
            promptTokenCount=usage.input_tokens,
            cachedContentTokenCount=usage.cached_input_tokens,
            candidatesTokenCount=usage.completion_tokens - (usage.reasoning_tokens or 0),
            thoughtsTokenCount=usage.reasoning_tokens,
            totalTokenCount=usage.input_tokens + usage.completion_tokens,
        )
        self._send(self._chunk([{"text": ""}], finishReason=reason) | {"usageMetadata": counts})
        return self._chunk(self._parts or [{"text": ""}], finishReason=reason) | {"usageMetadata": counts}

    def fail(self, error: Json) -> None:
        # Google's clients look for an error as bare JSON, outside any event.
        self._events.append(encode(error) + b"\n")


class GeminiApi(Api):
    name = "Gemini's API"
    path = "/models/MODEL:generateContent"
    writer_type = CandidateWriter

    def split_prompt(self, request: Json) -> list[list[Json]]:
        """A piece is one answer of the model, which a client may store chunk by chunk, and all up to the next."""
        request = _camel(request)
        system = request.get("systemInstruction")
        pieces: list[list[Json]] = [[system | {"role": "system"}]] if system else []
        was_model = None
        for content in request["contents"]:
            is_model = content.get("role") == "model"
            if was_model is None or (is_model and not was_model):
                pieces.append([])
            pieces[-1].append(content)
            was_model = is_model
        return pieces

    def read_piece(self, piece: list[Json]) -> list[PromptMessage]:
        answer, messages = PromptMessage("assistant"), []
        for part in (part for content in piece if content.get("role") == "model" for part in _parts(content)):
            _add_part(answer, part)
        for number, call in enumerate(answer.calls):
            call.id = call.id or f"call_{number}"
        unanswered = list(answer.calls)
        for content in (content for content in piece if content.get("role") != "model"):
            rest = PromptMessage("system" if content.get("role") == "system" else "user")
            for part in _parts(content):
                if "functionResponse" in part:
                    messages.append(_read_result(part["functionResponse"], unanswered))
                else:
                    _add_part(rest, part)
            messages += [rest] if rest.parts else []
        return [answer, *messages] if piece[0].get("role") == "model" else messages

    def read_tools(self, request: Json) -> list[Tool]:
        tools = []
        for group in map(_camel, request.get("tools") or []):
            for declared in map(_camel, group.pop("functionDeclarations", [])):
                parameters = _schema_in(declared, "parameters", "parametersJsonSchema")
                fields = given(name=declared["name"], description=declared.get("description"), parameters=parameters)
                tools.append(Tool("function", fields))
            tools += [Tool(kind, {}) for kind in group]
        return tools

    def read_options(self, request: Json) -> Request:
        request = _camel(request)
        generation = _section(request, "generationConfig")
        several = "candidateCount" if generation.get("candidateCount", 1) > 1 else None
        if name := next(filter((request | generation).get, ("cachedContent", "responseLogprobs")), several):
            raise Untranslatable(name)
        read = Request(stream=bool(request.get("stream")))
        read.leave_out(request, _OPTIONS)
        read.leave_out(generation, (*_SAMPLING, *_GENERATION), "generationConfig.")
        read.sampling = {name: generation[key] for key, name in _SAMPLING.items() if generation.get(key, []) != []}
        if "top_k" in read.sampling:
            read.sampling["top_k"] = int(read.sampling["top_k"])
        thinking = _section(generation, "thinkingConfig")
        if "thinkingLevel" in thinking:
            read.sampling["reasoning_effort"] = thinking["thinkingLevel"].lower()
        elif thinking.get("thinkingBudget", -1) >= 0:  # A budget of -1 leaves it to the model.
            read.sampling["reasoning_effort"] = effort_for(thinking["thinkingBudget"])
        calling = _section(request, "toolConfig", "functionCallingConfig")
        read.tool_choice = _TOOL_CHOICES.get(calling.get("mode", "").upper())
        read.allowed_tools = list(calling.get("allowedFunctionNames", []))
        if (mime_type := generation.get("responseMimeType", "text/plain")) == "application/json":
            schema = _schema_in(generation, "responseSchema", "responseJsonSchema")
            read.output_format = {"name": "answer", "schema": schema} if schema else {}
        elif mime_type != "text/plain":
            raise Untranslatable(f"responseMimeType {mime_type}")
        return read

    def write_error(self, failure: Failure, status: int) -> Json:
        message = str(failure)
        if isinstance(failure, ContextExceeded):
            message = f"The input token count exceeds the maximum number of tokens allowed: {failure}"
        name = _STATUSES.get(status, "UNAVAILABLE" if status >= 500 else "INVALID_ARGUMENT")
        return {"error": {"code": status, "message": message, "status": name}}

    def write_token_count(self, tokens: int) -> Json:
        return {"totalTokens": tokens}
