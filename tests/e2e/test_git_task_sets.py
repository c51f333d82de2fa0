"""A `taskset.path` that is a git URL."""

import base64
import os
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rollstream.configs import UsageError
from rollstream.configs.git_url import parse_git_url

from ..support.harbor import SHELL, config, plan, task
from ..support.world import program


class Repository:
    def __init__(self, project):
        self._project, self.folder = project, project.path / "tasks"
        self.url = f"git+file://{self.folder}"
        self.folder.mkdir()
        self.git("init", "--initial-branch=main")

    def git(self, *args):
        argv = [program("git"), "-c", "user.name=a", "-c", "user.email=a@example.test", *args]
        return subprocess.check_output(argv, cwd=self.folder, env={"PATH": os.defpath}, text=True).strip()

    def commit(self, instruction):
        task(self._project, "set/one", instruction=instruction)
        self.git("add", ".")
        self.git("commit", "--message=tasks")
        return self.git("rev-parse", "HEAD")


@pytest.fixture
def repository(project, monkeypatch):
    project.env["ROLLSTREAM_CACHE"] = str(project.path / "cache")
    monkeypatch.setenv("ROLLSTREAM_CACHE", project.env["ROLLSTREAM_CACHE"])
    return Repository(project)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("https://forge.test/org/set.git", ("https://forge.test/org/set.git", "", "")),
        ("git+https://u:p@forge.test/org/set@v1#subdirectory=a/b", ("https://forge.test/org/set", "v1", "a/b")),
        ("git@forge.test:org/set.git@feature/x#tasks", ("git@forge.test:org/set.git", "feature/x", "tasks")),
        ("tasks/one", None),
        ("https://files.test/tasks.zip", None),
    ],
)
def test_the_usual_spellings_are_read(text, parts):
    url = parse_git_url(text)
    assert (url and (url.repository, url.revision, url.path)) == parts


def test_a_branch_is_followed_and_a_commit_is_cached(project, repository):
    def prompt(revision):
        return plan(project, path=f"{repository.url}{revision}#set").first.info.data.prompt

    first = repository.commit("first")
    repository.git("tag", "--annotate", "--message=m", "v1")
    assert prompt("") == "first"
    repository.commit("second")
    assert [prompt(it) for it in ("", "@main", "@v1", f"@{first[:9]}")] == ["second", "second", "first", "first"]
    for ending, words in (("@mian#set", "did you mean 'main'"), ("#sett", "did you mean 'set'"), ("", "lie deeper")):
        with pytest.raises(UsageError, match=words):
            plan(project, path=repository.url + ending)
    shutil.rmtree(repository.folder)
    assert prompt(f"@{first}") == "first"
    with pytest.raises(UsageError, match=f"give a commit that is cached: .*{first}"):
        prompt("@main")


def test_a_run_records_the_commit_hides_the_checkout_and_says_how_to_resume_after_a_push(project, repository):
    first = repository.commit(f"find {project.path}/cache -name test.sh")
    config(project, harness=SHELL | {"mounts": [str(project.path / "cache")]}, path=f"{repository.url}#set")
    project.run("run", "run.toml")
    assert [(it["reward"], it["turns"][0]["reply"]) for it in project.traces().values()] == [(1, "")]
    repository.commit("edited")
    assert f"{repository.url}@{first}#subdirectory=set" in project.run("run", "run.toml", code=2).stderr
    project.run("run", "run.toml", "--taskset.path", f"{repository.url}@{first}#subdirectory=set")


def test_a_link_that_leaves_the_repository_is_not_followed(project, repository):
    repository.commit("first")
    (repository.folder / "set/one/tests/link").symlink_to(project.write("private", "text"))
    repository.commit("second")
    with pytest.raises(UsageError, match="a link that leaves the repository"):
        plan(project, path=f"{repository.url}#set")


def test_a_token_opens_a_private_repository_and_is_stored_nowhere(project, repository):
    class Private(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] == f"Basic {base64.b64encode(b'me:the-token').decode()}":
                return super().do_GET()
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="tasks"')
            return self.end_headers()

    repository.commit("true")
    repository.git("clone", "--quiet", "--bare", ".", "../served/set.git")
    repository.git("-C", "../served/set.git", "update-server-info")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Private, directory=project.path / "served")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            config(project, path=f"http://me:${{TOKEN}}@127.0.0.1:{server.server_port}/set.git#set")
            refused = project.run("run", "run.toml", code=2, TOKEN="a-wrong-token").output
            said = project.run("run", "run.toml", TOKEN="the-token").output
        finally:
            server.shutdown()
    assert ("If it is private" in refused, "a-wrong-token" in refused, "the-token" in said) == (True, False, False)
    assert not [it for it in project.path.rglob("*") if it.is_file() and b"the-token" in it.read_bytes()]
