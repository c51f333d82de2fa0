import re


def correct(trace):
    """1 if the last reply has the task's answer as a whole word, else 0. If this raises, the rollout is an error."""
    answer = str(trace.task.data["answer"])
    return float(bool(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", trace.last_reply, re.IGNORECASE)))
