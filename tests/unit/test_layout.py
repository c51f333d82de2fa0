"""Which module may import which. An import inside a function counts, and so does one that is only for types."""

import ast
import graphlib
import sys
import tomllib

import pytest

from ..support.world import ROOT

TOP = ["configs", "schemas", "pipeline", "workers", "cli"]
# In each folder, a part imports only from the layers before its own. The parts of one layer do not import each other.
LAYERS = {
    "": [[name] for name in TOP],
    "pipeline.": [
        ["files"],
        ["loop_thread", "prices", "provenance", "spend", "tasks"],
        ["plan", "results", "redis"],
        ["producer"],
        ["sweep"],
        ["training"],
        ["trainers"],
    ],
    "workers.": [
        ["clock", "failures", "user_code", "prime_agent"],
        ["memory"],
        ["recording", "redaction"],
        ["agent", "supervisor", "gateway", "worker"],
        ["host", "metrics"],
        ["runtimes"],
        ["harnesses"],
        ["presets"],
        ["rollout"],
        ["session", "scorer", "sink"],
        ["local"],
        ["testing"],
    ],
}
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text()
    for folder in TOP
    for path in sorted((ROOT / folder).rglob("*.py"))
}


def imports_of(module, source):
    """Our modules by their dotted path from the root, and libraries as "library:NAME"."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (f"library:{alias.name.split('.')[0]}" for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield f"library:{node.module.split('.')[0]}"
        elif isinstance(node, ast.ImportFrom):
            base = ".".join([*module.split(".")[: -node.level], *filter(None, [node.module])])
            for alias in node.names:
                candidates = (f"{base}.{alias.name}", f"{base}.{alias.name}.__init__", base, f"{base}.__init__")
                yield next(name for name in candidates if name in SOURCES)


IMPORTS = {module: set(imports_of(module, source)) for module, source in SOURCES.items()}


def part_of(module, folder):
    return module.removeprefix(folder).split(".")[0] if module.startswith(folder) and ":" not in module else None


def against_the_layers(imports, folder):
    rank = {part: index for index, layer in enumerate(LAYERS[folder]) for part in layer} | {"__init__": 99}
    for module, imported in imports.items():
        for other in imported:
            own, theirs = part_of(module, folder), part_of(other, folder)
            if own and theirs and own != theirs and rank[theirs] >= rank[own]:
                yield module, other


def importers_of(prefix, within=""):
    """The parts of the folder `within` that import a module with that prefix."""
    users = (module for module, imported in IMPORTS.items() if any(it.startswith(prefix) for it in imported))
    return {part_of(module, within) for module in users} - {None}


@pytest.mark.parametrize("folder", LAYERS)
def test_each_part_imports_only_from_the_layers_before_it(folder):
    listed = {part for layer in LAYERS[folder] for part in layer}
    assert {part_of(module, folder) for module in SOURCES} - {None, "__init__"} == listed
    assert list(against_the_layers(IMPORTS, folder)) == []


@pytest.mark.parametrize(
    ("module", "source", "folder"),
    [
        ("configs.run", "def f():\n    from ..schemas import trace", ""),
        ("pipeline.redis.store", "if TYPE_CHECKING:\n    from ..results.folder import RunFolder", "pipeline."),
        ("workers.runtimes.base", "from .. import Harness", "workers."),
    ],
)
def test_the_check_sees_an_import_wherever_it_hides(module, source, folder):
    assert len(list(against_the_layers({module: imports_of(module, source)}, folder))) == 1


def test_no_module_is_in_an_import_circle():
    graphlib.TopologicalSorter(IMPORTS).prepare()
    assert "workers.rollout.seat" in IMPORTS["workers.rollout.rollout"]


def test_source_uses_relative_imports():
    assert importers_of("library:rollstream") == set()


def test_the_gateway_imports_no_other_folder_and_few_import_it():
    imported = {it for module in SOURCES if module.startswith("workers.gateway.") for it in IMPORTS[module]}
    assert {part_of(it, "workers.") for it in imported} - {None, "gateway"} == {
        "clock",
        "failures",
        "recording",
        "redaction",
    }
    # The session stage owns the server that its rollouts share, and the contract tests start one.
    users = {"gateway", "rollout", "scorer", "local", "session", "testing"}
    assert importers_of("workers.gateway.", "workers.") == users
    assert importers_of("workers.gateway.", "workers.scorer.") == {"judge"}


@pytest.mark.parametrize("program", ["workers.agent.", "workers.supervisor."])
def test_what_runs_inside_a_box_uses_the_standard_library_alone(program):
    own = {module for module in SOURCES if module.startswith(program)}
    # Run as a folder, these programs import their own modules by bare names.
    allowed = {f"library:{name}" for name in (*sys.stdlib_module_names, *(it.removeprefix(program) for it in own))}
    assert own
    assert {imported for module in own for imported in IMPORTS[module]} - own - allowed == set()


def test_only_one_folder_knows_redis():
    marks = ('"rollstream:', "'rollstream:", ".transition(", "run_key(", ".scan_hash(", "store.redis")
    knowing = {module for module, source in SOURCES.items() if any(mark in source for mark in marks)}
    knowing |= {module for module in SOURCES if IMPORTS[module] & {"library:redis", "library:fakeredis"}}
    assert {module.rpartition(".")[0] for module in knowing} == {"pipeline.redis"}
    assert importers_of("pipeline.redis.", "workers.") == {"session", "scorer", "sink", "worker", "local", "gateway"}


def test_every_folder_is_packaged():
    packaged = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    files = [path for folder in TOP for path in (ROOT / folder).rglob("*.*") if "__pycache__" not in path.parts]
    assert {".".join(("rollstream", *path.parent.relative_to(ROOT).parts)) for path in files} == set(packaged)


def test_constraints_are_exact_versions_without_urls():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    assert lines
    assert [line for line in lines if "==" not in line or "/" in line] == []


@pytest.mark.parametrize("package", ["configs", "schemas", "pipeline", "workers"])
def test_a_package_exports_at_run_time_what_it_shows_to_type_checkers(package):
    scope = {}
    exec(f"from rollstream.{package} import *", scope)
    imports = [node for node in ast.walk(ast.parse(SOURCES[f"{package}.__init__"])) if isinstance(node, ast.ImportFrom)]
    shown = {alias.name for node in imports if node.level for alias in node.names} - {"lazy_exports"}
    exported = {name: thing.__name__ for name, thing in scope.items() if name not in ("__builtins__", "prime_agent")}
    assert exported == {name: name for name in shown}
