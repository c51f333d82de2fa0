"""What a release gave its users keeps working. `tests/fixtures/released` was written by the release 254ab2b."""

import json

import pytest

from ..support.surface import breaks, surface
from ..support.world import ROOT

RELEASED = ROOT / "tests/fixtures/released"


def test_the_released_names_commands_and_keys_are_whole():
    assert breaks(json.loads((RELEASED / "surface.json").read_text()), surface()) == []


@pytest.mark.parametrize(
    ("now", "works"),
    [
        (["task", "out='runs'", "fresh=False", "*", "box=None", "more=1"], True),
        (["task=None", "out='runs'", "*", "box=None"], True),
        (["task", "*", "box=None", "out='runs'"], False),
        (["task", "fresh=False", "out='runs'", "*", "box=None"], False),
        (["task", "out='elsewhere'", "*", "box=None"], False),
        (["task", "out='runs'", "*", "box=None", "needed"], False),
        (["task", "out='runs'"], False),
        ("attribute", False),
        (None, False),
    ],
)
def test_only_an_optional_addition_keeps_a_callable_working(now, works):
    released = {"f()": ["task", "out='runs'", "*", "box=None"]}
    assert breaks(released, {"f()": now} if now else {}) == ([] if works else ["f()"])
