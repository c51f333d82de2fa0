"""Reads a test report in the Common Test Report Format, which Harbor's tasks write with pytest-json-ctrf."""

from collections import Counter
from typing import Any

from ....schemas.encoding import decode, dig
from ...redaction import head

MAX_TESTS = 1000
STATUSES = ("passed", "failed", "skipped", "other")


def read_report(data: bytes) -> dict[str, Any]:
    """Return `tests` and `test_counts` for `info.verify`, or nothing if the data is not such a report."""
    try:
        listed = dig(decode(data), "results", "tests")
    except (ValueError, RecursionError):
        return {}
    if not isinstance(listed, list):
        return {}
    tests = [_test(it) for it in listed if isinstance(it, dict)]
    counts = Counter(test["status"] for test in tests)
    if len(tests) > MAX_TESTS:
        tests = sorted(tests, key=lambda test: test["status"] != "failed")[:MAX_TESTS]
    return {"tests": tests, "test_counts": {status: counts[status] for status in STATUSES}}


def _test(given: dict[str, Any]) -> dict[str, str]:
    status = given.get("status")
    test = {"name": head(str(given.get("name", "")), 300), "status": str(status) if status in STATUSES else "other"}
    message = given.get("message") if status != "passed" else None
    return test | ({"message": head(message, 500)} if message and isinstance(message, str) else {})
