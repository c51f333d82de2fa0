"""What a run was made from, besides its config."""

from ..configs.base import Omitted
from .record import Record


class Provenance(Record):
    version: str
    """rollstream's version."""
    task_files: dict[str, str] = {}
    """The SHA-256 of each task file that was read, by path."""
    revision: Omitted[str] = None
    """The commit of the git or Hugging Face repository that the tasks come from."""
    skipped_tasks: Omitted[dict[str, list[str]]] = None
    """The ids of the tasks that `taskset.skip_unsupported` left out, by cause. A task may have several causes."""
    agent_files: dict[str, str] = {}
    """The SHA-256 of each file that a `command` names, by path. `{config_dir}` stands for the config's folder."""
    earlier: list["Provenance"] = []
    """If the run was resumed with another version or other task files, what it had before, oldest first."""

    def edited_agent_files(self, newer: "Provenance") -> list[str]:
        """Describe each of these agent files that has since changed."""
        return [
            f"the agent's file {path} was {'edited' if path in newer.agent_files else 'removed'}"
            for path, digest in self.agent_files.items()
            if newer.agent_files.get(path) != digest
        ]

    def resumed_from(self, before: "Provenance") -> "Provenance":
        """Return this record with the history of the run that it resumes."""
        # A file that has appeared since the run began is something that the agent writes, such as its log.
        files = {path: digest for path, digest in self.agent_files.items() if path in before.agent_files}
        now, last = (
            self.model_copy(update={"agent_files": files, "earlier": []}),
            before.model_copy(update={"earlier": []}),
        )
        # Only the latest list of skipped tasks is true of the results, and such a list can be long.
        is_same = last.model_copy(update={"skipped_tasks": now.skipped_tasks}) == now
        last.skipped_tasks = None
        return now.model_copy(update={"earlier": before.earlier + ([] if is_same else [last])})
