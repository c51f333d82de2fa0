"""Reads a `taskset.path` that names a git repository, in the spellings of pip, uv, Harbor and the forges' pages."""

import glob
import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from .errors import UsageError

_FORM = "write it as git+https://HOST/OWNER/NAME.git@REVISION#FOLDER"
_WITH_SCHEME = re.compile(
    r"(?P<git>git\+)?(?P<scheme>[a-z][a-z0-9]*)://(?P<authority>[^/?#]*)(?P<rest>.*)", re.I | re.S
)
# Without a user, only ".git" tells this form from a local name with a colon.
_SCP = re.compile(r"(?:git\+)?(?P<origin>\w[\w.-]*@\w[\w.-]*:|\w[\w.-]+:(?=[^:@]*\.git\b))(?!//)(?P<rest>.+)", re.S)
_HOST = re.compile(r"(?:\w[\w.-]*|\[[0-9a-fA-F:.]+\])(?::\d+)?")
_PAGE = re.compile(r"(/[^/@]+/[^@]+?)(?:/-)?/(?:tree|blob|commit|src/(?:branch|tag|commit))/(.+)")
_TASK_FILE = re.compile(r"\.(?:(?:jsonl?|ndjson|[ct]sv)(?:\.(?:gz|bz2|xz|zst))?|parquet|arrow|feather)$", re.I)
_OTHER_DOWNLOAD = re.compile(r"\.(?:zip|tar|tgz|gz|bz2|xz|zst|txt|xlsx?)$", re.I)
_BAD_REVISION = re.compile(r"^[-+/]|\.\.|@\{|[\s~^:\\]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_PAGE_OPTIONS = ("ref_type", "plain", "tab")


@dataclass(frozen=True)
class GitUrl:
    repository: str
    """What git is given. It has no credentials."""
    revision: str
    """Empty for the default branch."""
    path: str
    """A folder, a file or a glob in the repository. Empty for its root."""
    public: str
    """The URL as it was given, without credentials."""
    is_open_ended: bool = False
    """Whether `revision` may go on into a path, as in /tree/a/b/c. Only the repository knows where its name ends."""
    user: str = field(default="", repr=False)
    password: str = field(default="", repr=False)

    @property
    def names_files(self) -> bool:
        """Whether it names task files, and not a folder of Harbor tasks. A config's defaults need this unfetched."""
        path = self.revision.partition("/")[2] if self.is_open_ended else self.path
        return bool(_TASK_FILE.search(path)) or glob.has_magic(path)

    def pinned(self, commit: str) -> str:
        """Return the URL of the same path at that commit."""
        prefix = "git+" if "://" in self.repository else ""
        return f"{prefix}{self.repository}@{commit}" + (f"#subdirectory={quote(self.path, '/*')}" if self.path else "")


def without_secrets(url: str) -> str:
    """Return any URL without its credentials and its query, for a message."""
    return re.sub(r"(?s)://.*@", "://", url, count=1).partition("?")[0]


def parse_git_url(text: str) -> GitUrl | None:
    """Return None if the text is not meant as a git URL. Raises UsageError, which never quotes credentials."""
    if not (split := _split_origin(text)):
        return None
    prefix, origin, rest, credentials = split
    location, _, fragment = rest.partition("#")
    location, _, query = location.partition("?")
    repository, revision, path = _split_location(location.rstrip("/"), has_pages=origin.startswith("http"))
    may_be_a_download = not prefix and origin.startswith(("http:", "https:", "file:")) and not (revision or fragment)
    if may_be_a_download and not path and (_TASK_FILE.search(repository) or _OTHER_DOWNLOAD.search(repository)):
        return None
    if _CONTROL.search(unquote(text)):
        raise _refusal("has a control character; remove it")
    if not repository.strip("/") or repository.startswith("-"):
        raise _refusal(f"names no repository; {_FORM}")
    if not credentials and re.match(r"[^/]+/.*\.git(?:$|[/@])", revision):
        # A "/" in a token ends the host early, and what is left of the token would then be shown and stored.
        raise _refusal("has a host after its @; in a password, write '/' as %2F")
    revisions, paths = _options(query, fragment)
    is_open_ended = "/" in revision and not (paths or path)
    revision, path = _only("revision", [revision, *revisions]), _only("folder", [path, *paths])
    if _BAD_REVISION.search(revision):
        raise _refusal("has a revision that is not a branch, a tag or a commit; give one of those after the @")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise _refusal("has '..' in its folder; give the folder's path from the repository's root")
    user, _, password = credentials.partition(":")
    public = prefix + origin + rest
    return GitUrl(
        origin + repository, revision, "/".join(parts), public, is_open_ended, unquote(user), unquote(password)
    )


def _split_origin(text: str) -> tuple[str, str, str, str] | None:
    """Return "git+" if it is there, the scheme with the host, what follows them, and the credentials."""
    if not (url := _WITH_SCHEME.fullmatch(text)):
        scp = _SCP.fullmatch(text)
        if not scp and text.startswith("git+") and ":" in text:
            raise _refusal(f"is not complete; {_FORM}")
        return scp and ("", scp["origin"], scp["rest"], "")
    prefix, scheme = "git+" if url["git"] else "", url["scheme"].lower()
    if scheme not in ("http", "https", "ssh", "git", "file"):
        if prefix:
            raise _refusal("must use https, http, ssh, git or file")
        return None
    if scheme == "file":
        if url["authority"] not in ("", "localhost"):
            raise _refusal("needs a full path, as in file:///data/tasks.git")
        return prefix, "file://", url["rest"], ""
    credentials, _, host = url["authority"].rpartition("@")
    if scheme.startswith("http"):
        if not _HOST.fullmatch(host):
            raise _refusal("has no valid host; in a password, write '/' as %2F, '#' as %23 and '?' as %3F")
        return prefix, f"{scheme}://{host}", url["rest"], credentials
    if credentials and not re.fullmatch(r"\w[\w.-]*", credentials):
        raise _refusal(f"may have a user's name but no password with {scheme}; use a key")
    if _HOST.fullmatch(host):
        return prefix, f"{scheme}://{url['authority']}", url["rest"], ""
    # People put ssh:// before the form git@HOST:OWNER/NAME.
    if scheme == "ssh" and credentials and (scp := _SCP.fullmatch(url["authority"] + url["rest"])):
        return "", scp["origin"], scp["rest"], ""
    raise _refusal(f"has no valid host; {_FORM}")


def _split_location(location: str, has_pages: bool) -> tuple[str, str, str]:
    """Return the repository's path on its host, the revision and the path in the repository."""
    page = _PAGE.fullmatch(location) if has_pages else None
    if page and not page[1].endswith("/-") and not page[2].partition("@")[0].endswith(".git"):
        return page[1], unquote(page[2]), ""
    # A folder on the way to the repository may have an @ in its name.
    if named := re.fullmatch(r"(.+?\.git)(?:/+([^@]*))?(?:@(.*))?", location):
        return named[1], unquote(named[3] or ""), unquote(named[2] or "")
    repository, revision = location.rsplit("@", 1) if "@" in location else (location, "")
    return repository.rstrip("/"), unquote(revision), ""


def _options(query: str, fragment: str) -> tuple[list[str], list[str]]:
    """Return the revisions and the paths that the query and the fragment give."""
    revisions, paths = [], []
    if fragment and not re.match(r"[a-z_]+=[^/&]*(?:&|$)|(?:subdirectory|path|ref|rev|branch|tag)=", fragment):
        revision, _, path = fragment.rpartition(":")  # Docker writes #REVISION:FOLDER.
        revisions, paths, fragment = [unquote(revision)], [unquote(path)], ""
    for name, _, value in (pair.partition("=") for pair in f"{query}&{fragment}".split("&") if pair):
        if name in ("ref", "rev", "branch", "tag"):
            revisions.append(unquote(value))
        elif name in ("subdirectory", "path"):
            paths.append(unquote(value))
        elif name not in ("egg", *_PAGE_OPTIONS):
            raise _refusal(f"has an option other than `subdirectory` after its ? or #; {_FORM}")
    return revisions, paths


def _only(what: str, values: list[str]) -> str:
    if len(given := set(filter(None, values))) > 1:
        raise _refusal(f"gives its {what} twice; {_FORM}")
    return given.pop() if given else ""


def _refusal(problem: str) -> UsageError:
    return UsageError(f"taskset.path: the git URL {problem}")
