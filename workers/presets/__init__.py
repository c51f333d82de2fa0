"""Presets: harnesses for specific third-party ACP agents. Each declares the arguments, variables and files it needs."""
