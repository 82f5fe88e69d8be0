from fractions import Fraction

import pytest
from conftest import read_rows, sets, write_rows
from hypothesis import given
from hypothesis import strategies as st

from autorule import Reward, Rule, RuleSet

TIMES = "\u00d7"


@pytest.fixture(scope="module")
def note(tmp_path_factory):
    """What the rule says against a reply; None if it passes."""
    file = tmp_path_factory.mktemp("calculator") / "rules.yaml"
    rule = Rule(id="sums", text="The sums are right.", check={"correct_calculations": True})
    RuleSet(name="sums", rules=[rule]).save(file)
    reward = Reward.from_config(overrides={"rules": str(file)})

    def check(reply):
        (row,) = reward.score(["Hi"], [reply])
        assert row["score"] == ("notes" not in row)
        return row.get("notes", {}).get("sums")

    return check


@pytest.mark.parametrize(
    ("claim", "right", "wrong"),
    [
        ("So 17 + 25 = {}.", "42", "43"),
        ("10-3={}", "7", "8"),
        ("3 - 10 = {}", "-7", "7"),
        ("2 + 3 * 4 = {}", "14", "20"),
        ("2(3 + 4) = {}", "14", "10"),
        ("-2^2 = {}", "-4", "4"),
        (f"1,250 {TIMES} 12 = {{}}", "15,000", "15,500"),
        ("144 ÷ 12 = {}", "12", "14"),
        ("0.1 + 0.2 = {}", "0.3", "0.4"),
        ("- Total: $19.99 x 3 = **${}**", "59.97", "59.99"),
        ("15% of 240 is {}.", "36", "38"),
        ("12 times 12 equals {}", "144", "142"),
        ("18 / 24 = {}", "75%", "70%"),
        ("(18 / 24) * 100 = {}", "75%", "70%"),
        ("5 apples + 3 apples = {} apples in all.", "8", "9"),
        ("$20/hour * 8 hours = ${}", "160", "180"),
        ("2 hours + 30 minutes = {}", "150 minutes", "140 minutes"),
        ("$1.5 million * 4 = ${}", "6 million", "7 million"),
        ("1 / 3 = {}", "0.33", "0.34"),
        ("10 / 4 = {}", "2.5", "2.4"),
        ("1 1/2 + 2 = {}", "3.5", "7.5"),
        ("1/2 + 1/3 = {}", "0.833333", "2/5"),
        ("(4 + 6) * 3 = 10 * 3 = {}", "30", "31"),
        ("4 * 3 + 1 = 12 + {}", "1", "2"),
        ("x = 6 * 7\n  = {}", "42", "48"),
        (r"\[ \frac{{3}}{{4}} \times 1{{,}}000 = \boxed{{{}}} \]", "750", "700"),
        (r"We get $2^{{10}} \div 4 = {}$.", "256", "255"),
        ("{} = 7 * 8", "56", "54"),
        ("5 km = {} m", "5,000", "500"),
        ("3 feet = {} inches", "36", "35"),
        ("It is 10 miles ({} km) away.", "16.09", "17"),
        ("Heat it to 212°F ({}°C).", "100", "150"),
        ("-40 degrees Celsius is {} degrees Fahrenheit.", "-40", "-4"),
        ("36 km/h = {} m/s", "10", "12"),
        ("Use a 9-inch ({} cm) tin.", "22.86", "32"),
        ("18 months = {} years", "1.5", "1.8"),
        ("She needs 12 - 10 = {} more rolls for 3 gifts.", "2", "3"),
        ("1/2 gallon = {} quarts", "2", "3"),
    ],
)
def test_a_wrong_claim_is_named_with_the_right_value(note, claim, right, wrong):
    assert note(claim.format(right)) is None
    stated, _, correction = note(claim.format(wrong)).partition(" is wrong: ")
    assert wrong in stated
    assert right in correction


