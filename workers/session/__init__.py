"""The session stage: it holds live agents, and turns each attempt into a trace."""
