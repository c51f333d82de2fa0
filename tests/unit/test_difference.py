"""Aligning two rollouts, and marking what differs within a step."""

import functools
import itertools
import json
import random

from rollstream.cli.dashboard import masking
from rollstream.cli.dashboard.difference import CHANGES_PER_PAGE, Difference
from rollstream.cli.dashboard.text_difference import text_difference
from rollstream.pipeline.results.alignment import align_keys
from rollstream.schemas import WireTrace


def rollout(*commands, reply="ok", box="box-aaaaaaaa"):
    """Each command is a tool call, and is its result too."""
    messages = [{"role": "user", "content": "go"}]
    for number, command in enumerate(commands):
        call = {"id": f"call_{box}_{number}", "name": "bash", "arguments": json.dumps({"command": command})}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": f"{command} in /{box} as {call['id']}"})
    messages.append({"role": "assistant", "content": reply})
    nodes = [
        {"parent": index - 1 if index else None, "sampled": it["role"] == "assistant", "message": it}
        for index, it in enumerate(messages)
    ]
    agent = {"config": {}, "runtime": {"type": "subprocess", "id": box}}
    return WireTrace(task={}, agent=agent, nodes=nodes, turns=[{"prompt": "go", "reply": reply}])


def test_an_alignment_of_short_sequences_is_a_longest_common_subsequence():
    @functools.cache
    def longest(one, other):
        if not one or not other:
            return 0
        return (
            1 + longest(one[1:], other[1:])
            if one[0] == other[0]
            else max(longest(one[1:], other), longest(one, other[1:]))
        )

    dice = random.Random(0)
    for _ in range(300):
        one, other = ("".join(dice.choices("abcdef", k=dice.randrange(12))) for _ in range(2))
        assert len(align_keys(one, other)) == longest(one, other)
        pairs = align_keys(one, other, cells=dice.choice([0, 9, 999]))
        assert all(one[row] == other[column] for row, column in pairs)
        assert all(a[0] < b[0] and a[1] < b[1] for a, b in itertools.pairwise(pairs))


def test_long_sequences_are_aligned_across_a_long_insertion_with_few_comparisons():
    one, other, scored = [-1, *range(5000), -2], [*range(-900, -2), *range(5000)], []
    pairs = align_keys(one, other, lambda row, column: scored.append(row) or one[row] == other[column], cells=10_000)
    assert (len(pairs), len(scored) < 10_000) == (5000, True)
    scored.clear()
    align_keys([0] * 3000, [1] * 3000, lambda row, _: scored.append(row) or 0, cells=30_000)
    assert len(scored) < 45_000


def test_the_pieces_of_a_difference_spell_each_text_and_what_is_unmarked_is_shared():
    dice = random.Random(0)
    for _ in range(300):
        texts = ["".join(dice.choices(["a", "bb", " ", "\n", ".", "é"], k=dice.randrange(20))) for _ in range(2)]
        sides = text_difference(*texts, 1000)
        assert ["".join(piece.text for piece in side) for side in sides] == texts
        assert len({"".join(piece.text for piece in side if piece.kind == "same") for side in sides}) == 1


def test_one_changed_word_in_a_long_text_is_in_view():
    lines = "".join(f"line {number}\n" for number in range(20_000))
    first, _ = text_difference(f"{lines}total 1200\n{lines}", f"{lines}total 1290\n{lines}", 1000)
    assert [piece.text for piece in first if piece.kind == "changed"] == ["1200"]
    assert sum(len(piece.text) for piece in first) < 1000


def test_ids_are_no_difference_but_an_answer_that_looks_like_one_is():
    assert Difference(rollout("ls"), rollout("ls", box="box-bbbbbbbb")).changes == []
    [row] = Difference(rollout("ls", reply="1.5 seconds"), rollout("ls", reply="2.5 seconds")).changes
    assert row.item.kind == "assistant"


def test_a_changed_call_is_paired_with_the_one_most_like_it():
    rows = Difference(rollout("cat notes.txt", "sort depths.txt"), rollout("sort -n depths.txt")).changes
    assert [(row.first.gist, row.second and row.second.gist) for row in rows] == [
        ("command: cat notes.txt", None),
        ("command: sort depths.txt", "command: sort -n depths.txt"),
    ]


def test_every_row_of_a_long_difference_is_on_one_page():
    traces = rollout(*map(str, range(CHANGES_PER_PAGE + 5))), rollout()
    pages = [Difference(*traces, page) for page in (1, 2)]
    shown = [row.number for page in pages for run in page.runs for row in run]
    assert (pages[0].pages, shown) == (2, [row.number for row in pages[0].rows])


def test_rollouts_too_long_to_search_whole_still_differ_only_where_they_do(monkeypatch):
    monkeypatch.setattr(masking, "SEARCHED_CHARACTERS", 3000)
    commands = [f"{number} {'x ' * 1000}" for number in range(4)]
    changed = [*commands[:2], commands[2][:999] + "y" + commands[2][999:], commands[3]]
    [row] = Difference(rollout(*commands), rollout(*changed, box="box-bbbbbbbb")).changes
    assert row.first.gist.startswith("command: 2 x")
