"""Redis URLs."""

import pytest

from rollstream.configs import UsageError
from rollstream.pipeline.redis.store import Store


def test_an_unescaped_character_puts_no_part_of_a_password_in_messages():
    assert Store.from_url("redis://host:1/0?password=hush@hush").label == "redis://host:1/0"
    with pytest.raises(UsageError, match="percent-encode"):
        Store.from_url("redis://user:123?hush@host")