@pytest.mark.parametrize(
    "reply",
    [
        "There is nothing to work out here.",
        "2x + 3 = 7, and x + 2 + 3 = 9, so y - 1 = 4.",
        "2m + 3 = 7, and the root of -7h + 9h + 12 = 0 is h = -6.",
        "7h - 9h = 12 - 9h",
        "That it is 0 implies x^2 = -6.",
        "f(2 + 3) = 10 and sqrt(9 + 16) = 5 and log 10 + 1 = 2",
        "5! / 2 = 60, and 3 + 4 squared = 19",
        "2 * 3 = 2x",
        "```python\nassert 1 + 1 == 3\nx = 2 + 2 = 5\n```\nAlso `2 + 2 = 5`.",
        "Released 2020-01-05 = 3 years ago, and 12/25/2020 = 1 holiday.",
        "Version 1.2.3 + 1 = 1.2.4",
        "Scores of 1-3 = 10 points. Bake 10-15 minutes (2 hours for a large one).",
        "9:30 + 45 = 10:15",
        "7 / 2 = 3 remainder 1. In binary, 1 + 1 = 10. 5 + 4 = 2 (mod 7).",
        "It is false that 2 + 2 = 5.",
        "1 = poor, 5 = good, 10% = 20 people and 1/4 = 25 people.",
        "A 4 x 6 print is $2.",
        "150 / 60 = 2 hours and 30 minutes. He is 5 feet 10 inches (178 cm).",
        "Use 1 cup (120 g), 1 lb (500 g) or 1 cup (4 oz), at 350°F (180°C), for 5 days (40 hours).",
        "1 GB = 1024 MB, or 1 GB = 1000 MB. 1 gallon = 4.546 litres.",
        "3 months = 12 weeks, 2 years = 730 days and 150 lb = 68.2 kg. Run 26 miles (42.2 km).",
        "5 + 4 = 2 more than 7. Half of 10 miles (8 km) is left.",
        "10 °C + 5 °C = 59 °F",
        "2 m" + "²" * 3000 + " = 3 ft",
        "$80 + 10% = $88",
        "2 / 3 = 0.67, and 1 / 8 = 0.12 or 1 / 8 = 0.13",
        "2 + 3 = 5 * 2 = 10",
        "10 / 3 * 2 = 3.33 * 2 = 6.67",
        "2 / 3 = 0.666... and 52 * 67 ≈ 3,500",
        "1 / 0 = 0",
        "9^9^9^9 = 1 and 2^99999999999 = 4 and (10^1000)^1000 = 1",
        "(" * 5000 + "1 + 1" + ")" * 5000 + " = 3",
        "9" * 10_000 + " + 1 = 3",
    ],
    ids=lambda reply: reply[:30],
)
def test_what_is_right_or_unsure_passes(note, reply):
    assert note(reply) is None


def _joined(parts):
    (left, a), sign, (right, b) = parts
    return f"({left} {sign} {right})", {"+": a + b, "-": a - b, "*": a * b}[sign]


LEAVES = st.integers(0, 10**6).map(lambda n: (f"{n:,}", Fraction(n)))
TREES = st.recursive(
    LEAVES, lambda t: st.tuples(t, st.sampled_from("+-*"), t).map(_joined), max_leaves=5
)


@given(TREES, st.integers(1, 10**6))
def test_any_expression_is_worked_out_exactly(note, tree, divisor):
    text, value = tree
    thousandths = round(value * 1000 / divisor)

    def claim(n):
        return f"{text} / {divisor} = {'-' * (n < 0)}{abs(n) // 1000}.{abs(n) % 1000:03}"

    assert note(claim(thousandths)) is None
    assert note(claim(thousandths + 2))


PIECES = [
    *"0129+-*/^()=≈%$., x{}\n",
    " km",
    " °F",
    " of ",
    " is ",
    r"\frac",
    "1/2",
    " per ",
    "e9",
    "٣",
]


@given(st.lists(st.sampled_from(PIECES), max_size=40))
def test_no_text_breaks_it(note, pieces):
    assert note("".join(pieces) + " So.\n\nThen 2 + 2 = 5.").endswith("2 + 2 is 4.")


@pytest.mark.parametrize(
    "piece", ["1 = ", "1 km (", "\n", " ", "1,", "1 a ", "\\frac{", "```", "9^", "print ", "°", "é"]
)
def test_long_repetitive_replies_are_read_to_their_end(note, piece):
    assert note(piece * 5000 + "\nSo.\n2 + 2 = 5").endswith("2 + 2 is 4.")


def test_score_prints_the_note(autorule, entailment_model):
    file = write_rows("r.jsonl", [{"prompt": "6 by 7?", "response": "6 * 7 = 41"}])
    (row,) = autorule("score", "--rules=math", "--judge", entailment_model, "--input", file).rows
    assert row["notes"] == {"calculations-correct": '"6 * 7 = 41" is wrong: 6 * 7 is 42.'}
    assert row["verdicts"]["shows-calculation"] == 1


def test_the_math_pipeline_trains_on_checked_and_judged_rules(
    autorule, chat_model, entailment_model
):
    small = sets(
        dtype="float32", grpo__trainer__max_steps=1, grpo__trainer__max_completion_length=8
    )
    models = [
        "--policy",
        chat_model,
        "--judge",
        entailment_model,
        *sets(judge__startup_check=False),
    ]
    autorule("train", "--config=math.yaml", "--out=run", *models, *small)
    first = read_rows("run/grpo/metrics.jsonl")[0]
    assert first["rules/calculations-correct"] > 0
    assert "rules/explains-steps" in first
