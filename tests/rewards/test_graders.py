"""The built-in graders. The examples are model-labelled."""

import random
from fractions import Fraction
from itertools import permutations

import pytest

from tapetum.rewards.builtin import BUILT_IN, box_iou, math, multiple_choice
from tapetum.rewards.graders.boxes import iou

EQUAL = [
    ("5√3", r"5\sqrt{3}"), ("√(x+1)", r"\sqrt{x+1}"), ("√12", r"2\sqrt{3}"), ("∛27", "3"),
    ("sqrt(2)/2", r"\frac{\sqrt2}{2}"), ("√3/2", r"\frac{\sqrt{3}}{2}"), ("2根号3", "2√3"), ("x²+1", "1+x^2"),
    ("10⁻³", "0.001"), ("2^10", "1024"), ("2**3", "8"), ("½", "0.5"), ("1½", "1.5"), ("1 3/4", "1.75"),
    ("-1 1/2", "-1.5"), (r"2\frac{1}{3}", "7/3"), ("1e-3", "0.001"), ("3×10⁵", "300000"), ("6÷4", "1.5"), ("−5", "-5"),
    ("１２．５", "12.5"), ("٣", "3"), ("2π", r"2\pi"), ("2pi", r"2\pi"), ("x≥2", r"x \geq 2"),
    ("(−∞, 3]", r"(-\infty,3]"), ("1,000", "1000"), ("1 000", "1000"), ("50%", "0.5"), ("50％", r"50\%"), ("48°", "48"),
    (r"48^\circ", "48°"), ("48 degrees", "48°"), ("5厘米", "5"), ("5 cm", "5厘米"), ("5cm²", "5"), ("5 см", "5"),
    (r"5\text{ cm}^2", "5 square centimeters"), ("5 m", "5"), ("5m", "5"), ("5", "5 m"), ("5m", "5 m"),
    ("12 apples", "12"), ("3个", "3"), (r"\$5", "5"), ("$5", "5 dollars"), ("60 km/h", "60"), ("25℃", "25"),
    ("5万", "50000"), ("2.5 million", "2500000"), ("5千克", "5"), (r"\frac{1}{2}\text{ m}", "0.5"),
    (r"4\pi cm^2", "4π"), ("2^3 cm", "8"), (r"\text{红色}", "红色"), ("Red", "red"), ("five", "5"), ("yx", "xy"),
    ("2ba", "2ab"), ("cab", "abc"), ("ABC", "ABC"), ("∠ABC", r"\angle ABC"), ("A, C", "AC"), ("b", "B"), ("(B)", "B"),
    ("3:30", "03:30"), ("3:30 pm", "15:30"), ("2:4", "1:2"), ("1:2", "1/2"), ("1:10", r"\frac{1}{10}"),
    ("2:4:6", "1:2:3"), ("2019–2020", "2019-2020"), ("3 to 5", "3-5"), ("x = 5", "5"), ("x=1 or x=2", "x=2, x=1"),
    ("2, 1", "1, 2"), ("(1, 2)", "(1,2)"), ("0.333333", "1/3"), ("3 - √2", r"-\sqrt{2}+3"), (r"\sin x", "sin(x)"),
    ("2 x + 1", "1+2x"), ("0", "0.0"), ("x-1", "-1+x"),
    (r"\begin{pmatrix}1\\2\end{pmatrix}", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}"), ("2θ", r"2\theta"),
    ("x^2", r"x \cdot x"),
]  # fmt: skip
DIFFERENT = [
    ("5", "5√3"), ("3√5", "3"), ("3√5", "5"), ("5²", "5"), ("5²", "52"), ("1½", "1"), ("1 3/4", "3/4"), ("2π", "2"),
    ("5x", "5"), ("5", "5m"), ("5 xy", "5"), ("4:40", "3:30"), ("0.1", "3:30"), ("3:30 am", "3:30 pm"),
    ("1:2:3", "1:3:2"), ("1:2:3", "1/6"), ("2:1", "1:2"), ("2019-2020", "2010-2011"), ("-1", "2019-2020"),
    ("10–20", "-10"), ("3-5 cm", "4-6 cm"), ("2024-01-02", "2024-02-01"), ("1/2/2024", "2/4/2024"), ("CAB", "ABC"),
    ("∠BAC", "∠ABC"), (r"\triangle ABC", r"\triangle ACB"), ("B, A, C", "A, B, C"), ("A-C-B", "A-B-C"), ("2BA", "2AB"),
    ("listen", "silent"), ("no", "on"), ("act", "cat"), ("红色", "蓝色"), ("上海", "海上"), ("5 cm", "5 m"),
    ("5 cm²", "5 cm"), ("5千克", "5克"), ("5 apples", "5 pears"), ("5万", "5"), ("5 million", "5"), ("5 or more", "5"),
    ("5以上", "5"), ("3 or 5", "5"), ("3 or 5", "3"), ("3, 5", "5"), ("not 5", "5"), ("at least 5", "5"),
    ("5 squared", "5"), ("x > 5", "5"), ("±5", "5"), ("−5", "5"), ("(2, 1)", "(1, 2)"), ("1e-7", "2e-7"),
    ("0.0000001", "0"), ("1e3", "1"), ("2 hours 30 minutes", "2"), ("2 hours 30 minutes", "30"), ("5 + foo(", "5"),
    ("3年2月", "3"), ("25°C", "25°F"), ("$5", "€5"), ("", "0"), ("5!", "5"),
]  # fmt: skip


