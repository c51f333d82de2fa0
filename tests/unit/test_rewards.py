from decimal import Decimal

from hypothesis import given
from hypothesis import strategies as st

from rollstream.pipeline.tasks.answers import expected_number, numbers_in

from ..support.project import read_jsonl
from ..support.world import shared


@given(
    st.decimals(-(10**12), 10**12, places=2),
    st.sampled_from(["{}", "{:,}", "so ${:,}.", "1 + 1 = **{}**", "({:,} km)"]),
)
def test_a_number_reads_back_however_it_is_written(number, form):
    assert numbers_in(form.format(number))[-1] == Decimal(number)


def test_numeric_reproduces_all_of_gsm8ks_published_labels():
    golds, rows = (read_jsonl(shared(f"data/gsm8k/{name}.jsonl")) for name in ("test", "example_model_solutions"))
    agreed = [
        (numbers_in(model["solution"])[-1:] == [expected_number(gold["answer"])]) == model["is_correct"]
        for gold, row in zip(golds, rows, strict=True)
        for model in row.values()
        if isinstance(model, dict)
    ]
    assert agreed == [True] * 5276
