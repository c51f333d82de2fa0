"""One attempt at a task: its seats, the flow between them, setup and verification. It needs no Redis."""
