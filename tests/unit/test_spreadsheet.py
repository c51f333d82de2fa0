"""`export --format csv`"""

import csv

from rollstream.cli.export import export

from ..support.transcripts import failed, store, trace_of

FORMULAS = ["=1+1", "+1", "-1+1", "@SUM(A1)", "\tx", "\r=1", " \n =1", "\u00a0\u200b=1", "\uff1d1"]
PLAIN = ['a,"b"\r\n=c', "日本 1-1", "'quoted"]


def test_text_stays_text_and_numbers_stay_numbers(tmp_path):
    def replying(key, text, **fields):
        return trace_of(key, turns=[{"prompt": "p", "reply": text}], data={"prompt": text, "=x": text}, **fields)

    texts = [*FORMULAS, *PLAIN, "\0=1", "=" + "😀" * 20_000 + "end"]
    seats = [
        replying("two", "a", seats=2, reward=-0.5, metrics={"m": 1e-7}),
        replying("two", "=b", seat="user", seats=2),
    ]
    rollouts = [replying(str(at), text) for at, text in enumerate(texts)]
    folder = store(tmp_path / "run", *rollouts, seats, trace_of("-3", **failed("=boom")))
    export(folder.path, "csv", out := tmp_path / "run.csv", None)
    assert out.read_bytes().startswith(b"\xef\xbb\xbfrun,rollout,")
    with out.open(encoding="utf-8-sig", newline="") as file:
        *rows, long, two, error = csv.DictReader(file)
    expected = [*(f"'{text}" for text in FORMULAS), *PLAIN, "\u2400=1"]
    assert [[row[name] for row in rows] for name in ("prompt", "reply", "task.=x")] == [expected] * 3
    assert len(long["reply"].encode("utf-16-le")) // 2 <= 32_767
    assert (long["reply"][:3], long["reply"][-4:], "left out" in long["reply"]) == ("'=😀", "😀end", True)
    assert (two["reward"], float(two["metrics.m"]), two["seats.user.reply"]) == ("-0.5", 1e-7, "'=b")
    assert [error[name] for name in ("task", "error", "reward", "cost_usd", "input_tokens")] == [
        "'-3",
        "'=boom",
        "",
        "",
        "",
    ]
