"""The model APIs. Each has one module, which reads and writes it."""
