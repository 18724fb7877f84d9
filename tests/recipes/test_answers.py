"""The ways in which models write a final answer, against what a person reads there."""

import json
from fractions import Fraction
from itertools import cycle

import pytest

from agent_r1.flow.answers import final_number
from recipes.countdown.reward_fn import compute_score as countdown
from recipes.gsm8k.reward_fn import compute_score as gsm8k
from recipes.hotpotqa.reward_fn import compute_score as hotpotqa

ENDINGS = [
    "#### N (1 dozen = 12)",
    "#### N dollars, since 3 * 4 = 12",
    "#### N. That took 3 steps.",
    "#### N - she sold 9 eggs",
    "#### **N**",
    "#### x = N",
    "#### N = 3 * 4",
    "#### 3 * (4 + 1) = N (after 2 days)",
    "#### N\n#### Explanation\nIt took 3 steps.",
    "#### 1. Add\n3 + 4 = 7\n#### 2. Multiply\nThat makes N.",
    "#### Final Answer: N (for 2 days)",
    "### Final Answer\n\nN eggs in 7 days",
    "**Answer:** $N for 7 days",
    "**Final Answer**: N\n\nCheck: 3 + 4 = 7",
    "The answer is N, because 3 + 4 = 7.",
    "The final answer is $N$. I hope that these 3 steps help.",
    "The answer is 7. No, the answer is N.",
    "Answer: 3 + 4 = 7\nSo she has N.",
    "Answer: In 7 days she earns $N.",
    '{"answer": N, "confidence": 0.9}',
    "<answer>N</answer> in 3 steps",
    "<answer>In 7 days she earns N.</answer>",
    "She earns **$N** in 7 days.",
    "She has N eggs (in 3 boxes).",
    "The area is N m^2.",
    r"The area is $N \text{ cm}^{2}$.",
    r"\boxed{N \text{ (1 dozen = 12)}}",
    r"\boxed{\textbf{\text{\$N}}} for 7 days",
    r"\[ \boxed{N\,\mathrm{m}^2} \]",
    r"\boxed{N\%} of 200",
    r"\boxed{N^\circ}",
    r"\boxed{x \approx N}",
    r"\boxed{N}, so it goes in the \boxed{} with 2 braces",
    r"\fbox{N} after 2 days",
    "#### \\boxed{N}\n7 days",
]


def test_real_solutions_score_however_they_end(real_data):
    for line, ending in zip((real_data / "gsm8k/test.jsonl").read_text().splitlines(), cycle(ENDINGS)):
        work, _, label = json.loads(line)["answer"].partition("#### ")
        assert gsm8k("", work + ending.replace("N", label), label) == 1, work


def test_a_label_may_count_in_millions():
    assert [gsm8k("", "It is $4 million.", label) for label in (4, 4000, 4_000_000)] == [1, 0, 1]


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        *((ending.replace("N", "18"), "18") for ending in ENDINGS),
        (r"\boxed{1\,250}", "1250"),
        (r"\boxed{1,\!250}", "1250"),
        ("#### 1 250", "1250"),
        ("It is 1\u202f250.", "1250"),
        ("#### １８", "18"),
        ("#### –5", "-5"),
        (r"\boxed{-\dfrac{3}{4}}", "-3/4"),
        (r"\boxed{\frac12}", "1/2"),
        (r"\boxed{2\frac{1}{2}}", "5/2"),
        ("#### 2 1/2 hours", "5/2"),
        ("It takes 2½ hours.", "5/2"),
        (r"\boxed{1.2 \times 10^{3}}", "1200"),
        (r"That is $1.2 \times 10^{-3}$.", "0.0012"),
        ("The answer is 1.2e3", "1200"),
        ("#### $1.5 million", "1500000"),
        ("The answer is twenty-one.", "21"),
        ("#### two thousand three hundred and five", "2305"),
        ("It is a dozen (12).", "12"),
        ("#### 3/4 or 0.75", "3/4"),
        ("#### 18 or 20", None),
        ("It is 18 or 20.", None),
        ("#### 9 * 2", None),
        (r"\boxed{2^{10}}", None),
        (r"\boxed{\sqrt{18}}", None),
        (r"\boxed{\frac{18}{x}}", None),
    ],
)
def test_the_final_number(reply, value):
    number = final_number(reply)
    assert (None if number is None else Fraction(number)) == (value and Fraction(value))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (r"So \boxed{\text{St John's}}.", 1),
        ("Both are towns.\n**Final Answer:** St John's", 1),
        ("The answer is “St John’s”.", 1),
        (r"<answer>$\textbf{St John's}$</answer>", 1),
        ("<answer>Answer: St John's</answer>", 1),
        ("The answer is St John's or Paris.", 0),
        ("The answer is not St John's.", 0),
        ("Answer: St John's\n<answer>Paris</answer>", 0),
    ],
)
def test_a_name(reply, expected):
    assert hotpotqa("", reply, "St. John's")["score"] == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<answer>9 = (1+2)*3</answer>", 1),
        ("<answer>(1+2)*3 = 3*3 = 9</answer>", 1),
        ("<answer>**(1+2) \\* 3**</answer>", 1),
        ("<answer>\n```python\n(1+2)*3\n```\n</answer>", 1),
        (r"\boxed{3\bigl(1+2\bigr)}", 1),
        (r"\boxed{\mathbf{(1+2) \ast 3}}", 1),
        ("Add first.\n**Answer:** $(1+2) \\times 3$.", 1),
        ("<answer>9 = 1+2+3</answer>", 0.1),
        ("<answer>(1+2)*3 = 3+3 = 9</answer>", 0.1),
        ("<answer>9</answer>", 0.1),
        ("The answer is hard to find.", 0),
    ],
)
def test_an_equation(reply, expected):
    assert countdown("", reply, {"target": 9, "numbers": [1, 2, 3]}) == expected
