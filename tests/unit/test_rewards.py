"""What the built-in rewards take from a reply, and what they make of a task's answer."""

import time
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.configs.rewards import ScoringConfig
from rollstream.pipeline.tasks.answers.advice import unsuitable_rewards
from rollstream.pipeline.tasks.answers.choices import chosen_options
from rollstream.pipeline.tasks.answers.expected import check_columns, expected_answers
from rollstream.pipeline.tasks.answers.expressions import expected_expression, given_expression
from rollstream.pipeline.tasks.answers.numbers import expected_number, given_number
from rollstream.pipeline.tasks.answers.options import UNKNOWN_OPTIONS, read_options
from rollstream.pipeline.tasks.answers.texts import contains_answer, equals_answer
from rollstream.schemas.task import WireTaskData
from rollstream.schemas.thinking import without_thinking

from ..support.project import read_jsonl
from ..support.world import shared

CITIES = ["Lyon", "Paris", "A small town", "A or C"]
BLOCKS = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<THOUGHT>", "</THOUGHT>"),
    ("<reasoning>", "</reasoning>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("<|channel>thought", "<channel|>"),
]
PROSE = st.text("abc 12.\n<>", max_size=20)


def scoring(fn, **args):
    return ScoringConfig.model_validate({"rewards": {"r": {"fn": fn, "args": args}}})


@given(st.sampled_from(BLOCKS), PROSE, PROSE, st.booleans(), st.booleans())
def test_thinking_is_left_out_wherever_it_stands(marks, first, second, is_opened, goes_on):
    opening, closing = marks
    text = f"{opening * is_opened}{first}{closing}\n\nParis" + f"{opening}{second}" * goes_on
    assert without_thinking(text) == "Paris"
    assert without_thinking(first) == first


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>a</think>1<think>b</think>2", "1\n2"),
        ("<think>a <reasoning>b</reasoning> c</think>d", "d"),
        ("<think>a</think>\n    return 1", "    return 1"),
        ("Write `<think>` first.", "Write `<think>` first."),
        ("<think>```python\nx = 1\n```\nyes</think>```\ny\n```", "```\ny\n```"),
        ("<think>```python\nx = 1\n</think>\n```\ny\n```", "```\ny\n```"),
        ("```python\nx = 1\n</think>\n```python\ny\n```", "```python\ny\n```"),
        ("```python\nx = 1\n</think>\n```\ny\n```", "```\ny\n```"),
        ("```python\nx = 1\n</think>\nParis", "Paris"),
        ("<think>```python\nx = 1\n```</think>Paris", "Paris"),
        ("```\nx\n```\n</think>\n```\ny\n```", "```\ny\n```"),
        ('<think>It is "Paris"</think>"Paris"', '"Paris"'),
        ("<think>Split at '</think>' here.</think>Done", "Done"),
        ("analysisWe need 6 * 7.assistantfinal42", "42"),
    ],
)
def test_what_is_not_thinking_is_kept(text, expected):
    assert without_thinking(text) == expected


@pytest.mark.parametrize("thinking", ["", "<think>Try:\n```python\nx\n</think>\n", "```\nx\n```\n</think>\n"])
@pytest.mark.parametrize(
    "answer",
    [
        "```python\ndef f():\n    return '<think>'\n```",
        "```python\ndef f(s):\n    return s.split('</think>')[-1]\n```\nDone.",
        "Here: ```python\n# Drop <think> and </think>.\nx = 1\n```",
        "````md\n```\n<think>\n```\n</think>\n````",
        "~~~\n<reasoning>\n~~~",
        'Split at "</think>" and keep the end.',
    ],
)
def test_a_quoted_tag_is_text(thinking, answer):
    assert without_thinking(thinking + answer) == answer


