"""What reading a Harbor task finds to refuse or to warn of."""

from dataclasses import dataclass, field


@dataclass
class Findings:
    """Each text is a phrase with its remedy, worded the same for every task that it fits, so that it can be counted."""

    refusals: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def refuse_variable(self, name: str) -> None:
        self.refusals.append(f"the task reads {name} from the worker; allow that in taskset.forward_env")
