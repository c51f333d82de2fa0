"""Configs of rollouts with several seats."""

import pytest
from pydantic import ValidationError

from rollstream.configs import RunConfig

from ..support.project import puppet_seat


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"id": "agentic-judge", "judge": puppet_seat()}, "must be a sandbox"),
        ({"user": puppet_seat()}, 'needs env.id = "user-sim"'),
        ({"id": "user-sim"}, "user\n  Field required"),
        ({"id": "user-sim", "user": {}}, "set `model`"),
        ({"id": "usersim"}, "did you mean 'user-sim'"),
        ({"id": "flow.py:play", "critic": {"harnes": {}}}, "did you mean 'harness'"),
    ],
)
def test_an_env_that_cannot_work_is_refused(env, words):
    with pytest.raises(ValidationError, match=words):
        RunConfig.model_validate({"name": "a", "env": {"agent": puppet_seat(), **env}})
