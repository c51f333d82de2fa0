"""A trace that parses a field when it is first read. Scoring reads few, and the rest pass on as the bytes they were."""

from functools import cache
from typing import Any, Self

from pydantic import TypeAdapter

from ...schemas.encoding import encode, split_object
from ...schemas.trace import TRACE_VERSION, WireTrace

# Scoring reads these and never changes them.
_GIVEN = ("task", "agent", "turns", "root_reply", "tools")
_FIELDS = WireTrace.model_fields
_REQUIRED = {field for field, info in _FIELDS.items() if info.is_required()}
# What scoring needs, and what agents and users shape freely. The session worker's own types vouch for the rest.
_CHECKED = ("rollout", "is_completed", "stop_condition", "info", "errors", "timing", "task", "tools")


@cache
def _adapter(field: str) -> TypeAdapter[Any]:
    """Of a list, so that the value nests as deeply as in a whole trace, whose readers have a limit."""
    return TypeAdapter(list[_FIELDS[field].annotation])  # pyright: ignore[reportInvalidTypeForm]


class LazyTrace(WireTrace):
    """Only for the scorer: `to_json` is the one way to write it. Reading a field may raise ValueError."""

    __slots__ = ("stored",)

    @classmethod
    def of(cls, line: bytes) -> Self:
        """Raises ValueError."""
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
            return vars(self).setdefault(field, _adapter(field).validate_json(b"[%s]" % stored)[0])
        return vars(self).setdefault(field, _FIELDS[field].get_default(call_default_factory=True))

    def __setattr__(self, field: str, value: Any) -> None:
        vars(self)[field] = value

    @property
    def last_reply(self) -> str:
        return self.root_reply or super().last_reply

    def to_json(self) -> bytes:
        read = {field: value for field, value in vars(self).items() if field not in _GIVEN}
        dumped = {field: _adapter(field).dump_python([value])[0] if value else value for field, value in read.items()}
        return encode(self.stored | dumped)
