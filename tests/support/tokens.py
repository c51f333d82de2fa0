"""Answers with token ids, in the shapes of the servers that give them."""

import json

from .model import Raw

LOGPROB = -0.12345678901234566
"""A token's logprob is its id multiplied by this number."""


def training(model):
    return {"model": "m", "client": {"type": "train", "base_url": model.url}}


def with_tokens(prompt, completion, server="vllm", message=None, logprobs=None, usage=None):
    message = {"role": "assistant", **(message or {"content": "ok"})}
    entries = [
        {"token": "t", "logprob": it} for it in ([LOGPROB * it for it in completion] if logprobs is None else logprobs)
    ]
    choice = {"index": 0, "message": message, "logprobs": {"content": entries}}
    choice["finish_reason"] = "tool_calls" if "tool_calls" in message else "stop"
    body = {"id": "c", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]}
    body["usage"] = usage or {"prompt_tokens": len(prompt), "completion_tokens": len(completion)}
    if server == "vllm":
        body["prompt_token_ids"], choice["token_ids"] = prompt, completion
        choice["weight_versions"] = [{"version": "7", "start": 0, "end": len(completion)}]
    elif server == "sglang":
        choice["prompt_token_ids"], choice["response_token_ids"] = prompt, completion
        body["metadata"] = {"weight_version": "7"}
    else:
        for entry, token in zip(entries, completion, strict=True):
            entry["id"] = token
    return Raw(200, json.dumps(body))


def by_bytes(request, reply="ok"):
    """A model whose tokens are bytes, and whose template joins the messages."""
    prompt = "".join(f"{message['content']}|" for message in request["messages"])
    return with_tokens(list(prompt.encode()), list(reply.encode()), message={"content": reply})
