"""Which program is the agent."""
