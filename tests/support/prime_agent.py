"""Calls the guards over Prime Agent's metadata."""

from rollstream.schemas import MissingAcpMeta
from rollstream.workers import prime_agent

MISSING = "missing"


def verdict(guard, trace):
    try:
        return getattr(prime_agent, guard)(trace)
    except MissingAcpMeta:
        return MISSING
