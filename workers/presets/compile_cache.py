"""Node.js's compile cache for an agent: made once at install, and copied for each rollout.

Node writes to its cache, and file modes do not stop root. So it is only ever given a copy in the rollout's own HOME.
Node checks each entry against the source and its own version, and compiles the source if they differ.
"""

import contextlib
import json
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

COMPILE_SECONDS = 120

# Node compiles all the modules that an import needs before it runs any. The first one to run ends the process, so none
# of the agent's code runs on the host.
_COMPILE = """
const [folder, ...files] = process.argv.slice(1);
const asModule = (code) => `data:text/javascript,${encodeURIComponent(code)}`;
const urls = [asModule("process.exit(0)"), ...files.map((file) => require("node:url").pathToFileURL(file))];
require("node:module").enableCompileCache(folder);
import(asModule(urls.map((url) => `import ${JSON.stringify(url)};`).join("")));
"""

# This uses no environment variable, because the programs that the agent runs would inherit it. Node's folder is named
# after its version and flags and then the user's id, which may be another in a box.
_COPY = """
process.execArgv = process.execArgv.filter((word) => word !== `--require=${preload}`);
try {
  const fs = require("node:fs"), path = require("node:path"), modules = require("node:module");
  if (modules.enableCompileCache(`${preload}.cache`).status === modules.constants.compileCacheStatus.ENABLED) {
    const copy = modules.getCompileCacheDir();
    const source = path.join(shared, path.basename(copy).replace(/-\\d+$/, ""));
    for (const name of fs.readdirSync(source)) {
      fs.copyFileSync(path.join(source, name), path.join(copy, name), fs.constants.COPYFILE_EXCL);
    }
  }
} catch {}
"""


def compile_modules(node: Path, modules: Sequence[Path], cache: Path) -> None:
    """Add the ES modules, and all that they import, to `cache`. A failure is ignored, since it only costs time."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as draft:
            # The environment is empty, as NODE_OPTIONS could run code or give the cache other flags than a box has.
            command = [node, "--eval", _COMPILE, draft, *modules]
            subprocess.run(
                command, env={}, stdin=subprocess.DEVNULL, capture_output=True, timeout=COMPILE_SECONDS, check=True
            )
            for made in Path(draft).iterdir():
                # Node makes the files for its own user alone, and a box may have another.
                for path in made.iterdir():
                    path.chmod(0o444)
                # This fails if the cache has this version of Node already, so a cache in use never changes.
                made.rename(cache / made.name.rpartition("-")[0])


def preload_script(cache: Path, path: str) -> str:
    """Return the script for `node --require=PATH` that gives the process its own copy of `cache`, beside `path`."""
    return f"const shared = {json.dumps(str(cache))}, preload = {json.dumps(path)};{_COPY}"
