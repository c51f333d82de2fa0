"""Finds the price of a model's tokens: in the config, or else in the table of the genai-prices package."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

from ..configs.endpoint import PROVIDERS, EndpointConfig, Price
from ..configs.errors import UsageError
from ..configs.run import WireRunConfig
from ..schemas.messages import Usage

# Only their makers run these models, so an unknown URL that serves one is a proxy. A model with open weights may be on
# the user's own server, where the price of its maker's service means nothing.
_CLOSED_MODELS = re.compile(r"gpt-[3-9]|o[1-9]($|-)|chatgpt-|codex-|claude-|gemini-|grok-", re.IGNORECASE)
_REPORTS_COST = "openrouter.ai"


class CacheWrites(NamedTuple):
    """The input tokens that were written to the provider's cache. They are among `Usage.prompt_tokens`."""

    tokens: int = 0
    for_an_hour: int = 0


Pricing = Callable[[Usage, CacheWrites], float]
"""Gives the dollars that one answer costs."""


def cost_at(price: Price, usage: Usage, writes: CacheWrites) -> float:
    written = min(writes.tokens, usage.prompt_tokens)
    reasoning = min(usage.reasoning_tokens or 0, usage.completion_tokens)
    tokens_and_rates = (
        (usage.prompt_tokens - written, price.input),
        (written, price.input if price.cache_write is None else price.cache_write),
        (usage.cached_input_tokens or 0, price.input if price.cached_input is None else price.cached_input),
        (usage.completion_tokens - reasoning, price.output),
        (reasoning, price.output if price.reasoning is None else price.reasoning),
    )
    return sum(tokens * rate for tokens, rate in tokens_and_rates) / 1e6


def _listed_cost(provider: str, model: str, usage: Usage, writes: CacheWrites) -> float:
    import genai_prices

    # The package refuses a part that is larger than its whole, which a provider's counts may have.
    written = min(writes.tokens, usage.prompt_tokens)
    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        cache_read_tokens=usage.cached_input_tokens or 0,
        cache_write_tokens=written,
        cache_write_1h_tokens=min(writes.for_an_hour, written),
        output_tokens=usage.completion_tokens,
        output_reasoning_tokens=min(usage.reasoning_tokens or 0, usage.completion_tokens),
    )
    return float(genai_prices.calc_price(counts, model, provider_id=provider).total_price)


def listed_pricing(config: EndpointConfig, model: str) -> Pricing | None:
    """Return the table's pricing for the model at that endpoint, or None. The table takes about a second to load."""
    urls = [config.base_url, *([PROVIDERS[config.provider]["base_url"]] if config.provider else [])]
    places: list[str | None] = [url for url in urls if url.startswith("https://")]
    places += [None] if _CLOSED_MODELS.match(model) and config.provider != "ollama" else []
    for url in places:
        import genai_prices

        try:
            found = genai_prices.calc_price(genai_prices.Usage(input_tokens=1), model, provider_api_url=url)
        except LookupError:
            continue
        # The table lists some models without their prices.
        if found.total_price:
            return partial(_listed_cost, found.provider.id, model)
    return None


def require_prices(config: WireRunConfig) -> None:
    """Raise UsageError if the config has a spending cap on calls whose price is not known."""
    uses = config.endpoints()
    seats = {f"env.{role}": seat for role, seat in config.env.seats().items()}
    caps = {f"{key}.max_cost": [f"{key}.client"] for key, seat in seats.items() if seat.max_cost}
    if config.limits.max_cost:
        caps["limits.max_cost"] = [*(f"{key}.client" for key in seats), *uses]
    for cap, keys in caps.items():
        if not (capped := [key for key in keys if key in uses]):
            raise UsageError(
                f"{cap}: only calls through the gateway are counted; set a model and a client, or remove it"
            )
        for key in capped:
            endpoint, model = uses[key]
            reports_cost = urlsplit(endpoint.base_url).hostname == _REPORTS_COST
            if not endpoint.price and not reports_cost and not listed_pricing(endpoint, model):
                raise UsageError(
                    f"{cap} needs the price of {model!r} at {endpoint.base_url}, which is not known; "
                    f"set {key}.price = {{ input = 3.0, output = 15.0 }}, in dollars for a million tokens"
                )
