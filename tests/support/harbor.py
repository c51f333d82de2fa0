"""Writes Harbor tasks, and configs that run them."""

from rollstream.configs import load_config
from rollstream.pipeline.producer import Plan

from .project import merge, toml
from .world import program

BWRAP = {"type": "bwrap"}
ORACLE = {"id": "oracle"}
SHELL = {"id": "command", "command": ["sh"]}
"""An agent that runs its instruction."""


def config(project, runtime=BWRAP, harness=SHELL, path="tasks", **changes):
    if runtime["type"] == "bwrap":
        program("bwrap")
    table = merge({"taskset": {"path": str(path)}, "env": {"agent": {"runtime": runtime, "harness": harness}}}, changes)
    return project.write("run.toml", "".join(f"{key} = {toml(value)}\n" for key, value in table.items()))


def task(project, name, test="echo 1 > /logs/verifier/reward.txt", instruction="true", settings="", **files):
    given = {"task.toml": settings, "instruction.md": instruction, "tests/test.sh": f"#!/bin/sh\n{test}\n"} | files
    for path, text in given.items():
        project.write(f"tasks/{name}/{path}", text)


def plan(project, **changes):
    return Plan(load_config(config(project, **changes)), project.path)
