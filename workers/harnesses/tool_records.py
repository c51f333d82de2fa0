"""Builds `info.tool_calls`: ties each reported tool call to the model's call, and drops what the nodes already hold."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...schemas.encoding import decode, encode, parse_object
from ...schemas.messages import Diff, Node, ToolCall, ToolCallReport
from .tool_reports import ToolReport

# A shorter text is stored again unless the nodes hold it exactly. That costs little, and one word may be all it says.
SHORT_CHARACTERS = 500
# An agent formats a result for its user with a few words of its own, such as "terminal result" and "exit code".
MAX_ADDED_WORD_CHARACTERS = 40
MAX_CANDIDATES = 20
MAX_DEPTH = 50
_FENCED = re.compile(r"(`{3,})[\w-]*\n(.*)\1", re.DOTALL)


@dataclass(eq=False)
class _ModelsCall:
    """A tool call in the nodes, with the results that the model was given for it."""

    node: int
    position: int
    call: ToolCall
    results: list[str] = field(default_factory=list)


def tool_records(reports: Sequence[ToolReport], nodes: Sequence[Node]) -> list[dict[str, Any]]:
    calls = _models_calls(nodes) if reports else []
    by_id: dict[str, list[_ModelsCall]] = defaultdict(list)
    for call in calls:
        by_id[call.call.id].append(call)
    ids = [next((it for it in _possible_ids(report.id) if it in by_id), None) for report in reports]
    named = set(ids)
    unnamed = [call for call in calls if call.call.id not in named]
    pairs: list[tuple[_ModelsCall | None, bool]] = []
    for report, call_id in zip(reports, ids, strict=True):
        # Some agents make up ids of their own, and some providers repeat one id, so the result tells calls apart.
        free = unnamed if call_id is None else by_id[call_id]
        holder = next((call for call in itertools.islice(free, MAX_CANDIDATES) if _holds(call, report)), None)
        call = holder or (free[0] if free and call_id is not None else _unanswered_call(free, report))
        if call:
            # Calls are reported in about the model's order, so one that is far behind will not be reported any more.
            del free[(index := free.index(call))]
            del free[: max(0, index - MAX_CANDIDATES // 2)]
        pairs.append((call, holder is not None))
    unpaired = {at: reports[at] for at, (call, _) in enumerate(pairs) if not call and ids[at] is None}
    answered = {(it.call.id, it.call.arguments) for it in calls if it.results}
    similar = _similar_calls(unpaired, [it for it in unnamed if (it.call.id, it.call.arguments) not in answered])
    return [
        _record(report, call or similar.get(at), is_held, has_own_input=not call).model_dump()
        for at, (report, (call, is_held)) in enumerate(zip(reports, pairs, strict=True))
    ]


def _similar_calls(reports: dict[int, ToolReport], calls: list[_ModelsCall]) -> dict[int, _ModelsCall]:
    """Pair a report with an unanswered call whose input the agent has changed, if each is like the other alone."""
    found: dict[int, _ModelsCall] = {}
    of_calls = {it: (_texts(it.call.arguments), {it.call.name}) for it in calls[-MAX_CANDIDATES:]}
    last = list(reports.items())[-MAX_CANDIDATES:] if calls else []
    of_reports = {at: (_texts(it.arguments), {it.labels.get("title")}) for at, it in last}
    for sign in (0, 1):  # An argument in common says more than the tool's name.
        alike = [(at, it) for at in of_reports for it in of_calls if of_reports[at][sign] & of_calls[it][sign]]
        counts = Counter(side for pair in alike for side in pair)
        for at, call in alike:
            if counts[at] == counts[call] == 1:
                found[at] = call
                del of_reports[at], of_calls[call]
    return found


def _texts(arguments: str) -> set[str]:
    """Return the texts among the arguments, and in their lists."""
    values = (parse_object(arguments) or {}).values()
    return {it for value in values for it in (value if isinstance(value, list) else [value]) if it and type(it) is str}


def _unanswered_call(calls: Sequence[_ModelsCall], report: ToolReport) -> _ModelsCall | None:
    """Return the call that has the report's input, and whose result never reached the model."""
    unanswered = (call for call in itertools.islice(calls, MAX_CANDIDATES) if not call.results)
    arguments = parse_object(report.arguments)
    return next((it for it in unanswered if arguments and parse_object(it.call.arguments) == arguments), None)


