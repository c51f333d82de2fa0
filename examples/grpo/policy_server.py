"""Serves a copy of the model on a CPU, and returns token ids and weight versions in the same format as vLLM.

With a GPU, use vLLM itself.
"""

import copy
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


class PolicyServer:
    def __init__(self, model: Any, tokenizer: Any, port: int) -> None:
        self._model, self._tokenizer, self._version = copy.deepcopy(model).eval(), tokenizer, 0
        waiting = self._waiting = queue.Queue[tuple[Json, Future[Json]]]()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                waiting.put((json.loads(self.rfile.read(int(self.headers["Content-Length"]))), answer := Future()))
                body = json.dumps(answer.result()).encode()
                self.send_response(200)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_: Any) -> None:
                pass

        threading.Thread(target=self._answer_in_batches, daemon=True).start()
        threading.Thread(target=_Server(("127.0.0.1", port), Handler).serve_forever, daemon=True).start()

    def load(self, model: Any, version: int) -> None:
        """Copy the trainer's weights. The run must be paused, since this takes no lock."""
        self._model.load_state_dict(model.state_dict())
        self._version = version

    def _answer_in_batches(self) -> None:
        while True:
            batch = [self._waiting.get()]
            try:
                while True:
                    batch.append(self._waiting.get(timeout=GATHER_SECONDS))
            except queue.Empty:
                answers = self._complete([request for request, _ in batch])
            for (_, future), answer in zip(batch, answers, strict=True):
                future.set_result(answer)

    @torch.no_grad()
    def _complete(self, requests: list[Json]) -> list[Json]:
        tokenizer, conversations = self._tokenizer, [request["messages"] for request in requests]
        prompts = tokenizer.apply_chat_template(conversations, add_generation_prompt=True, return_dict=False)
        output = self._model.generate(
            **tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt"),
            **{"do_sample": True, "top_k": 0, "temperature": requests[0]["temperature"]},
            max_new_tokens=requests[0]["max_tokens"],
            output_scores=True,
            return_dict_in_generate=True,
        )
        sampled = output.sequences[:, -len(output.scores) :]
        logprobs = torch.stack(output.scores, 1).log_softmax(-1).gather(2, sampled[..., None])[..., 0]
        answers, end = [], tokenizer.eos_token_id
        for prompt, ids, its_logprobs in zip(prompts, sampled.tolist(), logprobs.tolist(), strict=True):
            ids = ids[: ids.index(end) + 1] if end in ids else ids
            choice = {
                "index": 0,
                "message": {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)},
                # Answers are cut to a few tokens on purpose. "length" would end the rollout before its second turn.
                "finish_reason": "stop",
                "token_ids": ids,
                "logprobs": {"content": [{"logprob": logprob} for logprob in its_logprobs[: len(ids)]]},
                "weight_versions": [{"version": str(self._version), "start": 0, "end": len(ids)}],
            }
            usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
            answers.append({"choices": [choice], "prompt_token_ids": prompt, "usage": usage})
        return answers
