"""The model APIs. Each has one module, which reads and writes that API's format."""
