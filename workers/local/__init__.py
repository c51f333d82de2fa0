"""Runs all the stages, or a single rollout, on this machine."""
