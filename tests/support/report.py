"""Writes a run's folder with given rewards."""

from rollstream.pipeline.results.folder import RunFolder
from rollstream.schemas.messages import Error, ModelCall, Span, Usage
from rollstream.schemas.trace import Reward

from .rollouts import make_spec, make_trace


def save(path, outcomes, weight=1.0):
    """A run's folder. `outcomes` has each task's scores, with None for an error."""
    spec = make_spec(rollouts=max(map(len, outcomes)))
    spec.tasks = len(outcomes)
    folder = RunFolder(path)
    path.mkdir()
    folder.write_spec(spec)
    with folder.traces_path.open("wb") as file:
        for task, scores in enumerate(outcomes):
            for index, score in enumerate(scores):
                trace = make_trace(spec, str(task), index, kind=["evén\x1b[2J", "odd"][task % 2])
                trace.calls = [ModelCall(usage=Usage(prompt_tokens=3, cached_input_tokens=2, completion_tokens=task))]
                trace.timing.agent = Span(start=1, end=2 + task)
                trace.errors = [Error(type="Earlier", message="retried")]
                if score is None:
                    trace.errors.append(Error(type="AgentCrashed", message=f"boom {task}"))
                else:
                    trace.ok, trace.reward, trace.metrics = True, score * weight, {"size": task}
                    trace.rewards = {"r": Reward(score=score, weight=weight)}
                file.write(trace.to_json() + b"\n")
    return folder
