"""What the three APIs have in common."""

from dataclasses import replace

from ..script import parse_arguments
from ..state import Answer, new_id
from ..usage import Usage, input_tokens, said_tokens, tokens

CREATED = 1_790_000_000


class Api:
    """One call. A subclass reads it with `read`, and answers with `whole`, `stream` or `failed_stream`."""

    id_prefix = ""
    call_prefix = "call_"
    reports_cached = True
    reports_written = False
    reports_reasoning = True
    padding = b""
    """What precedes a body that is not streamed."""

    def __init__(self, request, memory):
        self.request, self.body, self.memory = request, request.body, memory

    @property
    def model(self):
        return self.body.get("model") or ""

    @property
    def streams(self):
        return bool(self.body.get("stream"))

    @property
    def thinks(self):
        return True

    @property
    def caches(self):
        return self.reports_cached

    def check(self):
        """Raises ApiError for a body that the maker refuses."""

    def check_conversation(self, conversation):
        """The same, for rules that are easier to state once the body is read."""

    def failed_body(self, answer, error):
        """The body of a 200 that holds the error, or None if the maker would send the error's status."""

    def lose(self, what):
        self.memory.losses.append(what)

    def ignore(self, *names):
        """Records each of these fields that the request sets, for a maker that does not read them."""
        for name in names:
            if self.body.get(name) not in (None, "auto"):
                self.lose(f"{name} is ignored")

    def answer(self, reply):
        conversation = self.request.conversation
        reasoning = reply.reasoning if self.thinks else ""
        cached, written = self.memory.cache.use(conversation) if self.caches else (0, 0)
        usage = Usage(
            input=input_tokens(conversation),
            cached=cached,
            output=said_tokens(reply) + tokens(reasoning),
            reasoning=tokens(reasoning) if self.reports_reasoning else 0,
            written=written if self.reports_written else 0,
        )
        calls = [self._complete(call) for call in reply.calls]
        redacted = reply.redacted and self.thinks
        answer = Answer(new_id(self.id_prefix), reply.text, calls, reasoning, reply.ending, redacted, usage)
        self.memory.keep(answer)
        return answer

    def _complete(self, call):
        call = replace(call, id=call.id or new_id(self.call_prefix))
        for tool in self.request.conversation.tools:
            if tool.name == call.name and call.namespace in (None, tool.namespace):
                return replace(call, namespace=tool.namespace, custom=tool.custom)
        return call


def pieces(text):
    """Short pieces, as tokens are. A long text gets longer ones, so that it has about 200."""
    size = max(5, len(text) // 200)
    return [text[start : start + size] for start in range(0, len(text), size)]


def parts_of(content, text_type="text"):
    """A string is short for a list of one text part."""
    return [{"type": text_type, "text": content}] if isinstance(content, str) else content or []


def up_to_last_delta(events):
    """The events of an answer that fails, whose last block is never closed."""
    ends = [index + 1 for index, event in enumerate(events) if event["type"].endswith("delta")]
    return events[: max(ends, default=0)]


def broken_calls(conversation):
    """The function calls in the history whose arguments are not a JSON object."""
    calls = (call for message in conversation.messages for call in message.calls if not call.custom)
    return [call for call in calls if isinstance(parse_arguments(call.text), str)]


def current_turn(conversation):
    """The assistant's messages since the user last spoke, with their places."""
    numbered = list(enumerate(conversation.messages))
    start = max((index for index, message in numbered if message.role == "user"), default=0)
    return [(index, message) for index, message in numbered[start:] if message.role == "assistant"]
