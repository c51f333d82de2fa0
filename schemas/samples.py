"""The sequences that a trainer learns from."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .messages import ModelCall, Node, RoutedExperts
from .versions import Versions, token_versions, versions_of


class _Tokens(NamedTuple):
    token_ids: list[int]
    mask: list[bool]
    logprobs: list[float]


class Sample(_Tokens):
    """A training sequence, as three lists of equal length. A token that the model did not sample has the logprob 0.

    It unpacks into those three. The rest are attributes only.
    """

    policy_versions: Versions | None = None
    """The oldest and the newest version that sampled a token, or None if no version is known."""
    token_versions: Sequence[int | None] = ()
    """For each token, the version that sampled it. It is None for the other tokens, and where it is not known."""
    sampling: Mapping[str, Any] = {}
    """The sampling parameters that the server got in all of the sample's calls."""
    _experts: Sequence[RoutedExperts] = ()

    @property
    def routed_experts(self) -> Any:
        """A NumPy array with a row for each token but the last, or None without `client.routed_experts`."""
        if not self._experts:
            return None
        import numpy as np

        return np.concatenate(
            [
                np.frombuffer(zlib.decompress(base64.b64decode(part.data)), part.dtype).reshape(part.shape)
                for part in self._experts
            ]
        )


def sample_of(path: Sequence[tuple[Node, ModelCall]], submitted: int | None) -> Sample:
    """Join the nodes of one path that have tokens, each with the call that it answered."""
    sample, versions = Sample([], [], []), []
    for node, call in path:
        logprobs, sampled_by = iter(node.logprobs), iter(token_versions(call, len(node.logprobs), submitted))
        sample.token_ids.extend(node.token_ids)
        sample.mask.extend(node.mask)
        sample.logprobs.extend([next(logprobs) if bit else 0.0 for bit in node.mask])
        versions += [next(sampled_by) if bit else None for bit in node.mask]
    first, *others = (call.sampling or {} for _, call in path)
    sample.sampling = {key: value for key, value in first.items() if all(it.get(key) == value for it in others)}
    sample.policy_versions, sample.token_versions = versions_of((call for _, call in path), submitted), versions
    sample._experts = [node.experts for node, _ in path if node.experts]
    return sample
