"""Reads a trace's tree of messages as what happened: one request and its answer after another, turn by turn.

The tree stores each message once and has a branch for each rewritten history, so no path through it is the whole story.
"""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from ...schemas.messages import Message, ModelCall
from ...schemas.trace import WireTrace
from .alignment import align

MAX_MATCHES = 1_000_000
"""How many pairs of a turn's text and an exchange's text are tried."""
TITLE_CHARACTERS = 200
_ASKS_FOR_TITLE = re.compile(
    r"\b(?:write|generate|create|give|suggest|extract|come up with)\b[^.\n]{0,60}\btitle\b|\btitle (?:for|generator)\b"
    r"|\b(?:name|title|summari[sz]e) (?:this|the) (?:\w+ )?(?:session|conversation|chat|thread)\b",
    re.IGNORECASE,
)


@dataclass(eq=False)
class Exchange:
    """A request to the model with its answer, or messages at the end of a branch that got no answer."""

    end: int
    """Its last node."""
    answer: int | None
    call: ModelCall | None
    added: list[int] = field(default_factory=list)
    """The nodes on its path that no earlier exchange has, the answer included."""
    news: list[int] = field(default_factory=list)
    """The nodes of the request that come after the last assistant message in it."""
    follows: int | None = None
    """The node of that assistant message."""
    previous: "Exchange | None" = None
    """The exchange that gave that message, though the agent may have sent it back changed."""
    turn: int = 0
    prompt: int | None = None
    """The node that holds the turn's prompt, in the one exchange of each turn that gave it to the model."""
    gives_reply: bool = False
    """Whether its answer is the turn's reply, or has it or a part of it."""
    is_title: bool = False
    """Whether it only asks for a title for the session."""
    is_main: bool = False
    """False for what the agent did on the side: a subagent, a call for a title, an answer that it dropped."""


def text_of(message: Message) -> str:
    if not isinstance(message.content, list):
        return message.content or ""
    return "\n".join(str(part.get("text", "[a picture]")) for part in message.content)


def likeness(message: Message) -> Hashable:
    """Return a key that is equal for a message and for the copy of it that an agent sends back."""
    calls = tuple((call.id, call.name, "".join(call.arguments.split())) for call in message.tool_calls or ())
    content = json.dumps(message.content) if isinstance(message.content, list) else (message.content or "").strip()
    return message.role, content, calls, message.tool_call_id


def parent_of(trace: WireTrace, node: int) -> int | None:
    """Return the node's parent. One that is not an earlier node counts as none, so that every path ends."""
    parent = trace.nodes[node].parent
    return parent if parent is not None and 0 <= parent < node else None


def exchanges_of(trace: WireTrace) -> list[Exchange]:
    """Return the exchanges in the order in which they began. Each node is in the `added` of exactly one."""
    exchanges = list(_link(trace, _in_order(trace)))
    _mark_titles(trace, exchanges)
    _assign_turns(trace, exchanges)
    _mark_main(trace, exchanges)
    _mark_rebuilt_prompts(trace, exchanges)
    return exchanges


def _in_order(trace: WireTrace) -> Iterator[tuple[int, ModelCall | None]]:
    """Yield the last node of each exchange. Calls go by their times, and the rest by the order of the nodes."""
    calls = [(call.node, call) for call in trace.calls if call.node is not None and 0 <= call.node < len(trace.nodes)]
    answers, parents = {node for node, _ in calls}, {parent_of(trace, node) for node in range(len(trace.nodes))}
    ends = {it for it, node in enumerate(trace.nodes) if node.sampled or it not in parents}
    others = sorted((ends | set(_unanswered_prompts(trace))) - answers, reverse=True)
    for node, call in sorted(calls, key=lambda it: it[1].time.start):
        while others and others[-1] < node:
            yield others.pop(), None
        yield node, call
    yield from ((node, None) for node in reversed(others))


def _unanswered_prompts(trace: WireTrace) -> Iterator[int]:
    """Yield each turn's prompt that the next turn's prompt follows at once, since the agent said nothing between."""
    texts = {at: text_of(it.message).strip() for at, it in enumerate(trace.nodes) if it.message.role == "user"}
    firsts = {text: node for node, text in reversed(texts.items())}
    has_answers = any(call.node is not None for call in trace.calls)
    successive = set(itertools.pairwise(turn.prompt.strip() for turn in trace.turns))
    for node, text in texts.items():
        if (parent := parent_of(trace, node)) is not None and (texts.get(parent), text) in successive:
            # Where the nodes come from model calls, a later one is only a copy in a rewritten history.
            yield from [parent] if not has_answers or firsts[texts[parent]] == parent else []


