"""Run folders that are built in this process, and a scripted reader for scans."""

import json
import re

from rollstream.pipeline.results.folder import RunFolder
from rollstream.pipeline.results.lines import Outline, scan
from rollstream.schemas import WireTrace
from rollstream.schemas.trace import to_lines

from .rollouts import make_spec, make_trace

SPEC = make_spec()


def said(role, content=None, **more):
    return {"role": role, "content": content, **more}


def calling(arguments, name="bash", **more):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return said("assistant", tool_calls=[{"id": "call_1", "name": name, "arguments": text}], **more)


def trace_of(key, *messages, seat="agent", index=0, revision=1, seats=1, data=None, **fields):
    """A scored trace whose nodes are the messages in a line. A text stands for a reply."""
    record = make_trace(SPEC, key, index, **data or {}).model_dump()
    messages = [said("assistant", it) if isinstance(it, str) else it for it in messages]
    record["nodes"] = [
        {"parent": at - 1 if at else None, "sampled": it["role"] == "assistant", "message": it}
        for at, it in enumerate(messages)
    ]
    record["rollout"] |= {"revision": revision, "seats": seats}
    record["agent"]["name"] = seat
    return WireTrace.model_validate(record | {"ok": True, "reward": 1.0, "stop_condition": "agent_completed"} | fields)


def failed(message="it broke"):
    return {
        "ok": False,
        "reward": None,
        "stop_condition": "error",
        "errors": [{"type": "BoxError", "message": message}],
    }


def store(location, *rollouts):
    """Store each trace, or list of seats, as a sink would. Return the RunFolder."""
    folder = RunFolder(location)
    folder.files.prepare()
    if not folder.find_spec():
        folder.write_spec(SPEC)
    lines = [to_lines(it if isinstance(it, list) else [it]) for it in rollouts]
    outlines = [next(scan(it.splitlines(), "", SPEC.uid, Outline))[0] for it in lines]
    traces = folder.open_traces(SPEC.uid)
    traces.write(list(zip(outlines, lines, strict=True)))
    traces.close()
    return folder


def pieces_in(conversation):
    """The (step, text) of each piece of the transcript that a scan's request holds."""
    tag = re.search(r"\[(\w+) start\]", conversation.system)[1]
    _, *found = re.split(rf"^\[{tag} (\S+?)\].*\n?", conversation.messages[-1].text, flags=re.M)
    return [piece for piece in zip(found[::2], found[1::2], strict=True) if piece[0] not in ("start", "end")]


def verdict(flagged, *steps, reasoning="because"):
    return json.dumps({"reasoning": reasoning, "steps": steps, "flagged": flagged})


def flagging(needle):
    """A script for the StrictProvider that flags and cites each step that holds the text."""

    def script(conversation):
        steps = [step for step, text in pieces_in(conversation) if needle in text]
        return verdict(bool(steps), *steps)

    return script
