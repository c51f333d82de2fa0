"""Arranges a seat's messages in the order in which they happened, for `show`, the dashboard and the HTML report."""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ..pipeline.results.exchanges import Exchange, exchanges_of, likeness, parent_of, text_of
from ..schemas.messages import Message, ModelCall
from ..schemas.trace import WireTrace
from .tool_uses import Reports, ToolUse

MAX_OPEN_CALLS = 12
NEW_CONTEXT = "The model's context starts anew here"
REWRITTEN = "The agent changed the history here"
_TAGGED = re.compile(r"\A\s*<([\w-]{1,40})>.*?</\1>", re.DOTALL)


class Copy(NamedTuple):
    """A node that holds an earlier message again, because the agent changed something before it in the history."""

    node: int
    original: int
    changed: Message | None
    """The copy's message, if it differs from the original."""


@dataclass(eq=False)
class Step:
    """One message, with the model call that produced it and the tool calls that it made."""

    message: Message
    node: int | None = None
    """None for a repeat, and for what the agent was given or reported but no model call has."""
    repeats: int | None = None
    """The node of the same message in an earlier, equal exchange. The trace stores it only once."""
    speaker: str = ""
    remark: str = ""
    call: ModelCall | None = None
    tools: list[ToolUse] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    """If there are any, the step only stands for them."""
    divider: str = ""
    """What is said above the step if the model's context does not go on from the step before."""
    branch: int | None = None
    """The number of the side conversation that it is in, from 1, or None in the main one."""


@dataclass
class Section:
    """Steps that follow each other in the main conversation, or in one branch."""

    turn: int | None
    """The number, from 1, of the turn that begins here, if one does."""
    branch: int | None
    steps: list[Step]
    is_open: bool = False
    """Whether a branch starts unfolded, which it does if the main conversation has no model call in that turn."""

    @property
    def topic(self) -> str:
        """The first question, or failing that the first answer."""
        texts = [text_of(it.message) for it in self.steps if it.message.role != "system" and not it.copies]
        asked = [text_of(it.message) for it in self.steps if it.message.role == "user" and not it.copies]
        text = next(filter(None, asked + texts), "")
        # An agent may put the same reminder, in tags, before every question.
        return _TAGGED.sub("", text).strip() or text


@dataclass
class Conversation:
    sections: list[Section]

    @cached_property
    def steps(self) -> list[Step]:
        return [step for section in self.sections for step in section.steps]

    @cached_property
    def tools(self) -> list[ToolUse]:
        return [use for step in self.steps for use in step.tools]

    def is_open(self, step: Step) -> bool:
        """Return whether the step's tool calls and reasoning start unfolded. In a long rollout only the last do."""
        return len(self.tools) <= MAX_OPEN_CALLS or step in self.steps[-2:]


def conversation(trace: WireTrace, seats: Sequence[WireTrace] = ()) -> Conversation:
    """Return the seat's conversation, which has each node exactly once. `seats` name the speakers of its prompts."""
    turns, opening = _Steps(trace).by_turn()
    _name_speakers(trace, seats, turns, opening)
    # The system prompt and a task's earlier messages come before the first turn.
    first = turns[0].index(opening[0]) if opening and opening[0] in turns[0] else 0
    before = [step for step in turns[0][:first] if step.branch is None and not step.call and not step.tools]
    turns[0] = [step for step in turns[0] if step not in before]
    sections = [Section(None, None, before)] if before else []
    for number, steps in enumerate(turns, 1):
        is_open = not any(step.branch is None and (step.call or step.tools) for step in steps)
        for index, (branch, run) in enumerate(itertools.groupby(_gather_branches(steps), lambda step: step.branch)):
            sections.append(Section(number if trace.turns and not index else None, branch, list(run), is_open))
    return Conversation(sections)


def _gather_branches(steps: list[Step]) -> Iterator[Step]:
    """Bring together the steps of each branch where several ran at once."""
    for _, run in itertools.groupby(steps, lambda step: step.branch is None):
        yield from sorted(run, key=lambda step: step.branch or 0)


