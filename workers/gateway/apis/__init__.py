"""The model APIs that the gateway serves. Each has one module, which parses and writes that API's format."""
