"""What a box is shown of the host, and the frames that reach its supervisor."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.configs import AgentConfig
from rollstream.workers.supervisor import frames

from ..support.project import puppet_seat


@pytest.mark.parametrize("network", [True, False, None])
def test_a_containers_config_reads_back_from_a_trace(network):
    runtime = {"type": "podman", "image": "a", "memory": 0.5} | ({} if network is None else {"network": network})
    config = AgentConfig.model_validate(puppet_seat(runtime=runtime))
    assert "network" not in config.model_dump()["runtime"]
    assert AgentConfig.model_validate(config.model_dump()).runtime.network is network


@given(
    st.lists(st.tuples(st.integers(0, frames.CONNECTED), st.integers(0, 2**32 - 1), st.binary())), st.integers(1, 40)
)
def test_frames_come_out_whole_however_they_are_cut(sent, size):
    wire, unpacker = b"".join(frames.pack(*frame) for frame in sent), frames.Unpacker()
    assert [frame for start in range(0, len(wire), size) for frame in unpacker.feed(wire[start : start + size])] == sent
