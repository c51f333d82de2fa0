"""The presets by id."""

from typing import Any

from .base import Preset
from .claude_code import ClaudeCode
from .codex import Codex
from .hermes import Hermes
from .kimi_code import KimiCode
from .openclaw import OpenClaw
from .opencode import OpenCode
from .pi import Pi
from .pool import Pool
from .prime_agent import PrimeAgent
from .rlm import Rlm

PRESETS: dict[str, type[Preset[Any]]] = {
    "claude-code": ClaudeCode,
    "codex": Codex,
    "pi": Pi,
    "kimi-code": KimiCode,
    "hermes": Hermes,
    "openclaw": OpenClaw,
    "opencode": OpenCode,
    "rlm": Rlm,
    "prime-agent": PrimeAgent,
    "pool": Pool,
}
