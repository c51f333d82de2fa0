"""A child process that runs reward code.

It writes one line when it is ready. Then, for each call, it reads a request line and a trace line and writes one line
back. An empty trace line asks it only to load the function and check its arguments.
"""

import asyncio
import gc
import inspect
import math
import os
import sys
from collections.abc import Callable
from typing import Any

from ...schemas.encoding import decode, encode
from ...schemas.trace import WireTrace
from ..failures import RewardError, as_error
from ..user_code import load_function
from . import rewards


def _load(request: dict[str, Any]) -> Callable[..., Any]:
    where, _, name = request["fn"].rpartition(":")
    if not callable(function := load_function(request["fn"], request["file"]) if where else getattr(rewards, name)):
        raise RewardError(f"{where} defines no function {name!r}")
    return function


def _check_arguments(function: Callable[..., Any], args: dict[str, Any]) -> None:
    try:
        inspect.signature(function).bind(None, **args)
    except TypeError as error:
        raise RewardError(f"it cannot be called as fn(trace, **args): {error}") from None


def _as_score(value: Any) -> float:
    if not hasattr(type(value), "__float__") or isinstance(value, str) or not math.isfinite(value):
        raise RewardError(f"the function returned {repr(value)[:200]}, not a finite number")
    return float(value)


def _answer(request: dict[str, Any], trace: bytes, runner: asyncio.Runner) -> dict[str, Any]:
    try:
        function = _load(request)
        if not trace.strip():
            _check_arguments(function, request["args"])
            return {"score": 0}
        value = function(WireTrace.model_validate_json(trace), **request["args"])
        if isinstance(value, rewards.Graded):
            return value._asdict()
        return {"score": _as_score(runner.run(value) if inspect.iscoroutine(value) else value)}
    except BaseException as problem:
        return {"error": as_error(problem).model_dump()}


def main() -> None:
    # Move the pipes off stdin and stdout, so that reward code that prints or reads input cannot corrupt them.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # The current directory goes last, so that a user's module is found but cannot shadow an installed one.
    sys.path.append(os.curdir)
    # Build the model up front, so that the time does not count against the first reward's timeout.
    WireTrace.model_rebuild()
    gc.freeze()
    gc.enable()
    with asyncio.Runner() as runner:
        answers.write(b"{}\n")
        answers.flush()
        for line in requests:
            answers.write(encode(_answer(decode(line), requests.readline(), runner)) + b"\n")
            answers.flush()