NUMBERS = {
    "18": [
        r"\boxed{18}, over the 7 days",
        r"\boxed{3}. No, I slipped: \boxed{18}",
        r"\boxed{18}. Without tax the answer is 15",
        "\\boxed{3} is the rate.\nFinal answer: 18, for 7 days",
        r"I put it in \boxed{}: 18",
        r"$\boxed{\$18.00}$ in 7 days",
        r"\boxed{x = 18} after 2 steps",
        r"\boxed{\text{18 eggs}} in 2 days",
        r"\boxed{\frac{36}{2}}",
        "9 * 2\n#### 18\nThat took 2 steps.",
        "#### 1. Count\nThere are 18",
        "#### 2 ways to count\nThere are 18",
        "The answer is 18 dollars for 7 days.",
        "The answer is **18**. I checked it 2 times.",
        "the answer is 9 * 2 = 18, since 3 + 6 = 9",
        "The answer is approximately $18 (not 17).",
        "The answer is not 5 but 18",
        "The answer is found in 3 steps, and they give 18",
        "If the answer is 5 it fails, so 18",
        "**Answer:** 18\n\nSee page 3.",
        "## Answer\n\n18 eggs, in 2 boxes",
        "9 * 2\nAnswer: In 7 days she earns $18.\nSee page 3.",
        "Answer: She has 16 eggs. In the end she earns 18.",
        "Answer:\n1. Take 9.\n2. Double it: 18",
        '{"answer": 18, "confidence": 0.9}',
        "<answer>18</answer> of 20",
        "<answer>\nIn 7 days she earns 18.\n</answer> 3",
        "答案是18\uff0c用了3步",
        "The answer is 18.\n\nIf she sold 10, the answer would be 20.",
        "The answer is 18. With 10 eggs to sell, the final answer would be 20.",
        "If she sells 9, the answer would be 18, for 7 days.",
        "The answer is 12. Wait, if we count the tax, the answer is 18.",
        "Answer: 16 - 3 - 4 = 9 eggs are left.\n9 * 2 = 18 dollars.\nShe makes $18.",
        "Answer: 16 eggs are laid per day. She sells 9. She makes $18.",
        "The answer should be 3 times the price. 3 * 6 = 18",
        "The answer will be 9 eggs times $2, which is $18.",
        "#### 2 boxes\nTotal 18",
        "Answer: . It is 18",
        "The answer is 18 dollars, over the 7 days.",
        "The answer is 18 dollars per day. Check: 18 / 2 = 9",
        "Answer: 18\n\nShe had 16 eggs...",
        "Answer: 18 dollars\n\nShe had 16 - 7 = 9 eggs.",
        "Answer: 9 * 2 = 18\n\nShe had 16 eggs.",
        "18 m^2",
        "18 m²",
        "18m2",
        "18 mol L-1",
        "The answer is 18, 7 more than before",
        "The answer is 3 + 4 + 11, which is 18.",
        "The answer is 18, which is 2 more.",
        "**Final Answer:**\n\nShe makes **$18** over 7 days.",
        "18 m/s^2",
        "18 m s^{-1}",
        "18 units^3",
        r"\boxed{18 \text{ cm}^2}",
        r"$18\,\mathrm{m^2}$",
        r"18^\circ",
        r"18\%",
        "the 18th",
        "18 kg of CO2",
        "It costs $18/day!",
        "It is 18!",
        "Total - 18",
        "- 18",
        "* 18",
        "_18_",
        "Rs.18",
        "<<9*2=18>>18",
        r"\frac{1}{2} \cdot 36 = 18",
        "\uff11\uff18",
    ],
    "-8": ["気温は-8", "温度是\u22128度", "기온은-8", "negative 8", "零下8度", r"\boxed{- 8}", "x = -8", "-$8", "x=-8"],
    "0.5": ["1/2", r"\boxed{\frac{1}{2}}", r"\dfrac12", "The answer is 0.5 or 50%", "约.5"],
    "57500": ["La réponse est 57 500 $.", "57 500 euros", "Ответ: 57 500"],
    "2.5": ["2 1/2", "2 100/200", r"2\frac{1}{2}"],
    "300000": [r"3 \times 10^5", "3 \u00d7 10⁵ m", "3e5", "3,00,000", "300 000", r"300{,}000"],
    None: [
        "no idea",
        r"\boxed{\text{none}} of the 3",
        r"\boxed{6\pi} or so, 19",
        "The answer is 5 or 6",
        r"\boxed{5} or \boxed{6}",
        r"\boxed{3, 5, 7}",
        r"\boxed{5!}",
        r"\boxed{5x - 7y + 4 = 0}",
        r"The answer is \pi, in 2 steps",
        "The answer is 10-20",
        "1/0",
        "6 times pi",
        "2 to the power of 3",
        *(
            r"6\pi",
            "6π",
            "6 pi",
            r"\pi/6",
            r"2\sqrt{3}",
            r"\sqrt2",
            "√2",
            "sqrt(2)",
            r"\sqrt[3]{x + 8}",
            "2^10",
            "2**10",
        ),
        *("5²", "x^2", "e^{-2}", r"\frac{x}{2}", r"\frac{2}{x}", r"\frac{\sqrt{3}}{2}", "x + 1", "x-1", "2x", "6 - 5i"),
        *("3 + 4", "3 x 4", "(3, 4)", "3:30", "3,5", "52_8", r"\log 2", "x > 5", "2½", r"0.\overline{3}", "2(x)"),
    ],
}


