"""Seats for presets, and scripts that stand in for their programs."""

SCRIPTED = {"model": "some/model", "client": {"base_url": "builtin:scripted"}}


def preset(name, **harness):
    return SCRIPTED | {"harness": {"id": name, "command": None, "metadata": None, **harness}}


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)
