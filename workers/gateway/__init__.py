"""An HTTP proxy between agents and their models. It keeps the provider's key from the agent, and records the calls.

`server.py` accepts a request, `relay.py` forwards it, `provider.py` sends it and retries a 429 or 5xx, `route.py`
records it, and `turn_outcome.py` decides whether a failed call fails the turn.
"""
