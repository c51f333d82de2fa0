"""`rollstream init`"""

import os
import re
import shlex
from pathlib import Path

from ..configs.errors import UsageError
from .exits import Exit
from .terminal import show

STARTER = Path(__file__).parent.parent / "configs" / "starter"
CONFIG = "eval.toml"
ACP_HARNESS = """\
[env.agent.harness]
id = "acp"                      # try the agent alone with: rollstream harness check eval.toml
command = ["{python}", "{config_dir}/agent.py"]     # {python} is rollstream's own, which has the ACP SDK
metadata = { grace = 0 }        # the agent sends nothing after its response, so a turn need not wait for more

"""


def init(folder: Path, agent: str) -> int:
    names = [CONFIG, "tasks.csv", "reward.py", *(["agent.py"] if agent == "acp" else [])]
    if taken := [str(folder / name) for name in names if os.path.lexists(folder / name)]:
        raise UsageError(f"this would overwrite {', '.join(taken)}; name another folder, as in `rollstream init mine`")
    files = {name: (STARTER / name).read_text(encoding="utf-8") for name in names}
    if agent == "acp":
        files[CONFIG] = re.sub(r"\[env\.agent\.harness]\n.*?\n\n", ACP_HARNESS, files[CONFIG], flags=re.DOTALL)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    show(f"Wrote {', '.join(str(folder / name) for name in names)}.")
    show(f"Next: rollstream run {shlex.quote(str(folder / CONFIG))}")
    return Exit.OK
