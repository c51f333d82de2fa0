"""Where a model is reached, and how. Seats and judges share these keys."""

import hashlib
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from .base import Config, Omitted, VariableName
from .errors import suggest
from .resume import MayChange

SCRIPTED_URL = "builtin:scripted"
"""The `base_url` that selects the demo's scripted model instead of a real endpoint."""
VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
"""An environment variable in the value of a header or a query parameter."""


def _provider(base_url: str, api: str, api_key_var: str | None = None) -> dict[str, str]:
    return {"base_url": base_url, "api": api} | ({"api_key_var": api_key_var} if api_key_var else {})


PROVIDERS = {
    # OpenAI's reasoning models take tools only through Responses.
    "openai": _provider("https://api.openai.com/v1", "responses", "OPENAI_API_KEY"),
    "anthropic": _provider("https://api.anthropic.com/v1", "messages", "ANTHROPIC_API_KEY"),
    "gemini": _provider("https://generativelanguage.googleapis.com/v1beta/openai", "chat", "GEMINI_API_KEY"),
    "openrouter": _provider("https://openrouter.ai/api/v1", "chat", "OPENROUTER_API_KEY"),
    "deepseek": _provider("https://api.deepseek.com", "chat", "DEEPSEEK_API_KEY"),
    "ollama": _provider("http://localhost:11434/v1", "chat"),
}
"""The keys that each value of `provider` fills in."""

_CREDENTIALS = ("authorization", "proxy-authorization", "cookie", "api-key", "x-api-key", "x-goog-api-key", "key")
_LIKE_A_KEY = re.compile(r"key|token|secret|auth|password", re.IGNORECASE)
_SET_BY_HTTP = ("host", "content-length", "transfer-encoding", "connection")


def check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("give the endpoint's full URL, such as http://127.0.0.1:8000/v1")
    if "@" in parts.netloc or parts.query:
        raise ValueError("the URL is recorded, so it must have no credentials or query; use api_key_var for the key")
    return url


def _check_base_url(url: str) -> str:
    if "?" in url:
        raise ValueError(
            'the URL must have no query; give it as query = { api-version = "…" }, and a key in api_key_var'
        )
    return url if url == SCRIPTED_URL else check_url(url).rstrip("/")


def _check_values(table: dict[str, str]) -> dict[str, str]:
    for name, value in table.items():
        if not value.isprintable() or "${" in VARIABLE.sub("", value):
            raise ValueError(f"{name!r} must be one line, and name any environment variable as ${{NAME}}")
        is_credential = name.lower().replace("_", "-") in _CREDENTIALS or (_LIKE_A_KEY.search(name) and len(value) > 15)
        if is_credential and not VARIABLE.search(value):
            raise ValueError(f'the config is recorded, so {name!r} must name a variable, as in "${{MY_KEY}}"')
    return table


def _check_header_names(headers: dict[str, str]) -> dict[str, str]:
    for name in headers:
        if not re.fullmatch(r"[A-Za-z0-9_.-]+", name) or name.lower() in _SET_BY_HTTP:
            raise ValueError(f"{name!r} is not a header that can be set")
    return headers


Values = Annotated[dict[str, str], AfterValidator(_check_values)]


def secret_variables(endpoint: Mapping[str, Any]) -> dict[str, str]:
    """Return the environment variables that an endpoint's keys name, each with the key that names it."""
    named = {endpoint["api_key_var"]: "api_key_var"} if endpoint.get("api_key_var") else {}
    for key in ("headers", "query"):
        named |= {name: key for text in (endpoint.get(key) or {}).values() for name in VARIABLE.findall(text)}
    return named


Rate = Annotated[float, Field(ge=0)]


class Price(Config):
    """Dollars for a million tokens. A kind of token with no rate of its own costs as much as other input or output."""

    input: Rate
    cached_input: Omitted[Rate] = None
    cache_write: Omitted[Rate] = None
    output: Rate
    reasoning: Omitted[Rate] = None


class EndpointConfig(Config):
    provider: MayChange[Omitted[str]] = None
    """Fills in those of `base_url`, `api` and `api_key_var` that are not given."""
    base_url: MayChange[Annotated[str, AfterValidator(_check_base_url)]]
    api: MayChange[Omitted[Literal["chat", "responses", "messages"]]] = None
    """The API that the endpoint speaks. If it is not given, the endpoint gets each call in the agent's own API."""
    api_key_var: MayChange[Omitted[VariableName]] = None
    headers: MayChange[Omitted[Annotated[Values, AfterValidator(_check_header_names)]]] = None
    query: MayChange[Omitted[Values]] = None
    replicas: MayChange[Omitted[list[Annotated[str, AfterValidator(_check_base_url)]]]] = None
    """More servers of the same model, beside `base_url`."""
    rpm: MayChange[Omitted[PositiveInt]] = None
    tpm: MayChange[Omitted[PositiveInt]] = None
    max_calls: MayChange[Omitted[PositiveInt]] = None
    """The most requests in flight. Like `rpm` and `tpm`, it holds for all who call this model at this `base_url`."""
    price: MayChange[Omitted[Price]] = None

    @model_validator(mode="before")
    @classmethod
    def _fill_in_provider(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(provider := data.get("provider"), str):
            return data
        if provider not in PROVIDERS:
            raise ValueError(
                f"{provider!r} is not a known provider; give base_url instead, or {suggest(provider, PROVIDERS)}"
            )
        others = [it["base_url"] for name, it in PROVIDERS.items() if name != provider]
        if data.get("base_url") in (SCRIPTED_URL, *others):
            raise ValueError(f"the provider is {provider}, but base_url is {data['base_url']}; remove one of them")
        return PROVIDERS[provider] | {key: value for key, value in data.items() if value is not None}

    def secret_variables(self) -> dict[str, str]:
        return secret_variables(vars(self))

    @model_validator(mode="after")
    def _refuse_scripted_replicas(self) -> Self:
        if self.replicas and SCRIPTED_URL in self.urls:
            raise ValueError("the scripted model has no replicas; remove `replicas`, or give real URLs")
        return self

    @property
    def urls(self) -> list[str]:
        return list(dict.fromkeys([self.base_url, *(self.replicas or ())]))

    def id_for(self, model: str) -> str:
        """Return the id under which the fleet shares the limits and the health of this model at this `base_url`."""
        return hashlib.sha256(ascii([self.base_url, model]).encode()).hexdigest()[:16]