def _link(trace: WireTrace, ends: Iterator[tuple[int, ModelCall | None]]) -> Iterator[Exchange]:
    seen: set[int] = set()
    by_answer: dict[int, Exchange] = {}
    by_likeness: dict[Hashable, Exchange] = {}
    for end, call in ends:
        exchange, node = Exchange(end, end if call or trace.nodes[end].sampled else None, call), end
        while node is not None and node not in seen:
            seen.add(node)
            exchange.added.append(node)
            node = parent_of(trace, node)
        node = end if exchange.answer is None else parent_of(trace, end)
        while node is not None and trace.nodes[node].message.role != "assistant":
            exchange.news.append(node)
            node = parent_of(trace, node)
        exchange.added.reverse()
        exchange.news.reverse()
        if node is not None:
            copied = (by_likeness.get(key) for key in _keys(trace.nodes[node].message))
            exchange.follows, exchange.previous = node, by_answer.get(node) or next(filter(None, copied), None)
        if exchange.answer is not None:
            by_answer[end] = exchange
            by_likeness |= dict.fromkeys(_keys(trace.nodes[end].message), exchange)
        yield exchange


def _keys(message: Message) -> list[Hashable]:
    # An agent may fill in a call's arguments, or drop the text beside it, so the ids of the calls are tried too.
    ids = tuple(call.id for call in message.tool_calls or ())
    return [likeness(message), ids] if ids else [likeness(message)]


def _mark_titles(trace: WireTrace, exchanges: list[Exchange]) -> None:
    """Mark each lone call that asks for a title in the agent's own words, and whose short answer is in no reply."""
    continued = {it.previous for it in exchanges}
    prompts = sorted({turn.prompt.strip() for turn in trace.turns}, key=len, reverse=True)
    for exchange in exchanges:
        if exchange.answer is None or exchange in continued or _calls_tools(trace, exchange):
            continue
        answer = text_of(trace.nodes[exchange.answer].message).strip()
        asked = "\n".join(text_of(trace.nodes[node].message) for node in exchange.news)
        if len(answer) <= TITLE_CHARACTERS and _ASKS_FOR_TITLE.search(asked):
            for prompt in prompts:
                asked = asked.replace(prompt, "")
            is_replied = any(_holding(answer, it.reply) or _holding(it.reply.strip(), answer) for it in trace.turns)
            exchange.is_title = bool(trace.turns and _ASKS_FOR_TITLE.search(asked)) and not is_replied


def _holding(text: str, whole: str) -> float:
    """Score how surely `whole` is `text`: 2 if equal, from 1 to 2 if it has it among other words, and else 0."""
    return 2 if text == whole else 1 + len(text) / len(whole) if text and text in whole else 0


class _Evidence:
    """Scores how surely an exchange gave the model a turn's prompt, or gave the turn its reply."""

    def __init__(self, trace: WireTrace, exchanges: list[Exchange]) -> None:
        def text(node: int) -> str:
            return text_of(trace.nodes[node].message).strip()

        self._turns = [(turn.prompt.strip(), turn.reply.strip()) for turn in trace.turns]
        self._asked = [
            [(node, text(node)) for node in it.news if trace.nodes[node].message.role == "user"] for it in exchanges
        ]
        self._answers = ["" if it.answer is None else text(it.answer) for it in exchanges]
        self._calls_tools = [_calls_tools(trace, it) for it in exchanges]
        self._is_title = [it.is_title for it in exchanges]
        continued = {it.previous for it in exchanges}
        self._is_continued = [it in continued for it in exchanges]

    def has_text(self, index: int, in_answer: int) -> bool:
        return bool(self._answers[index] if in_answer else self._asked[index])

    def holder(self, turn: int, index: int) -> tuple[float, int | None]:
        """Return the message that holds the prompt, with its score. Agents wrap a prompt in text of their own."""
        scored = [(_holding(self._turns[turn][0], text), node) for node, text in self._asked[index]]
        return max(scored) if scored and max(scored)[0] else (0, None)

    def prompt(self, turn: int, index: int) -> float:
        # A call for a title or a summary may quote the prompt too, but no work comes of it.
        if self._is_title[index] or not (score := self.holder(turn, index)[0]):
            return 0
        # The length of the text around a prompt says nothing of the call's purpose, but a title is a short answer.
        score = score if score == 2 else 1 + min(len(self._answers[index]), TITLE_CHARACTERS) / TITLE_CHARACTERS / 4
        return score + max(2 * self._is_continued[index], 1.5 * self._calls_tools[index], self.reply(turn, index))

    def reply(self, turn: int, index: int) -> float:
        reply, answer = self._turns[turn][1], self._answers[index]
        score = reply and answer and max(_holding(reply, answer), _holding(answer, reply))
        return (score or 0) * (0.5 if self._calls_tools[index] else 1)


def _calls_tools(trace: WireTrace, exchange: Exchange) -> bool:
    return exchange.answer is not None and bool(trace.nodes[exchange.answer].message.tool_calls)


def is_reply(trace: WireTrace, exchange: Exchange) -> bool:
    """Return whether the exchange's answer is its turn's reply, word for word."""
    reply = (trace.turns[exchange.turn].reply if trace.turns else trace.last_reply).strip()
    return (
        bool(reply) and exchange.answer is not None and text_of(trace.nodes[exchange.answer].message).strip() == reply
    )


