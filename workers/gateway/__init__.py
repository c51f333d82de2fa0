"""An HTTP proxy between agents and their models. It keeps the provider's key from the agent, and records the calls.

`server.py` accepts a request, and `relay.py` gives it to `forwarded.py` or `rewritten.py`. `exchange.py` gets a whole
answer from the provider, within the limits of `endpoints/`. `route.py` records it, and `turn_outcome.py` decides
whether a failed call fails the turn.
"""
