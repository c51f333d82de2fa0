"""A kit is the folder that a remote box is sent: the supervisor, the agent, and the interpreters that run them."""