def _assign_turns(trace: WireTrace, exchanges: list[Exchange]) -> None:
    """Match the turns' prompts and replies with the exchanges, in order.

    A call names its turn. Earlier releases did not record that, and there the matches decide where turns begin.
    """
    evidence, last_turn = _Evidence(trace, exchanges), max(0, len(trace.turns) - 1)
    recorded = [it.call.turn if it.call else None for it in exchanges]

    def score(mark: int, slot: int) -> float:
        (turn, of_reply), (index, is_answer) = divmod(mark, 2), divmod(slot, 2)
        if of_reply != is_answer or recorded[index] not in (None, turn):
            return 0
        return evidence.reply(turn, index) if of_reply else evidence.prompt(turn, index)

    replied = 0
    slots = [slot for slot in range(2 * len(exchanges)) if evidence.has_text(*divmod(slot, 2))]
    for mark, slot in align(range(2 * len(trace.turns)), slots, score, MAX_MATCHES):
        (turn, of_reply), index = divmod(mark, 2), slot // 2
        if of_reply:
            exchanges[index].gives_reply = True
        else:
            exchanges[index].prompt = evidence.holder(turn, index)[1]
        # A turn may begin with calls that were made again, or that only quote its prompt.
        quoting = (it for it in range(replied or index, index) if of_reply or evidence.holder(turn, it)[0])
        for begins in (next(quoting, index), index):
            exchanges[begins].turn = turn if recorded[begins] is None else 0
        replied = index + 1 if of_reply else 0
    turn = 0
    for exchange, named in zip(exchanges, recorded, strict=True):
        exchange.turn = turn = min(last_turn, max(turn, exchange.turn, named or 0))


def _mark_main(trace: WireTrace, exchanges: list[Exchange]) -> None:
    """Mark what leads to a prompt or a reply, what goes on from there, and any work that is not inside other work."""
    later: dict[Exchange, list[Exchange]] = defaultdict(list)
    lengths = dict.fromkeys(exchanges, 1)
    for exchange in reversed(exchanges):
        exchange.is_main |= exchange.prompt is not None or exchange.gives_reply
        if previous := exchange.previous:
            previous.is_main |= exchange.is_main
            later[previous].append(exchange)
            lengths[previous] = max(lengths[previous], lengths[exchange] + 1)
    places = {exchange: place for place, exchange in enumerate(exchanges)}
    known_turns, resumes_at = {exchange.turn for exchange in exchanges if exchange.is_main}, 0
    for place, exchange in enumerate(exchanges):
        is_work = lengths[exchange] > 1 or _calls_tools(trace, exchange)
        exchange.is_main |= is_work and not exchange.previous and place >= resumes_at
        if not exchange.is_main:
            continue
        has_ended = exchange.gives_reply and is_reply(trace, exchange) and not _calls_tools(trace, exchange)
        following = [it for it in later[exchange] if it.is_main]
        # What follows a reply is a side call, such as for a summary, unless nothing else is known of its turn.
        candidates = [it for it in later[exchange] if not it.is_title and (not has_ended or it.turn not in known_turns)]
        if candidates and not following:
            following = [max(candidates, key=lengths.__getitem__)]
            following[0].is_main = True
        resumes_at = max([resumes_at, *(places[it] for it in following)])


def _mark_rebuilt_prompts(trace: WireTrace, exchanges: list[Exchange]) -> None:
    """Mark the work of an agent that keeps no history, but sends the turn's prompt with new notes at each step."""
    continued = {it.previous for it in exchanges if it.previous and it.previous.turn == it.turn}
    series: dict[Hashable, list[tuple[Exchange, int]]] = defaultdict(list)
    for exchange in exchanges if trace.turns else ():
        prompt = trace.turns[exchange.turn].prompt.strip()
        texts = {node: text_of(trace.nodes[node].message) for node in exchange.news}
        holder = next((node for node, text in texts.items() if prompt and prompt in text), None)
        if holder is not None and exchange not in continued and not exchange.is_title:
            # Requests that are built from one template begin alike.
            earlier = tuple(text[:40] for node, text in texts.items() if node < holder)
            first_word = tuple(texts[holder].partition(prompt)[0].split()[:1])
            series[exchange.turn, exchange.follows, earlier, first_word].append((exchange, holder))
    for members in series.values():
        if not any(exchange.is_main for exchange, _ in members):
            continue
        # Of several answers to one request, the agent has dropped all but one.
        kept = {tuple(it.news): it for it, _ in sorted(members, key=lambda member: member[0].is_main)}
        for exchange in kept.values():
            exchange.is_main = True
        first, holder = next(member for member in members if member[0].is_main)
        opener = next((it for it, _ in members if it.prompt is not None), first)
        if opener is not first and trace.nodes[holder].message.role == "user":
            opener.prompt, first.prompt = None, holder
