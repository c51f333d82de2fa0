"""Reads the experts that a mixture-of-experts model chose for each token, from a chat completion."""

import ast
import base64
import math
import zlib
from dataclasses import dataclass

from ...schemas.encoding import dig
from ...schemas.messages import RoutedExperts
from ..failures import NoTokenIds
from .apis.neutral import Json

_BYTES = {"|u1": 1, "|i1": 1, "<u2": 2, "<i2": 2, "<u4": 4, "<i4": 4, "<i8": 8}
_NPY_START = b"\x93NUMPY\x01\x00"


@dataclass(frozen=True)
class Experts:
    dtype: str
    shape: list[int]
    data: bytes

    def rows_from(self, start: int) -> RoutedExperts:
        row_bytes = math.prod(self.shape[1:]) * _BYTES[self.dtype]
        data = base64.b64encode(zlib.compress(self.data[start * row_bytes :], 1)).decode()
        return RoutedExperts(dtype=self.dtype, shape=[self.shape[0] - start, *self.shape[1:]], data=data)


def read_experts(answer: Json, rows: int) -> Experts:
    """`rows` is the number of tokens that the model was fed. Raises NoTokenIds, or one of MALFORMED."""
    if text := answer["choices"][0].get("routed_experts"):
        experts = _from_npy(base64.b64decode(text))
    elif text := dig(answer, "sglext", "routed_experts"):
        data = base64.b64decode(text)
        experts = Experts("<i4", [rows, len(data) // 4 // max(rows, 1)], data)
    else:
        raise NoTokenIds(
            "the server gave no routed experts; start it with --enable-return-routed-experts and reach it without "
            "SGLang's router, or remove client.routed_experts"
        )
    if experts.shape[0] != rows or len(experts.data) != math.prod(experts.shape) * _BYTES[experts.dtype]:
        raise NoTokenIds(f"the server's routed experts do not have one row for each of the {rows} tokens that it read")
    return experts


def _from_npy(file: bytes) -> Experts:
    """Read version 1 of NumPy's file format, so that workers need no NumPy."""
    start = len(_NPY_START) + 2
    end = start + int.from_bytes(file[start - 2 : start], "little")
    try:
        header = ast.literal_eval(file[start:end].decode())
    except SyntaxError:
        raise ValueError("no .npy header") from None
    if not file.startswith(_NPY_START) or header["fortran_order"]:
        raise ValueError("not a .npy file in C order")
    return Experts(header["descr"], list(header["shape"]), file[end:])
