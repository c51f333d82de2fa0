"""Web servers for boxes to reach, or fail to."""

import os
import subprocess
from functools import partial

from .world import program, wait_for


def _succeeds(argv):
    return subprocess.run(argv, capture_output=True, check=False).returncode == 0


def serve(project, addresses, port, enter=()):
    project.write("site/index.html", "served\n")
    for address in addresses:
        argv = [*enter, program("busybox"), "httpd", "-f", "-p", f"{address}:{port}", "-h", "site"]
        project.start(*argv[1:], program=argv[0])
        probe = [*enter, program("busybox"), "wget", "-Y", "off", "-qO", os.devnull, f"http://{address}:{port}/"]
        wait_for(partial(_succeeds, probe), "the web server")
