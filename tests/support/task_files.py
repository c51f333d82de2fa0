"""Writes task files, and reads them as a run does."""

import io
import json
import tempfile
from pathlib import Path

import pytest

from rollstream.configs import UsageError
from rollstream.configs.rewards import ScoringConfig
from rollstream.configs.taskset import TasksetConfig
from rollstream.pipeline.tasks.taskset import TaskSet


def read_path(path, rewards=None, **config):
    return list(TaskSet(TasksetConfig(path=str(path), **config), ScoringConfig(rewards=rewards or {})))


def read(name, content, rewards=None, **config):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_path(path, rewards, **config)


def refusal(name, content, rewards=None, **config):
    with pytest.raises(UsageError) as error:
        read(name, content, rewards, **config)
    return str(error.value)


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _table(rows):
    import pyarrow

    return pyarrow.Table.from_pylist(rows) if isinstance(rows, list) else rows


def parquet(rows, **options):
    import pyarrow.parquet

    pyarrow.parquet.write_table(_table(rows), file := io.BytesIO(), **options)
    return file.getvalue()


def arrow(rows, kind="stream"):
    import pyarrow.ipc

    table, file = _table(rows), io.BytesIO()
    with getattr(pyarrow.ipc, f"new_{kind}")(file, table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


def zstd(text):
    import pyarrow

    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


def save_dataset(folder, *shards):
    """Write one split as `save_to_disk` of the library `datasets` does."""
    folder.mkdir(parents=True)
    names = [f"data-{number:05}-of-{len(shards):05}.arrow" for number in range(len(shards))]
    for name, rows in zip(names, shards, strict=True):
        (folder / name).write_bytes(arrow(rows))
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
    (folder / "dataset_info.json").write_text("{}")