@pytest.mark.parametrize(("reply", "number"), [(reply, number) for number, its in NUMBERS.items() for reply in its])
def test_the_number_that_a_reply_gives(reply, number):
    assert given_number(reply) == (number and Decimal(number))


@given(
    st.decimals(-(10**12), 10**12, places=2),
    st.sampled_from(["{}", "{:,}", "so ${:,}.", "1 + 1 = **{}**", "({:,} km)", "{} cm^3", "约{}米"]),
    st.sampled_from(["{}", "Step 1.\n{}", "<answer>{}</answer> 7", "2 steps\n#### {}"]),
)
def test_a_number_reads_back_however_it_is_written(number, form, place):
    assert given_number(place.format(form.format(number))) == number


@given(
    st.integers(2, 999),
    st.sampled_from([r"\sqrt{N}", r"N\pi", "x^N", "N^x", r"\frac{N}{x}", r"\frac{1}{N}", "1/N", "N + x", r"N\sqrt{N}"]),
    st.sampled_from(["E", r"\boxed{E}", "So it is $E$.", "The answer is E.", r"Answer: \(E\)"]),
)
def test_a_piece_of_an_expression_is_never_the_number(number, form, place):
    expression = form.replace("N", str(number))
    assert given_number(place.replace("E", expression)) != number
    with pytest.raises(ValueError, match="math"):
        expected_number(expression)


@pytest.mark.parametrize(
    "answer",
    [
        *("#DIV/0!", "#N/A", "Err:502", "3/4", "1.234,5", "1,-2", "y = 2x + 3", "x - 4 = 0", r"(2,\infty)"),
        *("7 hours 30 minutes", "Between 5 and 10", "3 (boxes); 4 (pens)", "length = 3, width = 4", "100 200"),
        r"\begin{pmatrix} 1 \\ 5 \end{pmatrix}",
    ],
)
def test_numeric_refuses_an_answer_that_is_not_one_number(answer):
    with pytest.raises(ValueError, match=r"rewards\.r, column 'answer'.*math"):
        check_columns(WireTaskData(answer=answer), scoring("numeric"))


def test_numeric_reproduces_all_of_gsm8ks_published_labels():
    golds, rows = (read_jsonl(shared(f"data/gsm8k/{name}.jsonl")) for name in ("test", "example_model_solutions"))
    agreed = [
        (given_number(model["solution"]) == expected_number(gold["answer"])) == model["is_correct"]
        for gold, row in zip(golds, rows, strict=True)
        for model in row.values()
        if isinstance(model, dict)
    ]
    assert agreed == [True] * 5276


def test_a_label_in_front_of_the_working_changes_nothing():
    solutions = [row["answer"].rpartition("\n####")[0] for row in read_jsonl(shared("data/gsm8k/test.jsonl"))]
    assert [it for it in solutions if given_number(f"Answer: {it}") != given_number(it)] == []