def _models_calls(nodes: Sequence[Node]) -> list[_ModelsCall]:
    calls: list[_ModelsCall] = []
    awaited: list[list[_ModelsCall]] = []  # For each node, the calls on its path that have no result yet.
    for index, node in enumerate(nodes):
        message, waiting = node.message, [] if node.parent is None else awaited[node.parent]
        if message.tool_calls:
            waiting = [_ModelsCall(index, position, call) for position, call in enumerate(message.tool_calls)]
            calls += waiting
        elif answered := next((it for it in waiting if it.call.id == message.tool_call_id), None):
            parts = message.content if isinstance(message.content, list) else [{"text": message.content or ""}]
            answered.results.append("\n".join(str(part.get("text", "")) for part in parts))
            waiting = [other for other in waiting if other is not answered]
        awaited.append(waiting)
    return calls


def _possible_ids(reported: str) -> Iterable[str]:
    """Return the ids that the model's call may have. Kimi Code puts "0:" before it, and Gemini CLI "TOOL__"."""
    return reported, reported.partition(":")[2] or reported, reported.partition("__")[2] or reported


def _holds(call: _ModelsCall, report: ToolReport) -> bool:
    """Return whether the model was given the reported output for this call, apart from its formatting."""
    output = report.output.strip()
    output = fenced[2].strip() if (fenced := _FENCED.fullmatch(output)) else output
    if not output:
        return False
    for result in call.results:
        if output in result or encode(output)[1:-1].decode() in result:
            return True
        if len(output) > SHORT_CHARACTERS:
            words, known = _words(output), _words(result)
            if words & known and sum(map(len, words - known)) <= MAX_ADDED_WORD_CHARACTERS:
                return True
    return False


def _words(text: str) -> set[str]:
    # An agent may give the model its result as JSON, where a line break is written as a backslash and a letter.
    return set(re.findall(r"\w+", re.sub(r"\\+[nrt]", " ", text)))


def _record(report: ToolReport, call: _ModelsCall | None, is_held: bool, has_own_input: bool) -> ToolCallReport:
    record = ToolCallReport.model_validate({"turn": report.turn, "tool_call_id": report.id, **report.labels})
    # The structured output of an edit repeats its diff.
    repeats_diff = report.output_is_structured and report.diffs and call and call.results
    if report.output and not is_held and not repeats_diff:
        record.output = _as_value(report.output) if report.output_is_structured else report.output
    record.diffs = [_without_argument(diff, call) if call else diff for diff in report.diffs] or None
    if call:
        record.node, record.position = call.node, call.position
    if has_own_input and report.arguments != "{}":
        record.arguments = _as_value(report.arguments)
    return record


def _as_value(json: str) -> Any:
    """Parse JSON, because redaction does not find a secret that is escaped twice, as JSON within a string.

    JSON that is nested too deeply for a trace to be read back stays a text.
    """
    try:
        level = [value := decode(json)]
    except ValueError:
        return json
    for _ in range(MAX_DEPTH):
        parents = (it.values() if isinstance(it, dict) else it for it in level if isinstance(it, dict | list))
        level = [child for parent in parents for child in parent]
    return json if level else value


def _without_argument(diff: Diff, call: _ModelsCall) -> Diff:
    """Replace a long new text with the name of the call's argument that holds it, if one does."""
    if len(diff.new_text or "") <= SHORT_CHARACTERS:
        return diff
    for name, value in (parse_object(call.call.arguments) or {}).items():
        if value == diff.new_text:
            return diff.model_copy(update={"new_text": None, "new_text_argument": name})
    return diff
