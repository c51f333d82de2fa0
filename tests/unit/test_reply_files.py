"""The files in which the verify command gets the reply."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from rollstream.configs.taskset import VerifyConfig
from rollstream.workers.rollout.reply_files import last_code_block, reply_files


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ("x = 1\n", "x = 1\n"),
        ("Use `x` or ```y``` here.", "Use `x` or ```y``` here."),
        ("First:\n```python\nold\n```\nBetter:\n```py\nx = 1\n```\nDone.", "x = 1\n"),
        ("```\r\nif x:\r\n\ty\r\n```\r\n", "if x:\r\n\ty\r\n"),
        ("~~~ python title=a\nx = 1\n~~~", "x = 1\n"),
        ("Here it is: ```python\nx = 1\n```\nDone.", "x = 1\n"),
        ("In `f`, ~3 lines: ```\nx = 1\n```", "x = 1\n"),
        ("1. Write:\n   ```python\n   if x:\n       y\n   ```\n2. Run it.", "if x:\n    y\n"),
        ("````md\n```\ninner\n```\n````", "```\ninner\n```\n"),
        ('```\ndef f():\n    """\n    ```\n    """\n```', 'def f():\n    """\n    ```\n    """\n'),
        ("```python\nx = 1```\nDone.", "x = 1\n"),
        ("```python\nx = 1\ny =", "x = 1\ny ="),
        ("```python\nx = 1\n```\n```", "x = 1\n"),
        ("Title\n~~~~~\n\n```python\nx = 1\n```", "x = 1\n"),
    ],
)
def test_the_code_is_the_last_fenced_block_or_else_the_reply(reply, code):
    assert last_code_block(reply) == code


@given(*[st.text("ab `~\n\t#", max_size=30).filter(lambda text: "```" not in text and "~~~" not in text)] * 2)
def test_a_block_comes_out_of_any_prose_unchanged(prose, code):
    assert last_code_block(f"{prose}\n```python\nx{code}\n```\n{prose}") == f"x{code}\n"


def test_thinking_is_in_neither_file():
    config = VerifyConfig(command="true", reply_file="reply.txt", code_file="a.py")
    files = reply_files(config, "<think>\n```\ndraft\n```\n</think>x = 1")
    assert files == {"reply.txt": "x = 1", "a.py": "x = 1"}


@pytest.mark.parametrize(
    "paths", [{"reply_file": "../a"}, {"reply_file": "a", "code_file": "./a"}, {"code_file": "a", "files": {"a/b": ""}}]
)
def test_a_path_outside_the_workspace_or_of_another_file_is_refused(paths):
    with pytest.raises(ValidationError, match=r"not inside the workspace|a path of its own"):
        VerifyConfig(command="true", **paths)
