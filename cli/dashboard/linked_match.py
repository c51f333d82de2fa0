"""The match that a search's link carries to a rollout's page."""

import json
from collections.abc import Mapping

from ...pipeline.results.search import LINKED_BEFORE, LINKED_CHARACTERS


def forms_of(query: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return the ways in which the page may have the text before the match and the match, the most exact first.

    A search reads JSON without its escapes, and the page may show it with them.
    """
    before, match = query.get("before", "")[-LINKED_BEFORE:], query.get("match", "")[:LINKED_CHARACTERS]
    pairs = zip(_spellings(before), _spellings(match), strict=True)
    return list(dict.fromkeys([*pairs, *(("", it) for it in _spellings(match))])) if match else []


def _spellings(text: str) -> list[str]:
    return [text, json.dumps(text, ensure_ascii=False)[1:-1], json.dumps(text)[1:-1]]
