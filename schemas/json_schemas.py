"""The JSON Schemas of the public records. `python -m rollstream.schemas.json_schemas` writes them beside this file."""

import json
from pathlib import Path
from typing import Any, get_args

from .episode import WireEpisode
from .event import EventType
from .trace import WireTrace

FOLDER = Path(__file__).parent
_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
_TEXT, _MAYBE_TEXT = {"type": "string"}, {"type": ["string", "null"]}
_DATA: dict[EventType, dict[str, Any]] = {
    "rollout.started": {"worker": _TEXT},
    "turn.started": {"prompt": _TEXT},
    "update": {"sessionUpdate": _TEXT},
    "meta": {"namespace": _TEXT, "index": {"type": "integer"}, "value": {}},
    "model.call": {"time": {"type": "object"}},
    "turn.ended": {"stop_reason": _MAYBE_TEXT, "reply": _TEXT},
    "rollout.completed": {"stop_condition": _MAYBE_TEXT},
    "rollout.retried": {"type": _TEXT, "message": _TEXT},
    "rollout.scored": {"status": {"enum": ["scored", "error", "cancelled"]}, "reward": {"type": ["number", "null"]}},
}


def _object_with(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _event() -> dict[str, Any]:
    count, cut = (
        {"type": "string", "pattern": "^[0-9]+$"},
        _object_with({"truncated": {"type": "integer"}, "start": _TEXT}),
    )
    fields = {"type": {"enum": list(get_args(EventType))}, "rollout": _TEXT, "attempt": count, "seq": count}
    fields |= {
        "turn": {"type": "string", "pattern": "^[0-9]*$"},
        "data": _TEXT | {"contentMediaType": "application/json"},
    }
    by_type = [
        {
            "if": {"properties": {"type": {"const": kind}}},
            "then": {"properties": {"data": {"contentSchema": {"anyOf": [_object_with(_DATA[kind]), cut]}}}},
        }
        for kind in get_args(EventType)
    ]
    return {
        "title": "Event",
        "description": "The fields of an entry of the events stream.",
        **_object_with(fields),
        "allOf": by_type,
    }


def build() -> dict[str, str]:
    """Return the text of each schema, by file name."""
    schemas = {"trace": WireTrace.model_json_schema(), "episode": WireEpisode.model_json_schema(), "event": _event()}
    return {f"{name}.schema.json": json.dumps(_DIALECT | schema, indent=1) + "\n" for name, schema in schemas.items()}


if __name__ == "__main__":
    for name, text in build().items():
        (FOLDER / name).write_text(text)
