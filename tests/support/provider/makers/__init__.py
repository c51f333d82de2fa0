"""One profile for each maker."""

from .anthropic import Anthropic
from .azure import Azure
from .deepseek import DeepSeek
from .gemini import Gemini
from .ollama import Ollama
from .openai import OpenAI
from .openrouter import OpenRouter
from .sglang import SGLang
from .vllm import VLLM

PROFILES = {
    "openai": OpenAI(),
    "anthropic": Anthropic(),
    "gemini": Gemini(),
    "deepseek": DeepSeek(),
    "openrouter": OpenRouter(),
    "azure": Azure(),
    "ollama": Ollama(),
    "vllm": VLLM(),
    "sglang": SGLang(),
}
