"""Lists what programs may rely on: exported names, commands, config keys, error types and routes.

`python -P -m tests.support.surface` prints the list in the form of `tests/fixtures/released/surface.json`.
"""

import dataclasses
import functools
import importlib
import inspect
import itertools
import json
import re
import typing
from pathlib import Path

import click
from pydantic import BaseModel

from rollstream.cli.dashboard.server import PAGES
from rollstream.cli.main import cli
from rollstream.configs import AgentConfig, RunConfig
from rollstream.configs.registry import BUILT_IN
from rollstream.configs.rewards import BUILT_IN_ARGS
from rollstream.schemas.event import EventType
from rollstream.workers import failures
from rollstream.workers.gateway.server import APIS
from rollstream.workers.harnesses.base import AgentClock
from rollstream.workers.harnesses.transcript import Transcript
from rollstream.workers.runtimes.base import BoxPlan, Finished

PACKAGES = ("configs", "schemas", "pipeline", "workers")
# A plugin is handed objects of these classes, whether or not it imports them.
GIVEN_TO_PLUGINS = (AgentClock, BoxPlan, Finished, Transcript)
SEAT = {"harness": {"id": "oracle"}, "runtime": {"type": "bwrap"}}
ENVS = {"user-sim": {"user": SEAT}, "agentic-judge": {"judge": SEAT}, "flow.py:flow": {}}
_TYPE = re.compile(r"""\btype ?= ?["']([A-Z]\w+)["']""")


def _is_ours(thing):
    return getattr(thing, "__module__", "").startswith("rollstream.")


