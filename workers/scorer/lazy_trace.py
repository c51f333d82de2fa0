"""A trace that parses each field on first access.

Scoring reads few fields, and the others are written back as their original bytes.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, Self

import msgspec
from pydantic import TypeAdapter

from ...schemas.encoding import encode, split_object
from ...schemas.trace import TRACE_VERSION, WireTrace

# Scoring may read these fields but never changes them, so they are always written back as stored.
_READ_ONLY = ("task", "agent", "turns", "root_reply", "tools")
_FIELDS = WireTrace.model_fields
_REQUIRED = {field for field, info in _FIELDS.items() if info.is_required()}
# These fields are validated up front: scoring needs them, or agents and users control their content. The other fields
# come from the session worker's own typed models, and are trusted.
_CHECKED = ("rollout", "is_completed", "stop_condition", "info", "errors", "timing", "task", "tools")


class _CallsCost(msgspec.Struct):
    """The fields of a ModelCall that `Trace.cost` reads."""

    cost: float | None = None
    usage: dict[str, Any] | None = None
    error: dict[str, Any] | None = None


_decode_costs = msgspec.json.Decoder(list[_CallsCost]).decode


@cache
def _adapter(field: str) -> TypeAdapter[Any]:
    """Return a validator for a list of the field's type.

    The list nests the value as deeply as it is in a whole trace, so that the parser's depth limit applies just as it
    will for the trace's readers.
    """
    return TypeAdapter(list[_FIELDS[field].annotation])  # pyright: ignore[reportInvalidTypeForm]


def _as_plain(field: str, value: Any) -> Any:
    if not value or isinstance(value, str | int | float):
        return value
    return _adapter(field).serializer.to_python([value])[0]


class LazyTrace(WireTrace):
    """A WireTrace for the scorer only. Serialise it only with `to_json`. Reading a field may raise ValueError."""

    __slots__ = ("stored",)

    @classmethod
    def of(cls, line: bytes) -> Self:
        """Return the trace in a line of JSON. Raises ValueError if it is malformed or its version is too new."""
        trace = cls.__new__(cls)
        object.__setattr__(trace, "stored", split_object(line))
        if missing := _REQUIRED - trace.stored.keys():
            raise ValueError(f"the trace has no {min(missing)}")
        if trace.version > TRACE_VERSION:
            raise ValueError(f"trace version {trace.version} is newer than this scorer reads; upgrade it")
        for field in _CHECKED:
            getattr(trace, field)
        return trace

    def __getattr__(self, field: str) -> Any:
        if field not in _FIELDS:
            raise AttributeError(field)
        if (stored := self.stored.get(field)) is not None:
            return vars(self).setdefault(field, _adapter(field).validator.validate_json(b"[%s]" % stored)[0])
        return vars(self).setdefault(field, _FIELDS[field].get_default(call_default_factory=True))

    def __setattr__(self, field: str, value: Any) -> None:
        vars(self)[field] = value

    @property
    def last_reply(self) -> str:
        return self.root_reply or super().last_reply

    def _priced_calls(self) -> Sequence[Any]:
        return self.calls if "calls" in vars(self) else _decode_costs(self.stored.get("calls", b"[]"))

    def to_json(self) -> bytes:
        read = {field: _as_plain(field, value) for field, value in vars(self).items() if field not in _READ_ONLY}
        return encode(self.stored | read)