def _name_speakers(trace: WireTrace, seats: Sequence[WireTrace], turns: list[list[Step]], opening: list[Step]) -> None:
    """Name a speaker by its role. Among several seats, "user" and "assistant" would mislead, so seats are named."""
    others = [seat for seat in seats if seat.agent.name != trace.agent.name]
    has_seats = bool(others) or trace.rollout.seats > 1
    names = {"assistant": trace.agent.name, "user": "prompt"} if has_seats else {}
    for step in itertools.chain(*turns):
        step.speaker = names.get(step.message.role, step.message.role)
    speakers = {turn.reply.strip(): seat.agent.name for seat in others for turn in seat.turns if turn.reply.strip()}
    for step, turn in zip(opening, trace.turns, strict=True):
        step.speaker = speakers.get(turn.prompt.strip(), step.speaker)


class _Steps:
    """Turns a trace's exchanges into steps."""

    def __init__(self, trace: WireTrace) -> None:
        self._trace, self._exchanges, self._reports = trace, exchanges_of(trace), Reports(trace)
        self._main_nodes: set[int] = set()
        for exchange in self._exchanges:
            node = exchange.end if exchange.is_main else None
            while node is not None and node not in self._main_nodes:
                self._main_nodes.add(node)
                node = parent_of(trace, node)
        self._answers: dict[Exchange, Step] = {}
        self._branches: dict[Exchange, int] = {}
        self._branch_numbers = itertools.count(1)
        self._originals: dict[Hashable, int] = {}
        self._results: dict[str | None, int] = {}
        self._shown: dict[tuple[int, int | None], Step] = {}
        """By turn and node."""
        self._last_main: Exchange | None = None

    def by_turn(self) -> tuple[list[list[Step]], list[Step]]:
        """Return the steps of each turn, and the step that gives each turn's prompt."""
        trace = self._trace
        turns: list[list[Step]] = [[] for _ in trace.turns or [None]]
        prompts = {it.turn: it.prompt for it in self._exchanges if it.prompt is not None}
        for exchange in self._exchanges:
            turns[exchange.turn] += self._of_exchange(exchange)
        for use in (use for step in itertools.chain(*turns) for use in step.tools if not use.anchor):
            use.anchor = self._reports.new_anchor(use.call.id)
        opening, rest = [], self._reports.rest(len(turns))
        for number, turn in enumerate(trace.turns):
            steps, reply = turns[number], turn.reply.strip()
            if not (prompt := self._shown.get((number, prompts.get(number, -1)))):
                steps.insert(0, prompt := Step(Message(role="user", content=turn.prompt)))
            opening.append(prompt)
            answers = (it for it in reversed(steps) if it.branch is None and it.message.role == "assistant")
            if not (replier := next((it for it in answers if reply and reply in text_of(it.message)), None)) and reply:
                steps.append(replier := Step(Message(role="assistant", content=turn.reply), remark="the turn's reply"))
            turns[number] = _with_reported(steps, rest.pop(number, []), replier)
        turns[0] = _with_reported(turns[0], rest.get(0, []), None)
        return turns, opening

    def _of_exchange(self, exchange: Exchange) -> list[Step]:
        steps: list[Step] = []
        added, news = set(exchange.added), set(exchange.news)
        caller = self._answers.get(exchange.previous) if exchange.previous else None
        history_caller: Step | None = None
        for node in sorted(added | news | {exchange.end}):
            message = self._trace.nodes[node].message
            if message.role == "tool" and self._answer_call(caller if node in news else history_caller, node, added):
                continue
            if node in added and (copy := self._copy(exchange, node, node in news)):
                if not steps or not steps[-1].copies or steps[-1].branch != self._branch(exchange, node):
                    steps.append(Step(Message(role="system"), branch=self._branch(exchange, node)))
                steps[-1].copies.append(copy)
                history_caller = None if message.role == "assistant" else history_caller
                if node == exchange.follows and caller:
                    self._reports.attach(node, caller.tools)
            elif node in added or self._is_said_again(exchange, node):
                steps.append(step := self._step(exchange, node, node in added))
                step.remark = "put into the history" * bool(exchange.previous and node < (exchange.follows or 0))
                history_caller = step if message.role == "assistant" else history_caller
                caller = step if node == exchange.follows else caller
        if exchange.is_main:
            if first := next((step for step in steps if step.branch is None), None):
                first.divider = self._divider(exchange)
            self._last_main = exchange
        return steps

    def _step(self, exchange: Exchange, node: int, is_new: bool) -> Step:
        message, branch = self._trace.nodes[node].message, self._branch(exchange, node)
        step = Step(message, node, branch=branch) if is_new else Step(message, repeats=node, branch=branch)
        step.tools = [ToolUse(call) for call in message.tool_calls or ()]
        self._reports.attach(node, step.tools)
        self._originals.setdefault(likeness(message), node)
        self._shown[exchange.turn, node] = step
        if node == exchange.answer:
            step.call, self._answers[exchange] = exchange.call, step
        return step

    def _branch(self, exchange: Exchange, node: int) -> int | None:
        if exchange.is_main or (node in self._main_nodes and node != exchange.answer):
            return None
        if exchange not in self._branches:
            earlier = self._branches.get(exchange.previous) if exchange.previous else None
            self._branches[exchange] = earlier or next(self._branch_numbers)
        return self._branches[exchange]

    def _answer_call(self, caller: Step | None, node: int, added: set[int]) -> bool:
        """Make the node the result of the caller's call, if that call still lacks one."""
        message = self._trace.nodes[node].message
        for use in caller.tools if caller else ():
            if use.call.id == message.tool_call_id and not use.result:
                use.result, use.result_node = message, node if node in added else None
                self._originals.setdefault(likeness(message), node)
                self._results[message.tool_call_id] = node
                return True
        return False

    def _copy(self, exchange: Exchange, node: int, is_news: bool) -> Copy | None:
        message = self._trace.nodes[node].message
        # What ends a request, or goes on from an answer, is said now, even if it has been said before.
        is_said_now = is_news and message.role != "tool" and (exchange.follows is not None or node == exchange.news[-1])
        if node in (exchange.answer, exchange.prompt) or is_said_now:
            return None
        if (original := self._originals.get(likeness(message))) is not None:
            return Copy(node, original, None)
        if node == exchange.follows and exchange.previous:
            original = exchange.previous.answer
        elif message.role == "tool":
            original = self._results.get(message.tool_call_id)
        if original is None:
            return None
        self._originals[likeness(message)] = node
        return Copy(node, original, message)

    def _is_said_again(self, exchange: Exchange, node: int) -> bool:
        """Return whether a node of an earlier exchange is shown again, as the answer or as this turn's question."""
        is_question = node in (exchange.prompt, *exchange.news[-1:]) and self._trace.nodes[node].message.role == "user"
        return node == exchange.answer or (is_question and (exchange.turn, node) not in self._shown)

    def _divider(self, exchange: Exchange) -> str:
        last = self._last_main
        if not last or (last.answer is None and last.end in exchange.news):
            return ""
        if exchange.follows is None:
            return NEW_CONTEXT
        return "" if exchange.previous is (last.previous if last.answer is None else last) else REWRITTEN


def _with_reported(steps: list[Step], rest: list[tuple[ToolUse, ToolUse | None]], replier: Step | None) -> list[Step]:
    """Put each call that only the agent reported before the call that came next, or else before the turn's reply."""
    holders = {use: step for step in steps for use in step.tools}
    before: dict[Step | None, list[Step]] = defaultdict(list)
    for use, following in rest:
        place = (following and holders.get(following)) or (None if replier and replier.tools else replier)
        remark = "reported by the agent, and in no model call"
        before[place].append(Step(Message(role="assistant"), tools=[use], remark=remark, branch=place and place.branch))
    return [it for step in steps for it in (*before[step], step)] + before[None]
