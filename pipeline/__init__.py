"""How work and results move."""
