"""The API for trainers: a program submits groups of rollouts, and reads their results from a feed."""
