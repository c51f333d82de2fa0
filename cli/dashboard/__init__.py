"""The dashboard: read-only pages over run folders and Redis."""
