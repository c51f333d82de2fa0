"""Harnesses. A harness starts one kind of agent program in a box and talks to it. `base.py` has the interface."""
