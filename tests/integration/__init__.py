"""Tests that drive real boxes, agents, the gateway and Redis from Python."""
