"""Runs git for a task set's repository, so that it asks nothing, runs no hook and shows no credentials."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

from ...configs.errors import UsageError
from ...configs.git_url import GitUrl

SILENCE_SECONDS = 120.0
_SETTINGS = (
    *(f"core.hooksPath={os.devnull}", "core.fsmonitor=false", "core.symlinks=true", "core.sparseCheckout=false"),
    *("gc.auto=0", "maintenance.auto=false", "submodule.recurse=false"),
    # Only a fetch that keeps its pack reports its progress to a file, which is how a stall is told from a long wait.
    "fetch.unpackLimit=1",
)
_NO_PROMPTS = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "SSH_ASKPASS_REQUIRE": "never",
    "GCM_INTERACTIVE": "never",
}
# Other variables of git's would point it at another repository, as in a hook, or make it print credentials.
_KEPT_VARIABLES = ("GIT_CONFIG_", "GIT_SSH", "GIT_SSL_", "GIT_PROXY_", "GIT_HTTP_", "GIT_EXEC_PATH")
_USER, _PASSWORD = "ROLLSTREAM_GIT_USER", "ROLLSTREAM_GIT_PASSWORD"
_HELPER = f"""!f() {{ test "$1" != get || printf 'username=%s\\npassword=%s\\n' "${_USER}" "${_PASSWORD}"; }}; f"""
_PROGRESS = re.compile(r"(?:remote: )?(?:\w+ (?:objects|deltas):|Total \d)|From |hint:| \* ")


class GitFailed(Exception):
    """Its text is what git said, without credentials."""


class GitStalled(GitFailed):
    pass


class Git:
    def __init__(self, url: GitUrl) -> None:
        self._secrets = user, password = _filled_in(url.user), _filled_in(url.password)
        self._env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GIT_") or name.startswith(_KEPT_VARIABLES)
        }
        self._env |= _NO_PROMPTS | {"GIT_ALLOW_PROTOCOL": "file:git:http:https:ssh", "LC_ALL": "C"}
        self._options = [word for setting in _SETTINGS for word in ("-c", setting)]
        if user or password:
            # The credentials go by the environment, since any user can read a command line, and to this host alone.
            self._env |= {_USER: user, _PASSWORD: password}
            section = "credential.{0.scheme}://{0.netloc}".format(urlsplit(url.repository))
            # An empty helper keeps the user's own helpers from storing the password. Without one, they may know it.
            self._options += ["-c", "credential.helper="] if password else [f"--config-env={section}.username={_USER}"]
            self._options += ["-c", f"{section}.helper={_HELPER}"]

    def run(self, *arguments: str, folder: Path | None = None) -> bytes:
        """Run git on the repository in `folder`, or on none, and return its output. Raises GitFailed."""
        env = self._env | ({"GIT_DIR": str(folder)} if folder else {})
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as said:
            try:
                # In a session of its own, ssh has no terminal on which to ask for a password or about a host's key.
                process = subprocess.Popen(
                    ["git", *self._options, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=said,
                    cwd="/",
                    env=env,
                    start_new_session=True,
                )
            except FileNotFoundError:
                raise UsageError("taskset.path: a git URL needs the program git; install it") from None
            try:
                _wait(process, said, may_stall=arguments[0] in ("fetch", "ls-remote"))
            finally:
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            if process.returncode:
                said.seek(0)
                raise GitFailed(self._summary(said.read().decode(errors="replace")))
            output.seek(0)
            return output.read()

    def _summary(self, said: str) -> str:
        user, password = self._secrets
        # A name alone may be a token. A short one is not, and replacing it would garble the message.
        for secret in filter(None, (password, user if len(user) >= 8 else "")):
            said = said.replace(secret, "[credentials]")
        # The user's own settings may rewrite the URL to one with credentials.
        lines = re.sub(r"://[^/\s]*@", "://", said).splitlines()
        return " ".join(" ".join(line for line in lines if not _PROGRESS.match(line)).split())[-600:].rstrip(".")


def _wait(process: "subprocess.Popen[bytes]", said: IO[bytes], may_stall: bool) -> None:
    size = 0
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(SILENCE_SECONDS if may_stall else None)
            return
        size, before = os.fstat(said.fileno()).st_size, size
        if size == before:
            raise GitStalled(f"nothing came from the server for {SILENCE_SECONDS:g} s")


def _filled_in(credential: str) -> str:
    """Replace `${NAME}` with that environment variable, as pip does."""
    if not (wanted := re.fullmatch(r"\$\{(\w+)\}", credential)):
        return credential
    if not (value := os.environ.get(wanted[1], "").strip()) or "\n" in value:
        raise UsageError(f"taskset.path: the git URL reads the variable {wanted[1]}; set it to one line of text")
    return value