@pytest.mark.parametrize(
    ("reply", "expression"),
    [
        (r"So $\boxed{\frac{1}{2}}$, as 2 > 1.", r"\frac{1}{2}"),
        (r"$\boxed{1}$ and $\boxed{-2}$", "1, -2"),
        (r"\boxed{\{1, 2\}}", r"\{1, 2\}"),
        (r"$\boxed 5$", "5"),
        (r"The answer is $2\sqrt{3}$, by step 2.", r"2\sqrt{3}"),
        (r"The answer is 2\sqrt{3} meters in 4 steps.", r"2\sqrt{3}"),
        ("The final answer is $1$ or $2$. I hope it is correct.", "1, 2"),
        ("Answer:\n\\[\nx^2 + 1\n\\]\nin 2 steps", "x^2 + 1"),
        ("Answer: east", r"\text{east}"),
        ("<answer>The area is $6\\pi$.</answer>", r"6\pi"),
        ("(3, 4)", "(3, 4)"),
        ("2√3", r"2\sqrt{3}"),
        ("2**10", "2^{10}"),
        ("We get $x = 1$, and so the area is 3/4 in all.", "3/4"),
        ("With 2 steps we get $x + 1$ in the end.", "x + 1"),
        ("It costs $5 and then $18.", "18"),
        ("So the area is 48 cm^2.", "48"),
        (r"\boxed{5 \text{ m}, 6\,\mathrm{m/s^2}}", "5, 6"),
        (r"\boxed{2 + abc}", "2 + abc"),
        *((rf"\boxed{{5 {unit}}}", "5") for unit in ("apples", "days", "men", "mph", "kWh", "Hz")),
        (r"\boxed{0.1\overline{6}}", r"\frac{15}{90}"),
        ("The answer is correct.\n$5$", "5"),
        ("I cannot solve this one.", None),
        ("", None),
    ],
)
def test_the_expression_that_a_reply_gives(reply, expression):
    assert given_expression(reply) == expression