@pytest.mark.parametrize("wrap", ["\\boxed{{{}}}", "<think>It is 77.</think><answer> {} </answer>", "{}"])
def test_math_in_a_box_a_tag_or_alone(wrap):
    assert [pair for pair in EQUAL if not math(wrap.format(pair[0]), pair[1])] == []
    assert [pair for pair in DIFFERENT if math(wrap.format(pair[0]), pair[1])] == []


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        ("There are 3 rows of 4, so there are 12 apples.", "12", "4"),
        ("The answer is 5√3. That uses 2 triangles.", r"5\sqrt{3}", "5"),
        ("So the side is 3√5 cm long.", r"3\sqrt{5}", "3"),
        (r"Thus $x = \frac{1}{2}$ holds.", "0.5", "2"),
        ("It ran in 2019-2020.", "2019-2020", "-1"),
        ("所以答案是１２。", "12", "1"),
        ("面积为12平方厘米", "12", "2"),
        ("<answer>The area is 12.</answer>", "12", "1"),
        (r"<answer>\boxed{7}</answer>", "<answer>7</answer>", "8"),
        (r"I tried \boxed{3}. <answer>4</answer>", "4", "3"),
        ("The answer is red.", "red", "der"),
        ("It costs $1,250.50 in all (see above).", "1250.5", "250.5"),
        ("We get 2 + 3 = 5", "5", "3"),
        ("2 + 3 = 5", "5", "3"),
        ("3 apples and 2 pears make 5 fruits.", "5", "3"),
        ("Final answer: **42**", "42", "4"),
    ],
)
def test_math_in_a_sentence(response, right, wrong):
    assert (math(response, right), math(response, wrong)) == (1, 0)


def spellings(value, root):
    """Of `value` times the square root of `root`."""
    top, bottom = value.numerator, value.denominator
    if root > 1:
        forms = [
            f"{top}√{root}/{bottom}",
            rf"\frac{{{top}\sqrt{{{root}}}}}{{{bottom}}}",
            f"{top}*sqrt({root})÷{bottom}",
        ]
    else:
        forms = [f"{top}/{bottom}", rf"\dfrac{{{top}}}{{{bottom}}}", f"{float(value)}", f"{float(value):e}"]
        if bottom > 1 and abs(top) > bottom:
            forms.append(f"{int(value)} {abs(top) % bottom}/{bottom}")
    wide = {code: code + 0xFEE0 for code in map(ord, "0123456789/.")}
    return [*forms, forms[0].translate(wide).replace("-", "−"), f"{forms[0]} cm", f"{forms[1]}厘米", f"${forms[1]}$."]


