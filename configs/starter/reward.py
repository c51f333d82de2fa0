import re


def correct(trace):
    """Return 1 if the last reply has the task's answer as a whole word, else 0.

    If this function raises, the rollout is recorded as an error.
    """
    answer = str(trace.task.data["answer"])
    return float(bool(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", trace.last_reply, re.IGNORECASE)))
