"""Exit statuses."""

from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    FAILURES = 1
    USAGE = 2
    UNDER_THRESHOLD = 3
    INTERRUPTED = 130


def exit_status(failures: int, mean: float | None = None, fail_under: float | None = None) -> Exit:
    # If failures left the run with no mean, report the failures: measuring nothing is not the same as scoring too low.
    if fail_under is not None and (mean < fail_under if mean is not None else not failures):
        return Exit.UNDER_THRESHOLD
    return Exit.FAILURES if failures else Exit.OK
