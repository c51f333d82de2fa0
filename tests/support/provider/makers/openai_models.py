"""How OpenAI's models differ, on both of its APIs."""

from ..state import ApiError
from . import rules

# From openai-python, types/shared/reasoning_effort.py. Only the first GPT-5 models take "minimal".
EFFORTS = ("none", "low", "medium", "high", "xhigh", "max")
DEFAULT_EFFORT = {"gpt-5.6": "medium", "gpt-5.4": "none"}


def can_reason(model):
    return model in DEFAULT_EFFORT


def reasons(model, effort):
    return (effort or DEFAULT_EFFORT.get(model, "none")) != "none"


def check_effort(model, effort, param):
    if effort is not None and not can_reason(model):
        raise rules.unsupported_parameter(param)
    if effort not in (None, *EFFORTS):
        message = f"Unsupported value: '{param}' does not support '{effort}' with this model."
        raise ApiError(message, code="unsupported_value", param=param)
