"""Gives an agent the skills in a Harbor task's `skills_dir`. A skill is a folder with a file SKILL.md."""

import posixpath
import re

from ...failures import Unsupported
from ...runtimes.base import Runtime
from ...supervisor.files import LEFT_OUT

MAX_BYTES = 64 * 2**20
_DESCRIPTION = re.compile(r"\A\ufeff?---\s*$.*?^description:[ \t]*[>|]?[-+]?(.*?)^(?:---|[\w-]+:)", re.M | re.S)


async def give_skills(box: Runtime, source: str, agents_folder: str | None) -> str | None:
    """Copy the skills to the folder under HOME where the agent looks for them.

    For an agent that has no such folder, return a text that lists them, for its system prompt.
    """
    source = posixpath.normpath(posixpath.join(box.workspace, source))
    entries = {name.partition("/")[2]: it for name, it in (await box.read_tree(source, (), MAX_BYTES)).items()}
    entries.pop("", None)
    if any(mode == LEFT_OUT for mode, _ in entries.values()):
        raise Unsupported(f"the skills in {source} are unreadable or over 64 MiB; keep large files elsewhere")
    if agents_folder:
        await box.write_entries(box.home, {f"{agents_folder}/{name}": entry for name, entry in entries.items()})
        return None
    lines = []
    for name in (name for name in entries if name.partition("/")[2] == "SKILL.md"):
        described = _DESCRIPTION.search(entries[name][1][:8000].decode(errors="replace"))
        lines.append(f"- {source}/{name}" + (f": {' '.join(described[1].split())}" if described else ""))
    heading = "These files describe skills. Before you do work that one of them covers, read it and follow it."
    return "\n".join([heading, *lines]) if lines else None
