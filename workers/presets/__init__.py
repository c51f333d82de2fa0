"""Real agents, each a small declaration over the one ACP session."""
