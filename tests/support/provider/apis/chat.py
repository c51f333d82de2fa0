"""Chat completions. The shapes are those of openai-python, src/openai/types/chat."""

from ..script import Call, Conversation, Message, Tool, parse_arguments
from ..state import ApiError
from .base import CREATED, Api, parts_of, pieces

DONE = "data: [DONE]"


class Chat(Api):
    id_prefix = "chatcmpl-"
    reasoning_field = None
    """The name that reasoning has in answers and in the history. None hides it."""
    cap_fields = ("max_completion_tokens", "max_tokens")
    endings = {"length": "length", "refusal": "content_filter"}
    whole_calls = False
    """A tool call is streamed in one chunk."""
    envelope = {}
    """The maker's own fields on each answer and chunk."""

    def read(self):
        body, conversation, system = self.body, Conversation(), []
        if not body["messages"]:
            raise ApiError("'messages' must hold at least one message.", param="messages")
        for message in body["messages"]:
            parts = parts_of(message.get("content"))
            text = "".join(part["text"] for part in parts if part["type"] == "text")
            if message["role"] in ("system", "developer"):
                system.append(text)
            elif message["role"] in ("user", "assistant", "tool"):
                images = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
                calls = [_read_call(call) for call in message.get("tool_calls") or []]
                call_id, reasoning = message.get("tool_call_id"), message.get(self.reasoning_field) or ""
                conversation.messages.append(Message(message["role"], text, images, calls, call_id, reasoning))
            else:
                raise ApiError(f"Invalid value: '{message['role']}' is not a role.", param="messages")
        conversation.system = "\n\n".join(system)
        conversation.tools = [_read_tool(tool) for tool in body.get("tools") or []]
        conversation.tool_choice = _read_choice(body.get("tool_choice"))
        conversation.schema = _read_format(body.get("response_format") or {"type": "text"})
        conversation.max_tokens = next((body[name] for name in self.cap_fields if body.get(name) is not None), None)
        return conversation

    @property
    def wants_usage(self):
        return bool((self.body.get("stream_options") or {}).get("include_usage"))

    def finish_reason(self, answer):
        return self.endings.get(answer.ending, answer.ending) or ("tool_calls" if answer.calls else "stop")

    def usage(self, usage):
        counts = {"prompt_tokens": usage.input, "completion_tokens": usage.output}
        counts["total_tokens"] = usage.input + usage.output
        if self.reports_cached:
            counts["prompt_tokens_details"] = {"cached_tokens": usage.cached}
        if self.reports_reasoning:
            counts["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning}
        return counts

    def call(self, answer, call):
        if call.custom:
            return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": call.text}}
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.text}}

    def message(self, answer):
        message = {"role": "assistant", "content": answer.text or (None if answer.calls else "")}
        if answer.reasoning and self.reasoning_field:
            message[self.reasoning_field] = answer.reasoning
        if answer.calls:
            message["tool_calls"] = [self.call(answer, call) for call in answer.calls]
        return message

    def choice(self, answer, finish_reason, **content):
        return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}

    def wrap(self, answer, choices, **more):
        kind = "chat.completion.chunk" if self.streams else "chat.completion"
        head = {"id": answer.id, "object": kind, "created": CREATED, "model": self.model}
        return head | self.envelope | {"choices": choices} | more

    def whole(self, answer):
        choice = self.choice(answer, self.finish_reason(answer), message=self.message(answer))
        return self.wrap(answer, [choice], usage=self.usage(answer.usage))

    def chunk(self, answer, delta, finish_reason=None, **more):
        return self.wrap(answer, [self.choice(answer, finish_reason, delta=delta)], **more)

    def opening(self, answer):
        return [self.chunk(answer, {"role": "assistant", "content": ""})]

    def reasoning_deltas(self, answer):
        return [{self.reasoning_field: piece} for piece in pieces(answer.reasoning) if self.reasoning_field]

    def text_deltas(self, answer):
        return [{"content": piece} for piece in pieces(answer.text)]

    def call_deltas(self, answer):
        for index, call in enumerate(answer.calls):
            whole = {"index": index, **self.call(answer, call)}
            if self.whole_calls:
                yield {"tool_calls": [whole]}
                continue
            kind, field = ("custom", "input") if call.custom else ("function", "arguments")
            yield {"tool_calls": [whole | {kind: {"name": call.name, field: ""}}]}
            yield from ({"tool_calls": [{"index": index, kind: {field: piece}}]} for piece in pieces(call.text))

    def content(self, answer):
        deltas = [*self.reasoning_deltas(answer), *self.text_deltas(answer), *self.call_deltas(answer)]
        return [self.chunk(answer, delta) for delta in deltas]

    def closing(self, answer):
        usage = [self.wrap(answer, [], usage=self.usage(answer.usage))] if self.wants_usage else []
        return [self.chunk(answer, {}, self.finish_reason(answer)), *usage]

    def failure(self, answer, error):
        return [{"error": {"message": error.message, "type": error.type, "param": error.param, "code": error.code}}]

    def stream(self, answer):
        return [*self.opening(answer), *self.content(answer), *self.closing(answer), DONE]

    def failed_stream(self, answer, error):
        return [*self.opening(answer), *self.content(answer), *self.failure(answer, error)]


def _read_call(call):
    if call.get("type") == "custom":
        return Call(call["custom"]["name"], call["custom"]["input"], id=call["id"], custom=True)
    return Call(call["function"]["name"], parse_arguments(call["function"]["arguments"]), id=call["id"])


def _read_tool(tool):
    custom = tool["type"] == "custom"
    it = tool["custom" if custom else "function"]
    return Tool(it["name"], it.get("parameters"), None, custom, it.get("description") or "", it.get("strict"))


def _read_choice(choice):
    if choice in (None, "auto", "none", "required"):
        return choice
    chosen = choice[choice["type"]]
    return chosen["mode"] if choice["type"] == "allowed_tools" else chosen["name"]


def _read_format(format):
    if format["type"] == "json_schema":
        return format["json_schema"].get("schema", {})
    return {"text": None, "json_object": {"type": "object"}}[format["type"]]
