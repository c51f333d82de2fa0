"""Each shortcut that is taken for speed gives the same result as the full computation."""

import pytest

from rollstream.pipeline.results.folder import RunFolder
from rollstream.schemas import WireTrace
from rollstream.schemas.encoding import decode, encode
from rollstream.workers.scorer.lazy_trace import LazyTrace
from rollstream.workers.scorer.scoring import Scoring

from ..support.world import ROOT


@pytest.mark.parametrize("fixture", ["trace-v3", "trace-v3-seats"])
async def test_a_lazy_trace_is_scored_and_written_like_a_whole_one(fixture):
    folder = RunFolder(ROOT / "tests/fixtures" / fixture)
    async with Scoring() as scoring:
        for line in folder.traces_path.read_bytes().splitlines():
            line = encode(decode(line) | {"reward": 99, "from_a_later_version": [1]})
            written = []
            for trace in (LazyTrace.of(line), WireTrace.model_validate_json(line)):
                await scoring.score(folder.read_spec(), trace)
                trace.timing.scoring.start = trace.timing.scoring.end = 1.0
                written.append(WireTrace.model_validate_json(trace.to_json()))
            assert written[0] == written[1]
            assert written[0].from_a_later_version == [1]
