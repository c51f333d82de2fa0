"""Serves the model being trained on a CPU, and returns token ids in the same format as vLLM.

It shares the trainer's weights, so they never need to be synced. With a GPU, use vLLM itself.
"""

import json
import queue
import threading
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import torch

GATHER_SECONDS = 0.3
Json = dict[str, Any]


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


def serve(model: Any, tokenizer: Any, port: int) -> None:
    waiting: queue.Queue[tuple[Json, Future[Json]]] = queue.Queue()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            waiting.put((json.loads(self.rfile.read(int(self.headers["Content-Length"]))), answer := Future()))
            body = json.dumps(answer.result()).encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            pass

    def answer_in_batches() -> None:
        while True:
            batch = [waiting.get()]
            try:
                while True:
                    batch.append(waiting.get(timeout=GATHER_SECONDS))
            except queue.Empty:
                answers = _complete(model, tokenizer, [request for request, _ in batch])
            for (_, future), answer in zip(batch, answers, strict=True):
                future.set_result(answer)

    threading.Thread(target=answer_in_batches, daemon=True).start()
    threading.Thread(target=_Server(("127.0.0.1", port), Handler).serve_forever, daemon=True).start()


@torch.no_grad()
def _complete(model: Any, tokenizer: Any, requests: list[Json]) -> list[Json]:
    conversations, end = [request["messages"] for request in requests], tokenizer.eos_token_id
    prompts = tokenizer.apply_chat_template(conversations, add_generation_prompt=True, return_dict=False)
    # The trainer turns the key-value cache off, but generation needs it, so `use_cache` is set here.
    output = model.generate(
        **tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt"),
        **{"do_sample": True, "top_k": 0, "temperature": requests[0]["temperature"], "use_cache": True},
        max_new_tokens=requests[0]["max_tokens"],
        output_scores=True,
        return_dict_in_generate=True,
    )
    sampled = output.sequences[:, -len(output.scores) :]
    logprobs = torch.stack(output.scores, 1).log_softmax(-1).gather(2, sampled[..., None])[..., 0]
    answers = []
    for prompt, ids, its_logprobs in zip(prompts, sampled.tolist(), logprobs.tolist(), strict=True):
        ids = ids[: ids.index(end) + 1] if end in ids else ids
        choice = {
            "index": 0,
            "message": {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)},
            "finish_reason": "stop",
            "token_ids": ids,
            "logprobs": {"content": [{"logprob": logprob} for logprob in its_logprobs[: len(ids)]]},
        }
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
        answers.append({"object": "chat.completion", "choices": [choice], "prompt_token_ids": prompt, "usage": usage})
    return answers
