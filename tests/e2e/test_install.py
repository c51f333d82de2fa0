import shutil
import subprocess
import sys
import sysconfig
import urllib.request

import pytest

from ..support.world import ROOT, program


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_the_demo_runs_when_installed_outside_the_checkout(project, source):
    def call(*argv, cwd=project.path):
        result = subprocess.run(argv, cwd=cwd, env=project.env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    git, copy, venv = program("git"), project.path / "copy", project.path / "venv"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs"))
    if source == "wheel":
        call(sys.executable, "-m", "build", "--outdir", "dist", copy)
        [target] = project.path.glob("dist/*.whl")
    else:
        call(git, "init", cwd=copy)
        call(git, "add", ".", cwd=copy)
        call(git, "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "Copy", cwd=copy)
        target = f"git+{copy.as_uri()}"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    call(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-deps", target)
    shutil.rmtree(copy)
    # The dependencies are borrowed from this environment. A plain path does not bring its editable install along.
    [site] = venv.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    project.write("pipeline.py", "raise SystemExit('a user module was imported')")
    assert str(venv) in call(venv / "bin/python", "-c", "import rollstream.pipeline as p; print(p.__file__)")
    assert "20 scored, 0 errors" in call(venv / "bin/rollstream", "run", "demo")
    assert "Wrote" in call(venv / "bin/rollstream", "init")
    dashboard = project.start("dashboard", "--port", 0, program=venv / "bin/rollstream")
    dashboard.wait_to_say("Dashboard: ")
    for path in ("runs/demo/rollouts/sum-0", "static/live.js", "static/style.css", "static/icon.svg"):
        urllib.request.urlopen(dashboard.output.split()[-1] + path).close()
