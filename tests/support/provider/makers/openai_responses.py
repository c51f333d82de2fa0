"""OpenAI's Responses."""

from ..apis.base import current_turn
from ..apis.responses import Responses
from ..apis.responses_input import items_of
from ..state import ApiError, new_id
from . import openai_items, openai_models, rules

# From openai-python, types/responses/response_create_params.py. Codex also sends client_metadata.
FIELDS = """
    access_programs background background_options client_metadata context_management conversation image include input
    instructions max_output_tokens max_tool_calls metadata model moderation parallel_tool_calls previous_response_id
    prompt prompt_cache_key prompt_cache_options prompt_cache_retention reasoning safety_identifier service_tier
    storage_routing store stream stream_options temperature text tool_choice tools top_logprobs top_p truncation user
"""
REASONING_FIELDS = ("context", "effort", "experimental", "generate_summary", "mode", "summary")
MIN_OUTPUT_TOKENS = 16


class OpenAIResponses(Responses):
    stores = True

    @property
    def reasoning(self):
        return self.body.get("reasoning") or {}

    @property
    def thinks(self):
        return openai_models.reasons(self.model, self.reasoning.get("effort"))

    def check(self):
        self._check_settings()
        for index, tool in enumerate(self.body.get("tools") or []):
            _check_tool(tool, f"tools[{index}]")
        format = (self.body.get("text") or {}).get("format") or {}
        if format.get("type") == "json_schema":
            rules.check_required(format, ["name", "schema"], "text.format.")
            rules.check_name(format["name"], 64, "text.format.name")
            rules.check_schema(format["schema"], format.get("strict"), f"response_format '{format['name']}'", "text")
        for index, item in enumerate(items_of(self.body)):
            openai_items.check_item(item, f"input[{index}]")
            if item["type"] == "reasoning":
                self._check_genuine(item)
        openai_items.check_order(self.items, self.memory.responses.values())

    def _check_settings(self):
        body = self.body
        unknown = [name for name in body if name not in FIELDS.split()]
        unknown += [f"reasoning.{name}" for name in self.reasoning if name not in REASONING_FIELDS]
        unknown += ["stream_options.include_usage"] * ("include_usage" in (body.get("stream_options") or {}))
        if unknown:
            raise rules.unknown_parameter(unknown[0])
        openai_models.check_effort(self.model, self.reasoning.get("effort"), "reasoning.effort")
        for name in ("temperature", "top_p"):
            if self.thinks and body.get(name) not in (None, 1):
                raise rules.unsupported_parameter(name)
        if (cap := body.get("max_output_tokens")) is not None and cap < MIN_OUTPUT_TOKENS:
            message = (
                "Invalid 'max_output_tokens': integer below minimum value. "
                f"Expected a value >= {MIN_OUTPUT_TOKENS}, but got {cap} instead."
            )
            raise ApiError(message, code="integer_below_min_value", param="max_output_tokens")
        if "reasoning.encrypted_content" in (body.get("include") or []) and not openai_models.can_reason(self.model):
            raise ApiError("Encrypted content is not supported with this model.", param="include")

    def _check_genuine(self, item):
        """The errors are as quoted in the trackers of openai/openai-agents-python and vercel/ai."""
        if content := item.get("encrypted_content"):
            owner = content.partition(".")[0].removeprefix("gAAAAA")
            if content != self._encrypt(owner) or item.get("id") not in (None, f"rs_{owner}"):
                message = f"The encrypted content for item {item.get('id')} could not be verified."
                raise ApiError(message, code="invalid_encrypted_content")
        elif item.get("id"):
            self._stored(item["id"])

    def _encrypt(self, owner):
        return f"gAAAAA{owner}.{self.memory.sign(owner)}"

    def _stored(self, item_id):
        for items in self.memory.responses.values() if self.is_stored else ():
            for item in items:
                if item.get("id") == item_id:
                    return item
        advice = (
            " Items are not persisted when `store` is set to false. "
            "Try again with `store` set to true, or remove this item from your input."
        )
        raise ApiError(f"Item with id '{item_id}' not found.{'' if self.is_stored else advice}", 404, param="input")

    def resolve(self, item):
        return self._stored(item["id"]) if item["type"] == "item_reference" else item

    def check_conversation(self, conversation):
        if isinstance(choice := self.body.get("tool_choice"), dict) and choice["type"] in ("function", "custom"):
            rules.check_choice_is_offered(conversation)
        if ((self.body.get("text") or {}).get("format") or {}).get("type") == "json_object":
            rules.check_json_is_mentioned(conversation, "text.format")
        for call in (call for message in conversation.messages for call in message.calls):
            namespaces = [tool.namespace for tool in conversation.tools if tool.name == call.name]
            if namespaces and not call.namespace and None not in namespaces:
                message = f"Missing namespace for function_call '{call.name}'. It is not in the default namespace."
                raise ApiError(message, param="input")
        origins = [self.memory.origin_of(message) for _, message in current_turn(conversation) if message.calls]
        returned = sum(item["type"] == "reasoning" for item in self.items)
        if returned < sum(bool(origin and origin.reasoning) for origin in origins):
            self.lose("a reasoning item of this turn was not sent back")

    def echo_tool(self, tool):
        # Without `strict`, a function is strict if its schema allows it: namespace_tool_param.py.
        if tool["type"] == "function" and tool.get("strict") is None:
            return tool | {"strict": rules.schema_problem(tool.get("parameters"), True) is None}
        return tool

    def reasoning_item(self, answer):
        # The encrypted content comes by default, with no need for `include`: response_reasoning_item.py.
        owner = new_id("", 48)
        summary = [{"type": "summary_text", "text": answer.reasoning}] if self.reasoning.get("summary") else []
        return {"id": f"rs_{owner}", "type": "reasoning", "summary": summary, "encrypted_content": self._encrypt(owner)}

    def text_part(self, answer):
        if answer.ending == "refusal":
            return {"type": "refusal", "refusal": answer.text or "I can't help with that."}
        return super().text_part(answer)

    def incomplete_reason(self, answer):
        return None if answer.ending == "refusal" else super().incomplete_reason(answer)

    def failure(self, answer, error):
        # The service nests the error, where the SDK's type has its fields at the top.
        nested = {"type": error.type, "code": error.code, "message": error.message, "param": error.param}
        return [{"type": "error", "error": nested}, *super().failure(answer, error)]


def _check_tool(tool, where):
    if tool["type"] in ("function", "custom", "namespace"):
        rules.check_required(tool, ["name"], f"{where}.")
        rules.check_name(tool["name"], openai_items.MAX_NAME_LENGTH, f"{where}.name")
    if tool["type"] == "function":
        owner = f"function '{tool['name']}'"
        rules.check_schema(tool.get("parameters"), tool.get("strict"), owner, f"{where}.parameters")
    if tool["type"] == "namespace":
        rules.check_required(tool, ["description", "tools"], f"{where}.")
        for index, member in enumerate(tool["tools"]):
            rules.check_one_of(member["type"], ("function", "custom"), f"{where}.tools[{index}].type")
            _check_tool(member, f"{where}.tools[{index}]")