@pytest.mark.parametrize("seed", range(12))
def test_an_answer_equals_itself_in_each_spelling_and_never_its_neighbour(seed):
    rng = random.Random(seed)
    value, root = (
        Fraction(rng.choice([-1, 1]) * rng.randint(2, 999), rng.choice([1, 2, 4, 5, 8])),
        rng.choice([1, 1, 2, 3]),
    )
    neighbours = [(value + 1, root), (-value, root), (value * 10, root), (value, 5), (value, 1 if root > 1 else 7)]
    for spelling in spellings(value, root):
        response = rng.choice(["\\boxed{{{}}}", "<answer>{}</answer>"]).format(spelling)
        assert math(response, rng.choice(spellings(value, root))) == 1, response
        assert math(response, other := rng.choice(spellings(*rng.choice(neighbours)))) == 0, (response, other)


@pytest.mark.parametrize("name", BUILT_IN)
def test_any_text_gets_a_score(name):
    rng = random.Random(0)
    pieces = [
        *"0123456789 (){}[]$^_-+/:,.%√²½°万米\n",
        "\\boxed{",
        "\\frac",
        "<answer>",
        "</answer>",
        "answer is ",
        "A",
        "cm",
    ]
    truth = {"multiple_choice": "A", "box_iou": [0, 0, 1, 1], "json_fields": {"a": 1}}.get(name, "12")
    for _ in range(150):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 12)))
        assert 0 <= BUILT_IN[name](*[text, truth][: 1 if name == "format" else 2]) <= 1


STATEMENTS = [
    "The answer is {0}.", "Answer: ${0}$", "**Answer:** ({0})", "Final answer:\n{0}", "The correct option is {0}.",
    "I choose {0}.", "So the answer is option {0}, clearly.", "Option {0} is correct.", "\\boxed{{\\text{{({0})}}}}",
    "<answer>{0}. Vitamin {1}.</answer>", "答案是{0}。", "答案：（{0}）", "故选{0}。", "正确答案为 {0} 选项。",
    "所以{0}正确。", "The answer is {1}. No, wait: the answer is {0}.",
]  # fmt: skip
REMARKS = [
    "", " Option {} is too small.", " If the answer is {}, it fails.", " {} is not correct.",
    " Many would not choose {}.", "选项{}太小了。", "不能选{}。", " Answer {} is wrong.", "\n{}. looks similar",
]  # fmt: skip


def test_the_stated_choice_stands_whatever_is_discussed_after_it():
    rng = random.Random(0)
    for statement in STATEMENTS:
        for remark in REMARKS:
            chosen, other = rng.sample("ABCDE", 2)
            response = statement.format(chosen, other) + remark.format(other)
            assert (multiple_choice(response, chosen), multiple_choice(response, other)) == (1, 0), response


@pytest.mark.parametrize(
    "response", ["答案是A或B", "Answer: A, B", "A. red B. blue", "The answer is not A.", "Answer: A dog"]
)
def test_no_single_choice(response):
    assert multiple_choice(response, "A") == 0


def test_several_boxes():
    a, b = [0, 0, 10, 10], [20, 20, 30, 30]
    assert box_iou(f"<answer>{[b, a]}</answer>", [a, b]) == box_iou(f"One at {a}, one at {b}.", [b, a]) == 1
    assert box_iou(str(a), [a, b]) == box_iou(f'[{{"bbox_2d": {a}}}, {{"bbox_2d": {b}}}]', b) == 0.5
    assert box_iou(str([a, a]), [a, b]) == 0.5 and box_iou(f"Not {a} but {b}", b) == 1
    assert box_iou("[(0,0),(10,10)]", a) == box_iou("[[0, 0], [10, 10]]", a) == 1


@pytest.mark.parametrize("seed", range(10))
def test_boxes_are_matched_at_their_best(seed):
    rng = random.Random(seed)
    given, truth = ([[x := rng.randint(0, 9), 0, x + rng.randint(3, 9), 5] for _ in range(4)] for _ in range(2))
    best = max(sum(map(iou, order, truth)) for order in permutations(given))
    assert box_iou(str(given), truth) == pytest.approx(best / 4)
