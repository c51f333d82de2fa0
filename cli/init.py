"""`rollstream init`"""

import os
import shlex
import shutil
from pathlib import Path

from ..configs.errors import UsageError
from .exits import Exit
from .terminal import show

STARTER = Path(__file__).parent.parent / "configs" / "starter"
FILES = ("eval.toml", "tasks.csv", "reward.py")


def init(folder: Path) -> int:
    if taken := [str(folder / name) for name in FILES if os.path.lexists(folder / name)]:
        raise UsageError(f"this would overwrite {', '.join(taken)}; name another folder, as in `rollstream init mine`")
    folder.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        shutil.copyfile(STARTER / name, folder / name)
    show(f"Wrote {', '.join(str(folder / name) for name in FILES)}.")
    show(f"Next: rollstream run {shlex.quote(str(folder / FILES[0]))}")
    return Exit.OK
