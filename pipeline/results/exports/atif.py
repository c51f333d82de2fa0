"""Harbor's Agent Trajectory Interchange Format: a folder with a file for each seat of each rollout."""

import base64
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ....schemas.encoding import encode
from ....schemas.episode import WireEpisode
from ....schemas.messages import Message, ModelCall, ToolCall
from ....schemas.trace import WireTrace
from ...tasks.taskset import group_of
from .conversation import main_path, named_arguments, openai_tools

Json = dict[str, Any]
_SOURCES = {"system": "system", "user": "user", "assistant": "agent"}
_PICTURE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,((?:[A-Za-z0-9+/]{4})*[A-Za-z0-9+/=]{4})")


def _present(**fields: Any) -> Json:
    return {key: value for key, value in fields.items() if value not in (None, [], {})}


def _part(part: Json, folder: Path) -> Json:
    """Convert one part of a message. ATIF refers to a picture by path, so an inline picture is saved in `folder`."""
    if part["type"] == "text":
        return part
    if not (picture := _PICTURE.fullmatch(url := part["image_url"]["url"])):
        return {"type": "text", "text": f"[image: {url[:2000]}]"}
    name = f"images/{hashlib.sha256(url.encode()).hexdigest()[:24]}.{picture[1]}"
    (folder / "images").mkdir(exist_ok=True)
    (folder / name).write_bytes(base64.b64decode(f"{picture[2]}=="))
    return {"type": "image", "source": {"media_type": f"image/{picture[1]}", "path": name}}


def _content(message: Message, folder: Path) -> str | list[Json]:
    content = message.content or ""
    return content if isinstance(content, str) else [_part(part, folder) for part in content]


def _tool_call(call: ToolCall) -> Json:
    arguments = named_arguments(call)
    as_object = {"input": call.arguments} if arguments is None else arguments
    return {"tool_call_id": call.id, "function_name": call.name, "arguments": as_object}


def _metrics(call: ModelCall | None) -> Json | None:
    usage = call and call.usage
    return usage and _present(
        prompt_tokens=usage.input_tokens,
        completion_tokens=usage.completion_tokens,
        cached_tokens=usage.cached_input_tokens,
    )


def _steps(trace: WireTrace, folder: Path) -> list[Json]:
    calls, steps = {call.node: call for call in trace.calls}, []
    for node in main_path(trace):
        message = trace.nodes[node].message
        if message.role == "tool" and steps:
            # ATIF puts a tool's result in the same step as the tool call.
            known = any(call["tool_call_id"] == message.tool_call_id for call in steps[-1].get("tool_calls", []))
            result = _present(source_call_id=message.tool_call_id if known else None, content=_content(message, folder))
            steps[-1].setdefault("observation", {"results": []})["results"].append(result)
            continue
        step = {
            "step_id": len(steps) + 1,
            "source": _SOURCES.get(message.role, "system"),
            "message": _content(message, folder),
        }
        if message.role == "assistant":
            tool_calls = list(map(_tool_call, message.tool_calls or []))
            step |= _present(
                reasoning_content=message.reasoning_content, tool_calls=tool_calls, metrics=_metrics(calls.get(node))
            )
        steps.append(step)
    return steps or [{"step_id": 1, "source": "user", "message": str(trace.task.data.prompt)}]


def _trajectory(trace: WireTrace, folder: Path) -> Json:
    config, usage, steps = trace.agent.config, trace.usage, _steps(trace, folder)
    tools = openai_tools(trace)
    version = trace.info.get("agent_info", {}).get("version", "unknown")
    return {
        "schema_version": "ATIF-v1.8",
        "session_id": f"{trace.rollout.run_uid}-{trace.rollout.id}",
        "trajectory_id": trace.id,
        "agent": _present(name=config.harness.id, version=version, model_name=config.model, tool_definitions=tools),
        "steps": steps,
        "final_metrics": {
            "total_prompt_tokens": usage.input_tokens,
            "total_completion_tokens": usage.completion_tokens,
            "total_cached_tokens": usage.cached_input_tokens or 0,
            "total_steps": len(steps),
        },
        "extra": {"task": trace.task.key, "seat": trace.agent.name, "status": trace.status}
        | trace.model_dump(include={"reward", "rewards", "metrics", "stop_condition", "errors"}),
    }


def write(episodes: Iterable[WireEpisode], path: Path) -> int:
    path.mkdir()
    count = 0
    for trace in (trace for episode in episodes for trace in episode.traces):
        name = f"{group_of(trace.rollout.id)}.{group_of(trace.agent.name)}.json"
        (path / name).write_bytes(encode(_trajectory(trace, path)))
        count += 1
    return count
