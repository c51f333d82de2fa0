"""An evaluator's week in one file: three models, each at its own strict provider, by two agents by two task sets."""

import contextlib
import json
import re
import threading
import zlib

from .provider import ApiError, Call, HttpError, Reply, StrictProvider

MODELS = {
    "small": ("vllm", "chat", 0.25, 0.1),
    "medium": ("deepseek", "chat", 0.55, 0.5),
    "large": ("openai", "responses", 0.75, 3.0),
}
"""For each: its provider's profile and API, the share of tasks that it gets right unaided, and its price."""

CONFIG = """
rollouts = {rollouts}
concurrency = 6
limits = {{ max_cost = 5.0 }}

[sweep]
"env.agent.harness" = [{{ id = "bash" }}, {{ id = "chat" }}]

[[sweep.tasks]]
taskset.path = "sums.jsonl"
rewards.correct.fn = "numeric"

[[sweep.tasks]]
taskset.path = "words.jsonl"
rewards.correct.fn = "exact"
"""
MODEL = """
[[sweep.models]]
label = "{label}"
env.agent.model = "{provider.model}"
env.agent.client = {{ base_url = "{provider.base_url}", api_key_var = "KEY_{label}", api = "{api}", price = {price} }}
"""


class Week(contextlib.ExitStack):
    def __init__(self, project, tasks, rollouts=1):
        super().__init__()
        self.project, self.rollouts = project, rollouts
        self.asked, self.answers_left, self._lock, self._go_on = [], float("inf"), threading.Lock(), threading.Event()
        self.providers = {
            label: self.enter_context(StrictProvider(profile, self._script(label, skill), [api]))
            for label, (profile, api, skill, _) in MODELS.items()
        }
        self.callback(self.release)
        project.env |= {f"KEY_{label}": provider.key for label, provider in self.providers.items()}
        sums = [{"id": f"sum-{n}", "prompt": f"Add {n} and 100.", "answer": n + 100} for n in range(tasks)]
        words = [{"id": f"word-{n}", "prompt": f"Reverse w{n}x.", "answer": f"w{n}x"[::-1]} for n in range(tasks)]
        for name, rows in (("sums", sums), ("words", words)):
            project.write(f"{name}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    def write(self, *labels):
        prices = {label: f"{{ input = {usd}, output = {4 * usd} }}" for label, (*_, usd) in MODELS.items()}
        models = [
            MODEL.format(label=it, provider=self.providers[it], price=prices[it], api=MODELS[it][1]) for it in labels
        ]
        self.project.write("week.toml", CONFIG.format(rollouts=self.rollouts) + "".join(models))

    def release(self):
        """Answer the calls that `answers_left` has held, and all later ones."""
        self.answers_left = float("inf")
        self._go_on.set()

    def _script(self, label, skill):
        def answer(conversation):
            prompt, last = conversation.messages[0].text, conversation.messages[-1]
            added = re.match(r"Add (\d+)", prompt)
            right = str(int(added[1]) + 100) if added else prompt.split()[1][-2::-1]
            if conversation.tools and last.role == "user":
                command = f"echo $(({added[1]} + 100))" if added else f"echo {right[::-1]} | rev"
                return Reply("I will work it out.", calls=[Call(conversation.tools[0].name, {"command": command})])
            with self._lock:
                self.answers_left -= 1
                is_held = self.answers_left < 0
                self.asked += [] if is_held else [(label, bool(conversation.tools), prompt)]
            if is_held:
                self._go_on.wait()
            if label == "small" and conversation.tools and prompt.startswith("Add 1 "):
                return HttpError(ApiError("The content was flagged by <b>policy</b>.", 400))
            difficulty = (zlib.crc32(prompt.encode()) % 100 + zlib.crc32(f"{label}{prompt}".encode()) % 30) / 130
            return right if difficulty < skill + 0.15 * bool(conversation.tools) else "0"

        return answer
