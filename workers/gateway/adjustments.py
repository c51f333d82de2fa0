"""Changes a request that a model has refused because of one field, which the refusal names.

Models differ in the fields that they take, even at one provider, and no table of them stays right for long.
"""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from ...schemas.encoding import dig
from ..failures import ContextExceeded, Failure, ProviderRejected
from .apis.neutral import Json
from .errors import ABOUT_MAX_TOKENS, own_words

_OTHER_NAME = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_OUTPUT_LIMITS = (*_OTHER_NAME, "max_output_tokens")
_UNKNOWN_FIELD = re.compile(r"unsupported|not supported|unknown|unrecognized|unexpected|not permitted|forbidden", re.I)
_MODELS_LIMIT = re.compile(r"max_tokens: \d+ > (\d+)")
_ROOM = re.compile(r"(\d+) \+ \d+ > (\d+)")
_PARAM = re.compile(r"\bparam: ([\w.]+)")
_LEAST_USEFUL_LIMIT = 256


class Adjustment(NamedTuple):
    """Removes a field, gives it another name, or lowers it."""

    field: str
    """The dotted name of the field."""
    refused_value: Any = None
    """The adjustment applies only to this value, since a model that refuses one reasoning effort may take another."""
    new_name: str | None = None
    new_value: int | None = None
    is_lasting: bool = True
    """False if the refusal depended on the size of the prompt, so that it says nothing about other calls."""

    @property
    def is_removal(self) -> bool:
        return self.new_name is None and self.new_value is None

    def undoes(self, other: "Adjustment") -> bool:
        return (self.field, self.new_name) == (other.new_name, other.field)

    def fits(self, body: Json, optional: Collection[str]) -> bool:
        if self.new_name:
            return self.field in body
        return self.field in optional and dig(body, *self.field.split(".")) == self.refused_value

    def apply(self, body: Json) -> Json:
        if self.new_name:
            return {(self.new_name if key == self.field else key): value for key, value in body.items()}
        return _without(body, *self.field.split(".")) if self.is_removal else body | {self.field: self.new_value}


def _without(table: Json, key: str, *inner: str) -> Json:
    rest = inner and _without(table[key], *inner)
    return {name: value for name, value in table.items() if name != key} | ({key: rest} if rest else {})


def find_adjustment(
    failure: Failure, body: Json, optional: Collection[str], required: Collection[str]
) -> Adjustment | None:
    """Return the adjustment that the provider's refusal calls for, or None.

    Only an `optional` field's value is changed, and one that the API has as `required` is never removed.
    """
    if not isinstance(failure, ProviderRejected):
        return None
    text, present = own_words(failure.body), [name for name in optional if dig(body, *name.split(".")) is not None]
    if "max_tokens" in present and (limit := _MODELS_LIMIT.search(text)):
        return Adjustment("max_tokens", body["max_tokens"], new_value=int(limit[1]))
    if isinstance(failure, ContextExceeded):
        name = next((name for name in present if name in _OUTPUT_LIMITS and ABOUT_MAX_TOKENS.search(text)), None)
        return _make_room(text, name, body[name], name in required) if name else None
    present = [name for name in present if name not in required]
    # An error that quotes the limit's value is about that value, and not about the name.
    renamable = [
        name
        for name in _OTHER_NAME
        if name in body
        and name not in required
        and _UNKNOWN_FIELD.search(text)
        and not re.search(rf"\b{re.escape(str(body[name]))}\b", text)
    ]
    name = _first_named(text, [*present, *renamable])
    if name in renamable:
        return Adjustment(name, new_name=_OTHER_NAME[name])
    return Adjustment(name, dig(body, *name.split("."))) if name else None


def _make_room(error: str, name: str, limit: int, is_required: bool) -> Adjustment | None:
    """Give up an output limit that the rest of the context window cannot hold, or lower it if the API requires one."""
    if not is_required:
        return Adjustment(name, limit, is_lasting=False)
    room = int(sizes[2]) - int(sizes[1]) if (sizes := _ROOM.search(error)) else limit // 4
    return Adjustment(name, limit, new_value=room, is_lasting=False) if _LEAST_USEFUL_LIMIT <= room < limit else None


def _first_named(error: str, fields: list[str]) -> str | None:
    """Return the field that the error is about. Some errors go on to quote the whole request, so take the first."""
    param = _PARAM.search(error)
    for text in (param[1], error) if param else (error,):
        found = [(re.search(rf"\b{name.rpartition('.')[2]}\b", text, re.IGNORECASE), name) for name in fields]
        if places := [(match.start(), name) for match, name in found if match]:
            return min(places)[1]
    return None