def _parameters(function):
    """As they are written in a `def`, without annotations."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(name.startswith("*") for name in found):
            found.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        is_literal = isinstance(parameter.default, str | int | float | tuple | None)
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}" if is_literal else "=..."
        found.append(stars + parameter.name + default)
    return found


def _describe(name, thing):
    if inspect.ismodule(thing):
        for member, value in vars(thing).items():
            if inspect.isfunction(value) and value.__module__ == thing.__name__ and not member.startswith("_"):
                yield from _describe(f"{name}.{member}", value)
    elif inspect.isclass(thing):
        yield from _describe_class(name, thing)
    elif inspect.isroutine(thing) and not isinstance(thing, functools.cached_property):
        yield f"{'async ' if inspect.iscoroutinefunction(thing) else ''}{name}()", _parameters(thing)
    else:
        yield name, "attribute"


def _describe_class(name, kind):
    yield name, "class"
    if issubclass(kind, Exception):
        yield f"{name} is caught as", kind.__base__.__name__
    if abstract := getattr(kind, "__abstractmethods__", None):
        yield f"{name} subclasses must define", " ".join(sorted(abstract))
    if dataclasses.is_dataclass(kind) or issubclass(kind, tuple):
        yield f"{name}()", _parameters(kind)
    for base in filter(_is_ours, kind.__mro__):
        for member in vars(base):
            if member in ("__enter__", "__aenter__", "__getitem__", "__contains__"):
                yield f"{name}.{member}", "attribute"
            elif member == "__init__" and not dataclasses.is_dataclass(kind):
                yield f"{name}()", _parameters(kind)
            elif not member.startswith(("_", "model_")):
                yield from _describe(f"{name}.{member}", getattr(kind, member))
        assigned = re.findall(r"\bself\.([a-z]\w*)(?=[\w., ]*(?::[^=\n]+)? = )", _source_of(base))
        for member in (*vars(base).get("__annotations__", ()), *assigned):
            if not member.startswith("_"):
                yield f"{name}.{member}", "attribute"


def _source_of(kind):
    # A generic with its parameter filled in, such as Trace[WireAgentConfig], has no source of its own.
    return "" if "[" in kind.__name__ else inspect.getsource(kind)


def _python():
    for package in PACKAGES:
        module = importlib.import_module(f"rollstream.{package}")
        for name in module.__all__:
            scope = {}
            exec(f"from rollstream.{package} import {name}", scope)
            yield from _describe(f"{package}.{name}", scope[name])
    for kind in GIVEN_TO_PLUGINS:
        yield from _describe(f"given to plugins: {kind.__name__}", kind)
    job_module = importlib.import_module("rollstream.workers.session.rq_job")
    yield from _describe("workers.session.rq_job.run_job", job_module.run_job)


def _commands(name, command):
    arguments = [it for it in command.params if isinstance(it, click.Argument)]
    yield f"{name}()", [f"argument{index}" + "=..." * (not it.required) for index, it in enumerate(arguments)]
    for option in (it for it in command.params if isinstance(it, click.Option)):
        default = option.default if isinstance(option.default, str | int | float) else None
        for flag in option.opts:
            yield (
                f"{name} {flag}",
                "flag" if option.is_flag else "required" if option.required else f"default {default}",
            )
            yield from ((f"{name} {flag} {choice}", "choice") for choice in getattr(option.type, "choices", ()))
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", subcommand)


def _tables_in(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        return [annotation]
    return [table for argument in typing.get_args(annotation) for table in _tables_in(argument)]


def config_keys(model, prefix="", without=()):
    """Each dotted key with its field. The tables of the classes `without` are not entered."""
    for name, field in model.model_fields.items():
        tables = [table for table in _tables_in(field.annotation) if table not in without]
        yield prefix + name, field
        for table in tables:
            yield from config_keys(table, f"{prefix}{name}.", without)


def config_models():
    """Every model that a config can select, by the setting that selects it."""
    yield "", RunConfig
    for name in BUILT_IN["harness"]:
        harness = {"id": name} | ({"command": ["x"]} if name in ("acp", "command") else {})
        yield f"harness {name}: ", type(AgentConfig(harness=harness).harness)
    for name in BUILT_IN["runtime"]:
        yield f"runtime {name}: ", type(AgentConfig(runtime={"type": name}).runtime)
    for name, seats in ENVS.items():
        yield f"env {name}: ", type(RunConfig(name="run", env={"id": name, "agent": SEAT, **seats}).env)
    for name, args in BUILT_IN_ARGS.items():
        yield f"reward {name}: ", args


def _config():
    for selector, model in config_models():
        yield f"config {selector}".removesuffix(": ").strip(), "table"
        for key, field in config_keys(model, without=[AgentConfig] if selector else []):
            is_table = isinstance(default := field.get_default(call_default_factory=True), BaseModel)
            yield (
                f"config {selector}{key}",
                "required" if field.is_required() else "table" if is_table else repr(default),
            )


def _error_types():
    for name, kind in vars(failures).items():
        if inspect.isclass(kind) and issubclass(kind, failures.Failure):
            yield f"error type {name}", kind.remedy
    # These have no class: Redis scripts and the scorer write the name into the trace.
    folders = [importlib.import_module(f"rollstream.{package}").__path__[0] for package in PACKAGES]
    sources = [path for folder in folders for pattern in ("*.py", "*.lua") for path in Path(folder).rglob(pattern)]
    for path in sources:
        yield from ((f"error type {name}", "name") for name in set(_TYPE.findall(path.read_text())) - {"HarborTask"})


def surface():
    """A description for each name. A callable's is the list of its parameters."""
    routes = [f"dashboard {route.path}" for pages in PAGES for route in pages(None).routes()]
    routes += [f"gateway {path}" for path in APIS]
    names = [*routes, *(f"event {kind}" for kind in typing.get_args(EventType))]
    found = dict([*_python(), *_commands("rollstream", cli), *_config(), *_error_types()])
    return dict(sorted((found | dict.fromkeys(names, "name")).items()))


def breaks(released, current):
    """The names of `released` whose users would no longer work with `current`."""
    return [name for name, was in released.items() if name not in current or not _still_works(was, current[name])]


def _still_works(was, now):
    if not isinstance(was, list) or not isinstance(now, list):
        return was == now
    # An argument that was required may have been given a default.
    now = [name if (name := it.partition("=")[0]) in was else it for it in now]
    positional = list(itertools.takewhile(lambda parameter: not parameter.startswith("*"), was))
    added_are_optional = all("=" in it or it.startswith("*") for it in set(now) - set(was))
    return now[: len(positional)] == positional and set(was) <= set(now) and added_are_optional


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(it)}" for name, it in surface().items()) + "\n}")