CHOICES = {
    "B": [
        *("B", "b", "B.", "(B)", "**B**", "[B]", "B) Paris", "B. Paris", "B: it is the capital", "Paris", "paris."),
        *("The answer is B", "Answer: **B**", r"\boxed{B}", r"$\boxed{\text{(B) Paris}}$", "<answer>B</answer>"),
        *("Lyon is too small. Ans: B", "Lyon is too small. <choice>B</choice>"),
        *("The correct option is (b)", "ANSWER: b", "Answer: Option B", "The answer is Paris.", "答案是B。", "#### B"),
        *(
            "I think B is correct.",
            "I'd go with B",
            "It must be B.",
            "The capital is Paris.",
            "B, because of the Seine",
        ),
        "A is too small, and (C) is vague. The answer is B because it is the capital.",
        "The answer is A. No, wait. The answer is B.",
        "The answer is B, not A or C.",
        "The answer is B, and C is wrong.",
        "The answer is B. Option C is correct only in a story.",
        "A city on the Seine is wanted, and I know one. This matches option B.",
        "A) Lyon: no\nB) Paris: yes\nC) no\n\nB",
        "A) Lyon: no\nB) Paris: yes\nC) no\n\n**B) Paris**",
        "B) Paris\n\nWhy not the others:\nA) Lyon is smaller\nC) is vague",
        "B\n\nA capital is the seat of government.",
        "A) is wrong, and so is C, so B.",
        "The correct answer is:\n\n**B. Paris**",
        "Answer: B\n\nIf the sign were reversed, the answer would be C.",
        "Answer: B\n\nThe answer would be C if the coast mattered.",
        "Answer: B\n\nA tempting answer is C, but…",
        "Answer: B\n\nActually, many people think the answer is C.",
        "B\n\nMany think the answer is A, but that is a myth.",
        "B\n\nIf size mattered, the answer would be A.",
        "If we go by the government, the answer would be B.",
        "The answer is A.\n\nWait, that's wrong. The correct option is B.",
        "At first I thought the answer is A, but on reflection I choose B.",
        "Answer: C\n\nActually no.\n\n**B**",
        "The capital of France is **B. Paris**. It has been since 987.",
        "The capital of France is **B. Paris**. Option A lies on the Rhône.",
        "The most accurate statement is:\n\n**B. Paris**\n\nExplanation: it is.",
        "Option A is correct in part. Based on all of this, the answer would be B.",
        "The answer is A. On second thought the answer is B.",
        "We may conclude that the answer is B, and stop.",
        *("Paris (B).", "I'm going with option B.", "Option B fits best."),
        '{"answer": "B"}',
        *("B (Paris)", "It is B, Paris.", "Selected option: B", "<b>B</b>", "A is wrong. C is wrong. B."),
    ],
    "A": [
        "A",
        "a",
        "A.",
        "The answer is A because it is.",
        "Answer: A Lyon",
        "A is correct.",
        "The answer is (a) here",
    ],
    "C": ["A small town", "The answer is a small town.", "Answer: A small town"],
    "D": ["D) A or C", "The answer is D, A or C", "A or C"],
    None: [
        *("", "A or B", "A/B", "(A) or (B)", "The answer is A or B.", "The answer is either B or C", "Answer: A, B"),
        *(
            r"\boxed{A} or \boxed{B}",
            r"\boxed{AB}",
            "A B C D",
            "A\nB\nC\nD",
            "Either A or B is correct.",
            "Lyon or Paris",
        ),
        *(
            "A capital is a city.",
            "I do not know.",
            "The answer is a city.",
            "Answer: A city in France",
            "It is not (B).",
        ),
        *("The answer is not B.", "The answer is E.", "Vitamin C helps.", "Answer: B12", "Let me check option B"),
        "The answer is B (Paris) or maybe C.",
        "A and B are both correct.",
        "First, let's evaluate option A",
        "Option A says Lyon. Option B says Paris. Option C says Nice. Now option D states that",
        "Let's go through them.\nA. Lyon is a city in the",
        "Let's go through them.\nA. Lyon is a large",
        "A. Lyon is a large city, but not the capital. Next,",
        "The options are:\nA. Lyon\nB. Paris",
        "I can't determine the answer. Option A might be plausible.",
        "Many think the answer is A, but that is a myth.",
        "The answer is A. Or B.",
        "A) Lyon\nB) Paris\nC) A small town",
    ],
}


@pytest.mark.parametrize(("reply", "letter"), [(reply, letter) for letter, its in CHOICES.items() for reply in its])
def test_the_option_that_a_reply_chooses(reply, letter):
    assert chosen_options(reply, read_options(CITIES)) == (["ABCD".index(letter)] if letter else [])


@pytest.mark.parametrize(
    ("reply", "chosen"),
    [("Answer: I think so", []), ("Answer: I don't know", []), ("I", [8]), ("The answer is I.", [8]), ("(J)", [9])],
)
def test_the_pronoun_is_not_the_ninth_option(reply, chosen):
    assert chosen_options(reply, UNKNOWN_OPTIONS) == chosen


@given(
    st.lists(st.text("ABCab 12,.(", min_size=1, max_size=5), min_size=4, max_size=4),
    st.sampled_from("ABCD"),
    st.sampled_from(["{}", "{}.", "({})", "The answer is {}.", "Answer: **{}**", r"\boxed{{{}}}"]),
)
def test_a_letter_is_that_option_whatever_the_options_say(texts, letter, form):
    assert chosen_options(form.format(letter), read_options(texts)) == ["ABCD".index(letter)]


VITAMINS = ["Vitamin A", "Vitamin C", "Vitamin D"]


@pytest.mark.parametrize(
    ("reply", "texts", "chosen"),
    [
        ("B. Vitamin C is the correct answer.", VITAMINS, [1]),
        ("Vitamin C is the correct answer.", VITAMINS, [1]),
        ("Yes, it is.", ["no", "yes"], [1]),
        ("No, it does not.", ["no", "yes"], [0]),
        ("No one knows.", ["no", "yes"], []),
    ],
)
def test_an_options_own_words_choose_it(reply, texts, chosen):
    assert chosen_options(reply, read_options(texts)) == chosen


