"""Gets a call's token ids and logprobs from the server that sampled them. We never tokenise."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from ...schemas.encoding import decode, dig, encode
from ...schemas.messages import Usage, WeightVersion
from ..failures import Failure, NoTokenIds, ProviderDenied, ProviderRejected
from .apis.neutral import MALFORMED, Json
from .experts import Experts, read_experts
from .provider import Provider

# Added to each request in training. vLLM, SGLang and llama.cpp all accept these keys, and each ignores the ones that it
# does not know.
TRAINING_PARAMS = {"stream": False, "logprobs": True, "return_token_ids": True, "return_weight_versions": True}
REMEDY = 'serve the model with vLLM, SGLang or llama.cpp, or set client.type = "eval"'
ROUTER_REMEDY = (
    "it is SGLang, and a router in front of it, such as sglang-router, has removed return_token_ids. Start the servers "
    "with --return-input-ids --return-output-ids, or leave the router out and list them in base_url and client.replicas"
)
_ABOUT_OUR_KEYS = re.compile(r"return_token_ids|return_weight_versions|logprobs")
_SAMPLING_KEYS = {
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "logit_bias", "seed", "reasoning_effort"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("max_tokens", "max_completion_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos"),
}
_NOT_FOR_THE_AGENT = {
    *("prompt_token_ids", "token_ids", "response_token_ids", "weight_versions", "routed_experts"),
    *("sglext", "meta_info", "metadata"),
}


@dataclass(frozen=True)
class Tokens:
    prompt: list[int]
    completion: list[int]
    logprobs: list[Any]
    weight_versions: list[WeightVersion] | None
    experts: Experts | None = None

    def flaw(self, usage: Usage | None) -> str | None:
        """Return why these tokens are unfit for training, or None if they are consistent with the usage and valid."""
        counts = {"token ids": len(self.completion), "logprobs": len(self.logprobs)}
        if len({*counts.values(), usage.completion_tokens if usage else len(self.completion)}) > 1:
            told = ", ".join(f"{count} {what}" for what, count in counts.items())
            return f"a call gave {told} and a usage of {usage and usage.completion_tokens} tokens"
        if usage and usage.input_tokens != len(self.prompt):
            return f"a call gave {len(self.prompt)} ids for its prompt, and a usage of {usage.input_tokens} tokens"
        # vLLM writes minus infinity as -9999.
        are_numbers = set(map(type, self.logprobs)) <= {int, float}
        if not (are_numbers and all(map(math.isfinite, self.logprobs)) and min(self.logprobs, default=0) > -9999):
            return "a call gave a logprob that is not a finite number"
        return None


def training_request(request: Json, keeps_experts: bool) -> Json:
    """vLLM gives the routed experts if it was started to, and SGLang only if it is also asked."""
    asked = TRAINING_PARAMS | ({"return_routed_experts": True} if keeps_experts else {})
    return {key: value for key, value in request.items() if key != "stream_options"} | asked


def sampling_in(request: Json, configured: Json) -> Json:
    """Return the request's sampling parameters, whether the agent or the config set them."""
    names = _SAMPLING_KEYS | configured.keys()
    return {key: value for key, value in request.items() if key in names and value is not None}


def explain_rejection(failure: Failure) -> Failure:
    """Turn a rejection of TRAINING_PARAMS into NoTokenIds, because the server will reject them every time."""
    if type(failure) is ProviderRejected and _ABOUT_OUR_KEYS.search(failure.body):
        return NoTokenIds(f"{failure}. It gives no token ids; {REMEDY}", failure.status_code)
    return failure


def _ids(*candidates: Any) -> list[int] | None:
    """Return the first candidate that is a list of integers, or None."""
    return next((it for it in candidates if isinstance(it, list) and set(map(type, it)) <= {int}), None)


async def read_tokens(provider: Provider, request: bytes, answer: Any, keeps_experts: bool) -> Tokens:
    """Return the token ids and logprobs of a parsed chat completion. Raises a Failure if the server gives none."""
    try:
        tokens = await _read_tokens(provider, request, answer)
        fed = len(tokens.prompt) + len(tokens.completion) - 1
        return replace(tokens, experts=read_experts(answer, fed)) if keeps_experts else tokens
    except MALFORMED as error:
        raise NoTokenIds(f"the provider's token ids cannot be read ({type(error).__name__}); {REMEDY}") from None


async def _read_tokens(provider: Provider, request: bytes, answer: Json) -> Tokens:
    choice = answer["choices"][0]
    entries, outputs = dig(choice, "logprobs", "content") or [], dig(answer, "sglext", "output_ids") or []
    completion = _ids(choice.get("token_ids"), choice.get("response_token_ids"), *outputs[:1])
    prompt = _ids(answer.get("prompt_token_ids"), choice.get("prompt_token_ids"), dig(answer, "sglext", "input_ids"))
    if completion is None and entries and (completion := _ids([entry.get("id") for entry in entries])):
        prompt = prompt or await _ask_llama_cpp(provider, request)
    if completion is None or not prompt or (completion and not entries):
        lacking = "logprobs" if completion and prompt else "token ids"
        is_sglang = "matched_stop" in choice or dig(answer, "metadata", "weight_version") is not None
        remedy = ROUTER_REMEDY if is_sglang and lacking == "token ids" else REMEDY
        raise NoTokenIds(f"{provider.base_url} gave no {lacking}; {remedy}")
    spans = choice.get("weight_versions") or dig(answer, "metadata", "weight_versions")
    if not spans and (version := dig(answer, "metadata", "weight_version")) is not None:
        spans = [{"version": version, "start": 0, "end": len(completion)}]
    versions = [WeightVersion.model_validate(span | {"version": str(span["version"])}) for span in spans or []]
    return Tokens(prompt, completion, [entry.get("logprob") for entry in entries], versions or None)


async def _ask_llama_cpp(provider: Provider, request: bytes) -> list[int] | None:
    """Return the prompt's token ids from a llama.cpp server, or None if the server refuses these endpoints.

    llama.cpp leaves those ids out of its answer, so we ask it to apply its chat template and tokenise the prompt again.
    """
    server = replace(provider, base_url=provider.base_url.removesuffix("/v1"))

    async def post(path: str, body: bytes) -> Json:
        return decode(await server.fetch(path, body))

    try:
        text = (await post("/apply-template", request))["prompt"]
        to_tokenize = {"model": decode(request)["model"], "content": text, "add_special": True, "parse_special": True}
        return _ids((await post("/tokenize", encode(to_tokenize)))["tokens"])
    except ProviderDenied:
        return None


def without_tokens(answer: Json, request: Json) -> Json:
    """Return the completion without the fields that TRAINING_PARAMS added, as the agent expects it."""
    ours = _NOT_FOR_THE_AGENT | (set() if request.get("logprobs") else {"logprobs"})
    choices = [{key: value for key, value in choice.items() if key not in ours} for choice in answer["choices"]]
    return {key: value for key, value in answer.items() if key not in ours} | {"choices": choices}
