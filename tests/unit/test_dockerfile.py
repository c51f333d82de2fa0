"""Reading a Dockerfile for bwrap."""

import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.pipeline.tasks import packing
from rollstream.pipeline.tasks.dockerfile import Dockerfile

DOCKERFILE = """FROM a AS builder
WORKDIR /build
FROM b
# WORKDIR /commented
ENV ROOT=/opt/task PATH="/opt/bin:$PATH"
RUN cat <<EOF > notes
WORKDIR /inside-a-document
EOF
workdir $ROOT
WORKDIR app
COPY --from=builder /build /built
COPY --chown=1:1 *.txt \\
     ./
COPY ["data", "/data"]
COPY a.txt /etc/renamed
"""


def test_bwrap_takes_workdir_env_and_copies_from_the_last_stage(project):
    for name, text in {"Dockerfile": DOCKERFILE, "a.txt": "a", "data/deep/b.txt": "b"}.items():
        project.write(name, text)
    image = Dockerfile.of(packing.pack(project.path))
    assert (image.workdir, image.environment({"PATH": "/bin"})["PATH"]) == ("/opt/task/app", "/opt/bin:/bin")
    assert [(target, name, list(entries)) for target, name, entries in image.copies] == [
        ("/opt/task/app", None, ["a.txt"]),
        ("/data", None, ["deep", "deep/b.txt"]),
        ("/etc/renamed", "a.txt", ["a.txt"]),
    ]


@given(st.lists(st.sampled_from([*DOCKERFILE.split(), "\n", "\n", '"', "[", "[1]", "..", "/"])))
def test_any_dockerfile_is_read_without_a_crash(words):
    image = Dockerfile.of({"Dockerfile": (stat.S_IFREG, packing._text(" ".join(words).encode()))})
    assert all(folder.startswith("/") for folder, _, _ in image.copies)


def read(text, **files):
    return Dockerfile.of({name: packing.text_entry(it) for name, it in {"Dockerfile": text, **files}.items()})


@pytest.mark.parametrize(
    "line",
    [
        *("ENV A='open", "ENV A=${B%c}", "WORKDIR", "COPY missing /", "COPY a", "COPY --parents a /", 'COPY ["a", /]'),
        *("COPY <<EOF /a\ntext\nEOF", "ADD a.tar.gz /", "ADD https://a.test/b /", "RUN cat <<EOF", "WORKDRI /app"),
    ],
)
def test_a_line_that_cannot_be_applied_is_refused(line):
    assert len(read(f"FROM a\n{line}\n", a="", **{"a.tar.gz": ""}).refusals) == 1


def test_what_real_dockerfiles_do_is_read_as_docker_reads_it():
    text = (
        "\ufeffFROM a AS base\r\nENV A=1 \\\r\n  # a comment\r\n  B='$A' C=\\$A\r\nRUN echo it's $((1<<2)) \"<<X\"\r\n"
        "RUN <<'ONE' cat; cat <<-TWO\r\nENV A=2\r\nONE\r\nENV A=3\r\n\tTWO\r\n"
        "FROM --platform=any base\r\nENV D=${A:+set}\r\nCOPY --chmod=755 . /app"
    )
    image = read(text, a="", **{".dockerignore": "*.log\n.dockerignore\nDockerfile", "b.log": "", "in/c.log": ""})
    assert (image.refusals, image.environment({})) == ([], {"A": "1", "B": "$A", "C": "$A", "D": "set"})
    assert image.copies == [("/app", None, dict.fromkeys(("a", "in/c.log"), (stat.S_IFREG | 0o755, b"")))]
