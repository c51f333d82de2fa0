"""Contract tests for plugin authors. Subclass one in a pytest file, and give it the config of your harness or runtime.

They need pytest and pytest-asyncio, which the extra `testing` installs.
"""

import pytest

pytest.register_assert_rewrite(f"{__name__}.harness_contract", f"{__name__}.runtime_contract")

from .harness_contract import HarnessContract  # noqa: E402
from .runtime_contract import RuntimeContract  # noqa: E402

__all__ = ["HarnessContract", "RuntimeContract"]
