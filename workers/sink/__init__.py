"""The sink stage: writes traces to disk."""
