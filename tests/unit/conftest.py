import sys

import pytest

_started = []
sys.addaudithook(lambda event, arguments: event in ("subprocess.Popen", "os.fork") and _started.append(arguments))


@pytest.fixture(autouse=True)
def no_leaks():
    """Replaces the search for leaked processes, which is slow, with the rule of this tier: a test starts none."""
    _started.clear()
    yield
    assert not _started, "a test that starts a process belongs in tests/integration"
