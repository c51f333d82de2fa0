"""The makers' official clients as agents. Each keeps a conversation in its own API, and is driven in the same way."""

import base64
import json
from dataclasses import dataclass, field

from .pictures import RED_URL

SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
ANSWER_SCHEMA = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
RULES = "Follow the rules."
RED = RED_URL.split(",")[1]


@dataclass
class Said:
    text: str
    calls: list
    """Each tool call's id, name and arguments."""
    ending: str
    usage: tuple
    """All input tokens, the cached ones among them, and all output tokens."""
    reasoning: str = ""


@dataclass
class Client:
    """`ask` takes `tools`, `choice` ("none", "required" or a tool's name) and `schema`."""

    origin: str
    key: str
    stream: bool = True
    history: list = field(default_factory=list)


def _openai(client):
    import openai

    return openai.AsyncOpenAI(base_url=f"{client.origin}/v1", api_key=client.key, _strict_response_validation=True)


class Chat(Client):
    path = "/chat/completions"

    def user(self, text, picture=False):
        pictures = [{"type": "image_url", "image_url": {"url": RED_URL}}] * picture
        self.history.append({"role": "user", "content": [{"type": "text", "text": text}, *pictures]})

    def results(self, calls, texts, picture=False):
        for (call_id, _, _), text in zip(calls, texts, strict=True):
            self.history.append({"role": "tool", "tool_call_id": call_id, "content": text})
        if picture:
            self.user("The picture:", picture)

    async def ask(self, tools=True, choice=None, schema=None):
        from openai.lib.streaming.chat import ChatCompletionStreamState

        options = {"model": "any", "messages": [{"role": "system", "content": RULES}, *self.history]}
        if tools:
            options["tools"] = [{"type": "function", "function": {"name": "bash", "parameters": SCHEMA}}]
        if choice:
            options["tool_choice"] = {"type": "function", "function": {"name": choice}} if choice == "bash" else choice
        if schema:
            options["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        async with _openai(self) as sdk:
            if self.stream:
                state, usage = ChatCompletionStreamState(), {"include_usage": True}
                async for chunk in await sdk.chat.completions.create(**options, stream=True, stream_options=usage):
                    state.handle_chunk(chunk)
                completion = state.current_completion_snapshot
            else:
                completion = await sdk.chat.completions.create(**options)
        message, usage = completion.choices[0].message, completion.usage
        calls = [(it.id, it.function.name, it.function.arguments) for it in message.tool_calls or []]
        # Like most agents, it sends back neither the reasoning nor any field that it does not know.
        written = [{"id": id, "type": "function", "function": {"name": n, "arguments": a}} for id, n, a in calls]
        self.history.append(
            {"role": "assistant", "content": message.content} | ({"tool_calls": written} if calls else {})
        )
        return Said(
            message.content or "",
            [(id, name, json.loads(arguments)) for id, name, arguments in calls],
            {"content_filter": "refusal"}.get(reason := completion.choices[0].finish_reason, reason),
            (usage.prompt_tokens, getattr(usage.prompt_tokens_details, "cached_tokens", 0), usage.completion_tokens),
            getattr(message, "reasoning_content", None) or "",
        )


class Responses(Client):
    path = "/responses"

    def _parts(self, text, picture):
        return [{"type": "input_text", "text": text}, *[{"type": "input_image", "image_url": RED_URL}] * picture]

    def user(self, text, picture=False):
        self.history.append({"role": "user", "content": self._parts(text, picture)})

    def results(self, calls, texts, picture=False):
        for number, ((call_id, _, _), text) in enumerate(zip(calls, texts, strict=True)):
            output = self._parts(text, picture) if picture and not number else text
            self.history.append({"type": "function_call_output", "call_id": call_id, "output": output})

    async def create(self, **options):
        async with _openai(self) as sdk:
            if not self.stream:
                return await sdk.responses.create(model="any", **options)
            async with sdk.responses.stream(model="any", **options) as events:
                return [event async for event in events][-1].response

    async def ask(self, tools=True, choice=None, schema=None):
        options = {"instructions": RULES, "input": self.history, "store": False}
        if tools:
            options["tools"] = [{"type": "function", "name": "bash", "parameters": SCHEMA, "strict": False}]
        if choice:
            options["tool_choice"] = {"type": "function", "name": choice} if choice == "bash" else choice
        if schema:
            options["text"] = {"format": {"type": "json_schema", "name": "answer", "schema": schema}}
        response = await self.create(**options)
        self.history += [item.to_dict() for item in response.output]
        calls = [
            (it.call_id, it.name, json.loads(it.arguments)) for it in response.output if it.type == "function_call"
        ]
        reason, usage = response.incomplete_details and response.incomplete_details.reason, response.usage
        return Said(
            response.output_text,
            calls,
            {"max_output_tokens": "length", "content_filter": "refusal"}.get(reason, "tool_calls" if calls else "stop"),
            (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens),
            "".join(part.text for it in response.output if it.type == "reasoning" for part in it.summary),
        )


class Messages(Client):
    path = "/messages"

    def _blocks(self, text, picture):
        source = {"type": "base64", "media_type": "image/png", "data": RED}
        return [{"type": "text", "text": text}, *[{"type": "image", "source": source}] * picture]

    def user(self, text, picture=False):
        self.history.append({"role": "user", "content": self._blocks(text, picture)})

    def results(self, calls, texts, picture=False):
        blocks = [
            {"type": "tool_result", "tool_use_id": call[0], "content": self._blocks(text, picture and not number)}
            for number, (call, text) in enumerate(zip(calls, texts, strict=True))
        ]
        self.history.append({"role": "user", "content": blocks})

    def sdk(self):
        import anthropic

        return anthropic.AsyncAnthropic(base_url=self.origin, api_key=self.key, _strict_response_validation=True)

    async def ask(self, tools=True, choice=None, schema=None):
        options = {"model": "any", "max_tokens": 2000, "system": RULES, "messages": self.history}
        if tools:
            options["tools"] = [{"name": "bash", "input_schema": SCHEMA}]
        if choice:
            kind = {"required": "any", "none": "none"}.get(choice)
            options["tool_choice"] = {"type": kind} if kind else {"type": "tool", "name": choice}
        if schema:
            options["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        async with self.sdk() as sdk:
            if self.stream:
                async with sdk.messages.stream(**options) as events:
                    message = await events.get_final_message()
            else:
                message = await sdk.messages.create(**options)
        self.history.append({"role": "assistant", "content": [block.to_dict() for block in message.content]})
        usage, endings = message.usage, {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length"}
        cached = usage.cache_read_input_tokens
        return Said(
            "".join(block.text for block in message.content if block.type == "text"),
            [(block.id, block.name, block.input) for block in message.content if block.type == "tool_use"],
            endings.get(message.stop_reason, message.stop_reason),
            (usage.input_tokens + usage.cache_creation_input_tokens + cached, cached, usage.output_tokens),
            "".join(block.thinking for block in message.content if block.type == "thinking"),
        )

    async def count(self):
        async with self.sdk() as sdk:
            return (await sdk.messages.count_tokens(model="any", messages=self.history)).input_tokens


class Gemini(Client):
    path = "/models/MODEL:generateContent"

    def _picture(self):
        return {"inline_data": {"mime_type": "image/png", "data": base64.b64decode(RED)}}

    def user(self, text, picture=False):
        self.history.append({"role": "user", "parts": [{"text": text}, *[self._picture()] * picture]})

    def results(self, calls, texts, picture=False):
        # The SDK's own helpers give a result no id.
        results = [
            {"name": name, "response": {"output": text}} for (_, name, _), text in zip(calls, texts, strict=True)
        ]
        results[0] |= {"parts": [self._picture()]} if picture else {}
        self.history.append({"role": "user", "parts": [{"function_response": result} for result in results]})

    def sdk(self):
        from google import genai

        return genai.Client(api_key=self.key, http_options={"base_url": self.origin}).aio

    async def ask(self, tools=True, choice=None, schema=None):
        config = {"system_instruction": RULES, "thinking_config": {"include_thoughts": True}}
        if tools:
            config["tools"] = [{"function_declarations": [{"name": "bash", "parameters": SCHEMA}]}]
        if choice:
            calling = {"mode": "NONE" if choice == "none" else "ANY"}
            calling |= {"allowed_function_names": [choice]} if choice == "bash" else {}
            config["tool_config"] = {"function_calling_config": calling}
        if schema:
            config |= {"response_mime_type": "application/json", "response_schema": schema}
        options = {"model": "any", "contents": self.history, "config": config}
        async with self.sdk() as sdk:
            if self.stream:
                chunks = [chunk async for chunk in await sdk.models.generate_content_stream(**options)]
            else:
                chunks = [await sdk.models.generate_content(**options)]
        # The SDK's chat sessions also keep each chunk as a content of its own.
        self.history += (contents := [chunk.candidates[0].content for chunk in chunks])
        parts, usage = [part for content in contents for part in content.parts], chunks[-1].usage_metadata
        calls = [
            (it.function_call.id, it.function_call.name, it.function_call.args) for it in parts if it.function_call
        ]
        endings = {"STOP": "tool_calls" if calls else "stop", "MAX_TOKENS": "length", "SAFETY": "refusal"}
        output = usage.candidates_token_count + (usage.thoughts_token_count or 0)
        return Said(
            "".join(part.text or "" for part in parts if not part.thought),
            calls,
            endings[chunks[-1].candidates[0].finish_reason.value],
            (usage.prompt_token_count, usage.cached_content_token_count or 0, output),
            "".join(part.text for part in parts if part.thought),
        )

    async def count(self):
        async with self.sdk() as sdk:
            return (await sdk.models.count_tokens(model="any", contents=self.history)).total_tokens


CLIENTS = {"chat": Chat, "responses": Responses, "messages": Messages, "gemini": Gemini}
