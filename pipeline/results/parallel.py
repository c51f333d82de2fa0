"""Reads a large local file of traces on several cores. It forks, so only a command with no threads may use it."""

import contextlib
import io
import itertools
import multiprocessing
import os
import signal
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import BinaryIO, TypeVar

import msgspec

from ...configs.errors import UsageError
from ..files.local import LocalFiles
from .folder import RunFolder
from .lines import Outline, OutlineT, scan
from .segments import find_parts, repeated

T = TypeVar("T")

MIN_FILE_BYTES, BLOCK_BYTES = 32 * 2**20, 2 * 2**20
MAX_PROCESSES = 8


def map_traces(
    folder: RunFolder, shape: type[OutlineT], convert: Callable[[Iterable[tuple[OutlineT, bytes]]], Iterable[T]]
) -> Generator[T, None, None]:
    """Yield what `convert` makes of the run's traces, in their order. It may be given a block of them at a time."""
    uid, where = folder.read_spec().uid, str(folder.traces_path)
    parts = find_parts(folder.files, uid) if isinstance(folder.files, LocalFiles) else None
    processes = min(MAX_PROCESSES, os.cpu_count() or 1)
    if not parts or not parts.file or parts.segments or parts.file.size < MIN_FILE_BYTES or processes < 2:
        yield from convert(folder.read_traces(uid, shape))
        return

    def convert_block(start: int, end: int) -> tuple[list[str], list[T]]:
        lines = io.BytesIO(os.pread(file.fileno(), end - start, start))
        place = f"{where} after byte {start}" if start else where
        traces = [(outline, text) for outline, text in scan(lines, place, uid, shape) if outline]
        return [outline.rollout.id for outline, _ in traces], list(convert(traces))

    with folder.files.open(parts.file) as file:
        size, seen = os.fstat(file.fileno()).st_size, set[str]()
        blocks = list(itertools.pairwise([*_block_starts(file.fileno(), size), size]))
        for rollouts, results in _in_processes(convert_block, blocks, processes):
            for rollout in rollouts:
                if rollout in seen:
                    raise repeated(where, rollout)
                seen.add(rollout)
            yield from results


def _block_starts(descriptor: int, size: int) -> Iterator[int]:
    """A block starts with the first line of a rollout, so that each rollout's seats stay together."""
    with open(descriptor, "rb", buffering=2**16, closefd=False) as file:
        start = 0
        while start < size:
            yield start
            file.seek(start + BLOCK_BYTES)
            file.readline()
            last = _next_rollout(file)
            while (start := file.tell()) < size and _next_rollout(file) == last:
                pass


def _next_rollout(file: BinaryIO) -> str | None:
    with contextlib.suppress(ValueError, RecursionError):  # The block's reader reports a line that is not a trace.
        return msgspec.json.decode(file.readline(), type=Outline).rollout.id


def _in_processes(work: Callable[[int, int], T], blocks: list[tuple[int, int]], count: int) -> Iterator[T]:
    """Yield the blocks' results in order. A child waits until its result is read, and ends if its parent has."""
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe(duplex=False) for _ in range(count)]

    def serve(own: Connection, its_blocks: list[tuple[int, int]]) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for end in {*itertools.chain(*pipes)} - {own}:
            end.close()
        with contextlib.suppress(BrokenPipeError):
            try:
                for block in its_blocks:
                    own.send(work(*block))
            except UsageError as error:
                own.send(error)

    children = [context.Process(target=serve, args=(pipes[n][1], blocks[n::count])) for n in range(count)]
    with contextlib.ExitStack() as stack:
        for child, (reader, writer) in zip(children, pipes, strict=True):
            child.start()
            writer.close()
            for end in (reader.close, child.join, child.kill):
                stack.callback(end)
        for number in range(len(blocks)):
            try:
                result = pipes[number % count][0].recv()
            except EOFError:
                raise UsageError(
                    "a process that read the traces has died, so the rest is not read; try again"
                ) from None
            if isinstance(result, UsageError):
                raise result
            yield result
