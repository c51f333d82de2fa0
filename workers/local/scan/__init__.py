"""Asks a model one question about each transcript of a stored run.

`sections.py` turns a rollout into text and cuts it into parts, `prompt.py` writes a request and reads its answer,
`reader.py` takes the model through one rollout, and `scanner.py` goes through the run and stores the findings.
"""