@pytest.mark.parametrize("form", ["{}. {} is the correct answer.", "The value is **{}. {}**. More text."])
def test_a_letter_with_its_text_is_read_on_all_of_mmlu(form):
    for row in read_jsonl(shared("data/mmlu/stem.jsonl")):
        if row["choices"][row["answer"]] == "**":  # Python's operator cannot be told from Markdown's bold.
            continue
        reply = form.format("ABCD"[row["answer"]], row["choices"][row["answer"]])
        assert chosen_options(reply, read_options(row["choices"])) == [row["answer"]], reply


ARC = {"text": ["red", "green", "blue"], "label": ["1", "2", "3"]}
SQUAD = {"text": ["x"], "answer_start": [1]}


@pytest.mark.parametrize(
    ("fn", "args", "row", "expected"),
    [
        ("numeric", {}, {"answer": "2 * 3 = 6\n#### 1,006"}, "1006"),
        ("numeric", {}, {"answer": [r"864 \mbox{ inches}^2", r"90^\circ", "x=5"]}, "864 or 90 or 5"),
        ("math", {}, {"answer": r"We add 1 and get $\boxed{\frac{1}{2}}$."}, r"\frac{1}{2}"),
        ("math", {}, {"answer": 1e-7}, r"1 \times 10^{-7}"),
        (
            "numeric",
            {},
            {"answer": ["She has 3 and buys 4, so she has 7 pens.", "3 + 5 = 8", "Half of 18 is 9"]},
            "7 or 8 or 9",
        ),
        ("math", {}, {"answer": "1+xyz"}, "1+xyz"),
        ("choice", {}, {"answer": "C", "choices": ["2c", "c", "0.8c", "0.5c"]}, "C (0.8c)"),
        ("choice", {}, {"answer": "A", "choices": ["B", "A"]}, "A (B)"),
        ("choice", {"answer_is": "text"}, {"answer": "A", "choices": ["B", "A"]}, "B (A)"),
        *(
            ("choice", {}, {"answer": "B", "choices": it}, "B (blue)")
            for it in (
                "['red', 'blue']",
                "['red' 'blue']",
                [{"label": "A", "text": "red"}, {"label": "B", "text": "blue"}],
            )
        ),
        ("choice", {}, {"answer": "(b)"}, "B"),
        ("choice", {}, {"answer": 0}, "A"),
        *(
            ("choice", {}, {"answer": it, "choices": CITIES}, "B (Paris)")
            for it in ("B", 1, "1", 1.0, "Paris", "B) Paris")
        ),
        ("choice", {"choices": "o"}, {"answer": "1", "o": '["Lyon", "Paris"]'}, "B (Paris)"),
        ("choice", {"choices": "o"}, {"answer": "B", "o": {"A": "Lyon", "B": "Paris", "C": None}}, "B (Paris)"),
        ("choice", {"choices": "o"}, {"answer": "B", "o": ["A)21", "B)22"]}, "B (22)"),
        ("choice", {"choices": ["x", "y"]}, {"answer": "B", "x": "Lyon", "y": "Paris"}, "B (Paris)"),
        ("choice", {}, {"answer": "2", "choices": ARC}, "2 (green)"),
        ("choice", {}, {"answer": 2, "choices": ["1", "2", "3"]}, "C (3)"),
        ("choice", {}, {"answer": "12", "choices": ["11", "12"]}, "B (12)"),
        ("choice", {"answer_is": "text"}, {"answer": "2", "choices": ["1", "2", "3"]}, "B (2)"),
        ("choice", {"answer_is": "label"}, {"answer": "A", "choices": ["B", "A"]}, "A (B)"),
        ("choice", {"answer_is": "index_from_1"}, {"answer": 4, "choices": CITIES}, "D (A or C)"),
    ],
)
def test_a_reward_says_what_it_expects(fn, args, row, expected):
    assert expected_answers(WireTaskData(**row), scoring(fn, **args)) == {"rewards.r": expected}


