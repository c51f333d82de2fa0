"""`rollstream search` on several cores."""

import pytest
from click.testing import CliRunner

from rollstream.cli.main import cli
from rollstream.configs.errors import UsageError
from rollstream.pipeline.results import parallel

from ..support.transcripts import store, trace_of


def search(folder, *args):
    result = CliRunner().invoke(cli, ["search", str(folder), *args], standalone_mode=False, catch_exceptions=False)
    return result.stdout.splitlines()


@pytest.mark.parametrize("block_bytes", [1, 5000])
def test_a_file_that_is_read_on_several_cores_gives_the_same_answers(tmp_path, monkeypatch, block_bytes):
    def rollout(number):
        seats = 1 + number % 3
        return [trace_of(str(number), f"hit {number}", seat=f"seat{it}", seats=seats) for it in range(seats)]

    path = store(tmp_path / "run", *map(rollout, range(12))).traces_path
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([*lines[:3], b"\n", *lines[3:], lines[0][:50]]))
    searches = (["hit"], ["hit", "-l"], ["hit", "-m", "4"], ["miss"])
    on_one_core = [search(path.parent, *args) for args in searches]
    monkeypatch.setattr("os.cpu_count", lambda: 3)
    monkeypatch.setattr(parallel, "MIN_FILE_BYTES", 0)
    monkeypatch.setattr(parallel, "BLOCK_BYTES", block_bytes)
    assert [search(path.parent, *args) for args in searches] == on_one_core
    assert list(map(len, on_one_core)) == [24, 12, 4, 0]
    for last, message in ((lines[0], "has rollout 0-0 twice"), (b"oops\n", r"after byte \d+, line \d+ is not a trace")):
        path.write_bytes(b"".join([*lines, last]))
        with pytest.raises(UsageError, match=message):
            search(path.parent, "hit")
