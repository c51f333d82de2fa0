"""`rollstream harness`"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..configs.endpoint import SCRIPTED_URL
from ..configs.errors import UsageError, suggest
from ..configs.loading import load_seat
from ..configs.registry import BUILT_IN, PRESETS, api_of, plugin_names
from ..workers.presets.base import default_preset
from .exits import Exit
from .terminal import one_line, say, show, table

CHECK_SECONDS = 120
BUILT_IN_HARNESSES = [name for name in BUILT_IN["harness"] if name not in PRESETS]


def list_harnesses(as_json: bool) -> int:
    plain = {"version": None, "api": None, "path": None}
    rows = [{"id": name, "installed": "built in", "tested": "run in CI", **plain} for name in BUILT_IN_HARNESSES]
    rows += [_preset_row(name) for name in PRESETS if name not in plugin_names("harness")]
    rows += [{"id": name, "installed": "plugin", "tested": None, **plain} for name in plugin_names("harness")]
    columns = {"id": "Id", "installed": "Installed", "version": "Known version", "api": "Model API", "tested": "Tested"}
    cells = [list(columns.values()), *([row[column] or "" for column in columns] for row in rows)]
    show(json.dumps(rows, indent=2) if as_json else table(cells))
    return Exit.OK


def _preset_row(name: str) -> dict[str, Any]:
    preset = default_preset(name)
    path = str(preset.installation.folder) if preset.installation else preset.own_copy
    return {
        "id": name,
        "installed": "yes" if preset.installation else "on PATH" if path else "no",
        "tested": preset.tested,
        "version": preset.packages.version if preset.packages else preset.source.rpartition(" ")[2],
        "api": api_of(name),
        "path": path,
    }


def install(ids: Sequence[str]) -> int:
    wanted = []
    for name in ids:
        if name in BUILT_IN_HARNESSES:
            raise UsageError(f"{name} is built in, and needs no install")
        if name not in PRESETS:
            raise UsageError(f"{name!r} is not a preset; {suggest(name, PRESETS)}")
        if not (preset := default_preset(name)).packages:
            raise UsageError(f"{name} cannot be installed from a package registry; {preset.how_to_get()}")
        wanted.append(preset.packages)
    for packages in wanted:
        if not packages.installed:
            say(f"Installing {' '.join(packages.requirements)} ...")
            if warning := packages.warning():
                say(f"Warning: {warning}")
        verb = "now" if packages.install() else "already"
        show(f"{packages.name} {packages.version} is {verb} installed in {packages.folder}")
    return Exit.OK


def check(config: str, overrides: Mapping[str, str], as_json: bool) -> int:
    from ..workers.local.harness_check import examine
    from .startup import run_with_children

    unlimited = dict.fromkeys(("max_turns", "max_input_tokens", "max_output_tokens", "max_total_tokens", "max_cost"))
    scripted = {"model": "scripted", "client": {"base_url": SCRIPTED_URL}, "timeout.rollout": CHECK_SECONDS}
    trace, findings, protocol = run_with_children(examine(load_seat(config, overrides, scripted | unlimited)))
    errors = [f"{error.type}: {error.message}" for error in trace.errors]
    passed = all(finding.ok for finding in findings) and not errors
    if as_json:
        steps = list(map(dataclasses.asdict, findings))
        show(
            json.dumps(
                {"ok": passed, "steps": steps, "errors": errors, "protocol": dataclasses.asdict(protocol)}, indent=2
            )
        )
    else:
        marks = {True: "ok", False: "FAILED", None: "-"}
        rows = [(marks[item.ok], item.step, item.detail) for item in findings]
        summary, *departures = protocol.lines()
        # Departures from ACP are only a warning: rollouts tolerate most, and a serious one has already failed a step.
        rows += [("warning" if departures else "ok", "protocol", summary)] if protocol.messages else []
        show("\n".join([table(rows), *(f"  {one_line(line, 600)}" for line in departures), *errors]))
    return Exit.OK if passed else Exit.FAILURES
