"""Takes a scan's model through one rollout, in as many parts as its context needs."""

import contextlib
from dataclasses import dataclass

from ....configs.errors import UsageError
from ....configs.scan import ScanConfig
from ....pipeline.results.findings import CitedStep, Finding
from ...failures import ContextExceeded, Failure, NotInstalled, ProviderRejected, RunStopped
from ...gateway.apis.answer import Answer
from ...gateway.endpoints import outages
from ...gateway.endpoints.caller import Caller
from ...gateway.endpoints.endpoint import Endpoint
from ...gateway.endpoints.pool import Endpoints, Origin, Retrying
from ...scorer.judge import translation_for
from .prompt import EXPLANATION_CHARACTERS, IN_PARTS, INSTRUCTIONS, Prompt, Unanswered, read_verdict, write_prompt
from .sections import Position, Section, take_part, task_of

FIRST_PART_CHARACTERS = 400_000
"""The size that is tried first if the context is not known. It is about 110,000 tokens."""
LEAST_PART_CHARACTERS = 1000
CHARACTERS_A_TOKEN = 3
ANSWER_TOKENS = 4000
LEAST_CONTEXT_TOKENS = 1000


@dataclass
class Tokens:
    answers: int = 0
    read: int = 0
    written: int = 0


def part_characters(config: ScanConfig) -> int:
    """Return how much of a transcript to send at once. A request must also fit in a minute's tokens."""
    if not (tokens := min(filter(None, [config.context_tokens, config.tpm]), default=None)):
        return FIRST_PART_CHARACTERS
    for_answer = min(config.sampling.max_tokens or ANSWER_TOKENS, tokens // 4)
    room = (tokens - for_answer) * CHARACTERS_A_TOKEN - len(INSTRUCTIONS + IN_PARTS + config.asked)
    return max(LEAST_PART_CHARACTERS, room if config.context_tokens else min(room, FIRST_PART_CHARACTERS))


class Reader:
    def __init__(self, config: ScanConfig, endpoints: Endpoints) -> None:
        self.tokens = Tokens()
        self._config, self._endpoints = config, endpoints
        self._characters, self._most_answered = part_characters(config), 0
        self._endpoint: Endpoint | None = None

    @property
    def held_because(self) -> str | None:
        """The outage or the refusals that the calls are waiting out, if any."""
        hold = self._endpoint and self._endpoint.queue.hold
        return hold.reason if hold else None

    async def read(self, rollout: str, revision: int, sections: list[Section]) -> Finding:
        """Raises RunStopped if the endpoint takes no call at all, and UsageError if its key is not set."""
        config = self._config
        finding = Finding(rollout=rollout, revision=revision, flagged=None, model=config.model, parts=0)
        retrying = Retrying(config.timeout, config.retries, config.patience)
        try:
            caller = await self._endpoints.connect(config, config.model, retrying, Origin(task=rollout))
        except NotInstalled as error:
            raise UsageError(str(error)) from None
        self._endpoint = caller.endpoint
        with contextlib.closing(caller):
            try:
                await self._read_parts(caller, sections, finding)
            except RunStopped:
                raise
            except Unanswered as problem:
                finding.error = str(problem)
            except Failure as failure:
                # Only a call that has none of the transcript shows whether the fault is the endpoint's.
                if not caller.endpoint_has_answered and await outages.check_replica(caller, caller.url):
                    raise RunStopped(f"{caller.endpoint.name} takes no call: {failure}") from None
                finding.error = f"{type(failure).__name__}: {failure}"
        return finding

    async def _read_parts(self, caller: Caller, sections: list[Section], finding: Finding) -> None:
        """Fill in the finding. It is flagged if any part is."""
        position, verdicts, shown, characters = Position(), [], dict[str, CitedStep](), self._characters
        while position.section < len(sections):
            characters = min(characters, self._characters)
            notes = _notes(sections, verdicts[-1].reasoning, characters // 6) if verdicts else []
            part, following = take_part(sections, position, characters - sum(it.size for it in notes))
            size, is_last = sum(it.size for it in notes + part), following.section == len(sections)
            prompt = write_prompt(self._config.asked, notes + part, len(verdicts) + 1, is_last)
            try:
                answer = await self._ask(caller, prompt)
            except Failure as failure:
                if min(size, characters) <= LEAST_PART_CHARACTERS or not self._may_be_too_long(failure, size):
                    raise
                characters = max(LEAST_PART_CHARACTERS, min(size, characters) // 2)
                if isinstance(failure, ContextExceeded):
                    self._characters = min(self._characters, max(characters, self._most_answered))
                continue
            shown |= {it.name: it.step for it in part if it.step}
            verdicts.append(read_verdict(answer, prompt, shown))
            position, finding.parts, self._most_answered = following, len(verdicts), max(self._most_answered, size)
        deciding = [it for it in verdicts if it.flagged] or verdicts[-1:]
        finding.flagged = deciding[0].flagged
        finding.explanation = "\n".join(dict.fromkeys(it.reasoning for it in deciding))[:EXPLANATION_CHARACTERS]
        finding.steps = list(dict.fromkeys(step for it in deciding for step in it.steps))

    def _may_be_too_long(self, failure: Failure, size: int) -> bool:
        """Servers and proxies have many words for a request that is too long, so any refusal of a new size may be."""
        is_refusal = isinstance(failure, ProviderRejected) or "too large" in failure.body.lower()
        return isinstance(failure, ContextExceeded) or (is_refusal and size > self._most_answered)

    async def _ask(self, caller: Caller, prompt: Prompt) -> str:
        messages = [{"role": "system", "content": prompt.instructions}, {"role": "user", "content": prompt.request}]
        answer = await translation_for(self._config, messages).exchange(caller).run()
        self.tokens.answers += 1
        if usage := answer.usage:
            self.tokens.read += usage.input_tokens
            self.tokens.written += usage.completion_tokens
            # Ollama drops what does not fit, with no error. A word takes at least one token.
            if LEAST_CONTEXT_TOKENS <= usage.input_tokens < len(prompt.request.split()):
                raise ContextExceeded(f"the server read only {usage.input_tokens:,} tokens of a longer request")
        if answer.raw_finish_reason and answer.finish_reason() != "stop":
            raise self._unfinished(answer)
        return str(answer.message().content or "")

    def _unfinished(self, answer: Answer) -> Exception:
        """An unfinished answer may hold a verdict that the model was about to correct."""
        problem = f"the model did not finish (finish reason {answer.raw_finish_reason!r})"
        if answer.finish_reason() != "length":
            return Unanswered(problem)
        # With no cap on the answer, what ends it so soon is the end of the context.
        if not self._config.sampling.max_tokens and answer.usage and answer.usage.completion_tokens < 500:
            return ContextExceeded(problem)
        return Unanswered(f"{problem}; raise sampling.max_tokens")


def _notes(sections: list[Section], reasoning: str, characters: int) -> list[Section]:
    """Return what the model is told of the earlier parts, each text cut to that many characters."""
    notes = {"the start of the task's prompt, again": task_of(sections), "notes on the earlier parts": reasoning}
    return [Section(None, label, text[:characters]) for label, text in notes.items() if text]
