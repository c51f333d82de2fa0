"""A compact form for the tokens of a long trace, while it is in Redis. Unpacking gives back exactly the same values.

The nodes lose their three lists, and the trace gains the key `packed_tokens`. Its `data` has every node's ids as 64-bit
integers, then their logprobs as 64-bit floats, then their masks as bytes. The numbers are stored byte by byte: the
first byte of each, then the second, and so on. Most of those runs are zeros, which zlib removes.
"""

import base64
import struct
import zlib
from collections.abc import Iterator
from typing import Any

from .encoding import decode, encode, split_object

KEY = "packed_tokens"
LEAST_TOKENS = 8192
"""A shorter trace is left as it is, and so stays readable in `redis-cli`."""
_LISTS = ("token_ids", "mask", "logprobs")
_WIDTH = 8

Lists = tuple[list[int], list[bool], list[float]]


def _to_bytes(code: str, numbers: list[Any]) -> bytes:
    data = struct.pack(f"<{len(numbers)}{code}", *numbers)
    return b"".join(data[byte::_WIDTH] for byte in range(_WIDTH))


def _from_bytes(code: str, stored: bytes) -> list[Any]:
    data, count = bytearray(len(stored)), len(stored) // _WIDTH
    for byte in range(_WIDTH):
        data[byte::_WIDTH] = stored[byte * count : (byte + 1) * count]
    return list(struct.unpack(f"<{count}{code}", data))


def pack(trace: dict[str, Any]) -> None:
    """Pack the tokens of a dumped trace, if it has enough of them."""
    nodes = trace["nodes"]
    counts = [(len(node.get("token_ids", ())), len(node.get("logprobs", ()))) for node in nodes]
    if sum(tokens for tokens, _ in counts) >= LEAST_TOKENS:
        ids, mask, logprobs = ([it for node in nodes for it in node.pop(name, ())] for name in _LISTS)
        data = zlib.compress(_to_bytes("q", ids) + _to_bytes("d", logprobs) + bytes(mask), 1)
        trace[KEY] = {"counts": counts, "data": base64.b64encode(data).decode()}


def unpack(packed: dict[str, Any]) -> Iterator[Lists]:
    """Yield the ids, the mask and the logprobs of each node. Raises ValueError."""
    try:
        data = zlib.decompress(base64.b64decode(packed["data"]))
        ids_end, logprobs_size = (_WIDTH * sum(column) for column in zip(*packed["counts"], strict=True))
        ids, logprobs = _from_bytes("q", data[:ids_end]), _from_bytes("d", data[ids_end : ids_end + logprobs_size])
        mask = list(struct.unpack(f"{len(ids)}?", data[ids_end + logprobs_size :]))
    except (zlib.error, struct.error, KeyError, TypeError) as error:
        raise ValueError(f"{KEY} is damaged: {error}") from None
    at = sampled_at = 0
    for tokens, sampled in packed["counts"]:
        yield ids[at : at + tokens], mask[at : at + tokens], logprobs[sampled_at : sampled_at + sampled]
        at, sampled_at = at + tokens, sampled_at + sampled


def unpack_line(line: bytes) -> bytes:
    """Return a trace's line of JSON with its tokens as lists. Raises ValueError."""
    if KEY.encode() not in line or KEY not in (fields := split_object(line)):
        return line
    nodes = decode(bytes(fields["nodes"]))
    for node, lists in zip(nodes, unpack(decode(bytes(fields.pop(KEY)))), strict=True):
        node |= {name: values for name, values in zip(_LISTS, lists, strict=True) if values}
    return encode(fields | {"nodes": nodes})
