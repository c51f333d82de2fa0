"""The sink stage: it puts traces on disk."""