@pytest.mark.parametrize(
    ("fn", "args", "row", "message"),
    [
        ("math", {}, {"answer": r"\frac{1}{2"}, "brace"),
        ("math", {}, {"answer": "#DIV/0!"}, "spreadsheet"),
        ("math", {}, {"answer": "We first add 2 and 3, and then we halve what we have."}, "boxed"),
        ("choice", {}, {"answer": "Paris"}, "args.choices"),
        ("choice", {}, {"answer": True, "choices": CITIES}, "none of the 4"),
        ("choice", {}, {"answer": 4, "choices": CITIES}, "index_from_1"),
        ("choice", {}, {"answer": "E", "choices": CITIES}, "none of the 4"),
        ("choice", {}, {"answer": "2", "choices": ["1", "2", "3"]}, "could mean"),
        ("choice", {}, {"answer": 2, "choices": [1, 2, 3]}, "could mean"),
        ("choice", {}, {"answer": "a", "choices": ["b", "a"]}, "could mean"),
        ("choice", {"choices": "q.o"}, {"answer": "A", "q": {"o": CITIES}}, "taskset.choices"),
        ("choice", {"choices": "o"}, {"answer": "A", "o": "[b'x', b'y']"}, "taskset.choices"),
        *(
            (fn, {"field": "answers"}, {"answers": SQUAD}, 'taskset.answer = "{{ answers.text }}"')
            for fn in ("numeric", "math", "choice")
        ),
        ("choice", {}, {"answer": 2, "choices": ARC}, "could mean"),
        ("choice", {"choices": "option"}, {"answer": "A", "options": CITIES}, "did you mean 'options'"),
        ("choice", {"choices": "o"}, {"answer": "A", "o": "Lyon, Paris"}, "give a list"),
    ],
)
def test_an_answer_that_is_unclear_is_refused(fn, args, row, message):
    with pytest.raises(ValueError, match=message):
        check_columns(WireTaskData(**row), scoring(fn, **args))


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [("4", 4.0, 1), ("4.00", 4, 1), ("0.1", 0.1, 1), ("True", True, 1), ("1", True, 0), ("4", "4.0", 0), ("NaN", 4, 0)],
)
def test_a_json_value_is_compared_by_value(reply, answer, expected):
    assert equals_answer(reply, answer) == expected


@pytest.mark.parametrize(
    ("answer", "inside", "outside"),
    [
        (
            "23",
            ["1230", "23.5", "0.23", "-23", "23,000", "x23", "1/23"],
            ["1230 or 23.", "22,23", "20-23", "是23个", "$23"],
        ),
        ("A", ["Answer: C", "DNA", "A_1"], ["(A)", "_A_"]),
        ("cafe", ["cafe\u0301", "cafes"], ["the cafe's door"]),
        ("東京", ["京都"], ["首都は東京です"]),
        ("서울", [], ["서울입니다"]),
        ("C++", ["ObjC++"], ["C++17"]),
        (4.0, ["4.5"], ["It is 4.", "4.0"]),
        (True, ["untrue"], ["True."]),
    ],
)
def test_contains_takes_no_piece_of_a_word_or_a_number(answer, inside, outside):
    assert [text for text in inside + outside if contains_answer(text, answer)] == outside


