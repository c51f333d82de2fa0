"""Reading and writing records without loss."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.schemas import WireTrace
from rollstream.schemas.encoding import decode, encode

from ..support.project import read_jsonl
from ..support.world import ROOT


def test_fields_of_a_later_writer_survive_a_loose_read():
    record = read_jsonl(ROOT / "tests/fixtures/trace-v3/traces.jsonl")[-1]
    config = record["agent"]["config"]
    for table in (record, record["nodes"][0], config, config["runtime"], config["client"], config["timeout"]):
        table["novel"] = [None]
    config["runtime"]["type"] = "vm"
    assert json.loads(WireTrace.model_validate(record).to_json()) == record


@given(
    st.recursive(
        st.text(st.characters()) | st.floats() | st.none(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(st.characters()), inner),
        max_leaves=15,
    )
)
def test_whatever_python_prints_as_json_is_stored_as_strict_json(value):
    stored = encode(decode(json.dumps(value).encode()))
    loaded = json.loads(stored.decode(), parse_constant=pytest.fail)
    assert json.dumps(loaded, ensure_ascii=False).encode()
    assert encode(decode(stored)) == stored
