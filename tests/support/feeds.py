"""Configs and tasks for runs that a program feeds."""

from .project import merge, puppet_seat


def config(**changes):
    base = {"name": "run", "rollouts": 2, "feeds": ["trainer"], "env": {"agent": puppet_seat()}}
    return merge(base | {"rewards": {"correct": {"fn": "exact"}}}, changes)


def task(code="say('ok')"):
    return {"prompt": code, "answer": "ok"}


def ids(groups):
    return [group.id for group in groups]


def training_config(server, client=None, **changes):
    """The chat agent on an InferenceServer, for the rows of `conversation`."""
    table = config(env={"agent": server.seat(**client or {})}, rewards={"correct": {"fn": "contains"}})
    return merge(table, changes)