@pytest.mark.parametrize(
    ("fn", "answers", "more", "advice"),
    [
        ("contains", ["A", "B"], {}, '"choice"'),
        ("contains", [7, 23], {}, '"numeric"'),
        ("exact", ["3", r"\frac{1}{2}"], {}, '"math"'),
        ("exact", ["She has 3 and buys 4 more.\n#### 7"], {}, '"numeric"'),
        ("exact", ["word " * 50], {}, '"judge"'),
        ("exact", [0, 2], {"choices": CITIES}, '"choice"'),
        ("numeric", ["0", "2"], {"endings": CITIES}, 'args.choices = "endings"'),
        ("choice", [1, 2, 3] * 7, {"choices": CITIES}, "index_from_1"),
        ("choice", [1, 2, 2, 1, 1], {"choices": ["1", "2", "3"]}, '"text"'),
        ("choice", [0, 1, 2] * 7, {"choices": CITIES}, None),
        ("numeric", [1, 2], {"choices": ["1", "2", "3"]}, None),
        *((fn, [SQUAD], {}, 'taskset.answer = "{{ answer.text }}"') for fn in ("exact", "contains")),
        ("exact", ['{"text": "x"}'], {}, "{{ (answer | parse).text }}"),
        ("exact", ['["Rome"]'], {}, 'taskset.answer = "{{ answer | parse }}"'),
        ("contains", ["['Paris','paris city']"], {}, 'taskset.answer = "{{ answer | parse }}"'),
        ("exact", ["[1, 2]", ["Rome"]], {}, None),
        ("choice", [0, 2], {"endings": CITIES}, 'args.choices = "endings"'),
        ("choice", ["A", "B"], {"endings": CITIES}, None),
        ("choice", ["O", "A", "AB"], {"choices": ["O", "A", "B", "AB"]}, 'args.answer_is = "text"'),
        ("choice", ["A", "C", "D"], {"choices": ["O", "A", "B", "AB"]}, None),
        ("numeric", [1, 2], {"tags": CITIES}, None),
        ("exact", ["A", "7"], {}, None),
        ("contains", ["Paris", "1789"], {}, None),
    ],
)
def test_a_reward_that_does_not_suit_the_answers_is_noticed(fn, answers, more, advice):
    warnings = unsuitable_rewards([WireTaskData(answer=answer, **more) for answer in answers], scoring(fn))
    assert [advice in warning for warning in warnings] == ([True] if advice else [])


def test_regex_notices_a_table():
    [warning] = unsuitable_rewards([WireTaskData(answers=SQUAD)], scoring("regex", pattern="x", field="answers"))
    assert 'taskset.answer = "{{ answers.text }}" with args.field = "answer"' in warning


@pytest.mark.parametrize(
    ("column", "count", "is_noticed"), [("label", 20, True), ("label", 19, False), ("n", 20, False)]
)
def test_class_numbers_are_noticed(column, count, is_noticed):
    sample = [WireTaskData(**{column: index % 2}) for index in range(count)]
    warnings = unsuitable_rewards(sample, scoring("exact", field=column))
    assert ["{{ ['no', 'yes'][label] }}" in warning for warning in warnings] == [True] * is_noticed


def read_in_every_way(text):
    return [
        without_thinking(text),
        given_number(text),
        given_expression(text),
        chosen_options(text, read_options(CITIES)),
        contains_answer(text, "1"),
    ]


PIECES = [
    *"{}()$*^-,./ \n1A=",
    r"\boxed{",
    r"\frac",
    r"\text{",
    "#### ",
    "answer is ",
    "<answer>",
    "</think>",
    " or ",
    "m2",
]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_text_is_read_or_refused(text):
    _, number, expression, chosen, _ = read_in_every_way(text)
    assert number is None or number.is_finite()
    assert expression is None or expression.strip()
    assert len(chosen) <= 1
    for read in (expected_number, expected_expression):
        try:
            assert read(text) is not None
        except ValueError as error:
            assert repr(text.strip()[:60]) in str(error)


@pytest.mark.parametrize(
    "piece",
    [
        *PIECES,
        "1,",
        "1 ",
        "(1,",
        "A) x\n",
        "\\[",
        r"\boxed{1} ",
        "answer: 1 ",
        "a",
        *("```\n</think>\n", "```a\n<think></think>", "'<think>'", " 111", "A. Lyon ", "is (A). ", "Wait. "),
    ],
)
def test_a_hostile_reply_is_read_quickly(piece):
    started = time.process_time()
    read_in_every_way("The answer is " + piece * (100_000 // len(piece)) + "1")
    assert time.process_time() - started < 2
