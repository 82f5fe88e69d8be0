"""Properties of the reward's formula, on any verdicts."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import user
from hypothesis import given
from hypothesis import strategies as st

from autorule import Rule
from autorule.core.chat import Response
from autorule.judge import Verdicts
from autorule.reward.formula import Coefficients, Lengths, Rollouts, reward

REPLIES = 6
SHARES = st.floats(0, 1)
RAW = st.lists(st.floats(-1e6, 1e6), min_size=REPLIES, max_size=REPLIES).map(np.array)
TOKENS = st.lists(st.integers(1, 10_000), min_size=REPLIES, max_size=REPLIES)
EARLIER_SETTINGS = {
    "alpha": st.floats(-20, 100),
    "beta": st.floats(-20, 20),
    "max_missing": SHARES,
    "mean": st.floats(-5, 5),
    "std": st.floats(0.01, 10),
    "floor": st.none() | st.floats(-5, 5),
    "free_tokens": st.none() | st.integers(1, 300),
    "probabilities": st.booleans(),
}
SETTINGS = st.builds(
    Coefficients,
    **EARLIER_SETTINGS,
    credit_truncated=st.booleans(),
    favour_unmet=st.booleans(),
    relative_length=st.floats(0, 9),
    excess_length=st.floats(0, 10),
    charge_padding=st.booleans(),
    credit_repeats=st.booleans(),
    fluency=st.floats(0, 9),
    risk_seeking=st.floats(0, 10),
)


@st.composite
def verdicts(draw, kinds, cells):
    rules = [
        Rule(
            id=f"r{at}",
            text="True.",
            kind=kind,
            weight=draw(st.floats(0.01, 100)),
            pass_rate=draw(st.none() | SHARES),
        )
        for at, kind in enumerate(draw(kinds))
    ]
    return Verdicts(
        rules, [[draw(cells) for _ in rules] for _ in range(REPLIES)], [False] * REPLIES
    )


def rollouts(tokens, prompts="aaabbb", limit=5000, free=0):
    responses = [Response((user(each),), "") for each in prompts]
    return Rollouts.of(responses, tokens, Lengths(free, limit))._replace(fluency=-np.array(tokens))


KINDS = st.lists(st.sampled_from(["reward", "penalty", "veto"]), max_size=5)
ANY = verdicts(KINDS.map(lambda kinds: ["veto", *kinds]), SHARES | st.none() | st.just("down"))
PLAIN = verdicts(st.lists(st.just("reward"), min_size=1, max_size=9), SHARES | st.just("down"))


@given(ANY, st.none() | RAW, TOKENS, SETTINGS)
def test_a_vetoed_reply_never_outranks_one_without_a_veto(found, raw, tokens, settings):
    is_veto = [rule.kind == "veto" for rule in found.rules]
    vetoed = (found.passed[:, is_veto] == 1).any(axis=1)
    undecided = found.missing[:, is_veto].any(axis=1) & ~vetoed
    scores = reward(found, raw, rollouts(tokens), settings)
    alone = [  # As a server gets them.
        reward(found.row(at), raw if raw is None else raw[[at]], None, settings).reward[0]
        for at in range(REPLIES)
    ]
    for values in (scores.reward, scores.rule_mean, np.array(alone)):
        assert np.isnan(values[undecided]).all()
        assert not np.isnan(values[vetoed]).any()
        others = values[~vetoed & ~np.isnan(values)]
        assert values[vetoed].max(initial=-np.inf) < others.min(initial=np.inf)


@given(PLAIN, st.none() | RAW, TOKENS, st.builds(Coefficients, **EARLIER_SETTINGS))
def test_rules_without_the_new_keys_score_exactly_as_released(found, raw, tokens, c):
    met = found.probabilities if c.probabilities else found.passed
    missing = np.isnan(met)
    passed = np.where(
        missing, [np.nan if r.pass_rate is None else r.pass_rate for r in found.rules], met
    )
    weights = np.array([rule.weight for rule in found.rules]) * ~np.isnan(passed)
    scorable = (missing.mean(axis=1) <= c.max_missing) & ~missing.all(axis=1)
    mean = np.nansum(passed * weights, axis=1) / np.where(scorable, weights.sum(axis=1), np.nan)
    counted = mean if raw is None or c.floor is None else mean * (raw > c.floor)
    total = (0 if raw is None else (raw - c.mean) / c.std) + c.alpha * counted + c.beta
    if c.free_tokens:
        total -= np.maximum(0, np.array(tokens) / c.free_tokens - 1) / 2

    scores = reward(found, raw, rollouts(tokens), c)
    np.testing.assert_array_equal(scores.rule_mean, mean)
    np.testing.assert_array_equal(scores.reward, total)


def rewards(cells, tokens, raw=None, free=0, **settings):
    rules = [Rule(id="good", text="Good."), Rule(id="bad", text="Bad.", kind="penalty", weight=0.5)]
    plain = {"alpha": 1, "beta": 0, "max_missing": 0, "mean": 0, "std": 1, "floor": None}
    coefficients = Coefficients(**plain | settings, free_tokens=None)
    found = Verdicts(rules, cells, [False] * REPLIES)
    return reward(found, raw, rollouts(tokens, limit=100, free=free), coefficients).reward.tolist()


def test_length_counts_against_replies_to_the_same_prompt():
    found = rewards([[1, 0]] * 5 + [[0, 0]], [1, 2, 3, 40, 40, 10], relative_length=1)
    assert found == pytest.approx([4 / 3, 1, 4 / 5, 6 / 7, 6 / 7, 0])


def test_nothing_is_gained_below_the_free_length():
    found = rewards([[1, 0]] * 6, [1, 5, 10, 1, 10, 40], free=10, relative_length=1)
    assert found == pytest.approx([1, 1, 1, 4 / 3, 4 / 3, 2 / 3])


def test_excess_length_spares_the_words_that_meet_a_rule():
    rules = [Rule(id="answers", text="Answers."), Rule(id="thanks", text="Thanks.")]
    found = Verdicts(rules, [[1, 0], [1, 1], [1, 1]] * 2, [False] * REPLIES)
    settings = Coefficients(1, 0, 0, 0, 1, None, None, excess_length=2)

    def factors(tokens, free=0):
        scores = reward(found, None, rollouts(tokens, free=free), settings)
        return scores.reward / scores.rule_mean

    assert factors([90, 105, 105, 180, 210, 210]) == pytest.approx([1] * 6, abs=0.02)
    terse, wordy = factors([90, 102, 108, 180, 210, 210])[1:3]
    assert terse / wordy == pytest.approx(np.exp(2 * 0.06))
    assert factors([100, 1, 200, 100, 100, 100])[1:3] == pytest.approx(np.exp([0.16, -0.16]))
    assert factors([100, 1, 200, 100, 100, 100], free=101).tolist() == [1] * 6

    settings = replace(settings, charge_padding=True)
    padded = [100, 1, 200, 100, 100, 100]
    assert factors(padded, free=101)[1:3] == pytest.approx(np.exp([0, -0.16]))
    assert factors(padded, free=99)[1:3] == pytest.approx(np.exp([0.16, -0.16]))


@given(ANY, TOKENS, st.booleans())
def test_excess_length_leaves_no_reply_unscored(found, tokens, probabilities):
    plain = Coefficients(1, 0, 0.5, 0, 1, None, None, probabilities)
    without, with_it = (
        reward(found, None, rollouts(tokens), replace(plain, excess_length=n)) for n in (0, 10)
    )
    np.testing.assert_array_equal(np.isnan(without.reward), np.isnan(with_it.reward))


@pytest.mark.parametrize(("unit", "short"), [("characters", "a"), ("letters", "a . ")])
def test_length_can_count_in_text(unit, short):
    verdicts = Verdicts([Rule(id="good", text="Good.")], [[1]] * 2, [False] * 2)
    replies = Rollouts.of([Response((user("Hi"),), t) for t in (short, "ab1")], [5, 5], Lengths())
    settings = Coefficients(1, 0, 0, 0, 1, None, None, relative_length=1, length_in=unit)
    assert reward(verdicts, None, replies, settings).reward == pytest.approx([4 / 3, 4 / 5])


@pytest.mark.parametrize(
    ("text", "credit"),
    [
        ("Thanks. Sorry. Open Tools. SORRY!", 0),
        ("I'm sorry for the wait.\nI'm sure it works. I\u2019m sorry.", 0),
        ("\u8c22\u8c22\u3002\u8bf7\u7a0d\u7b49\u3002\u8c22\u8c22\u3002", 0),
        ("Open Tools. Open Settings.", 1),
        ("No. Nothing is lost.", 1),
        ("1. Open Tools.\n---\n1. Press Save.\n---", 1),
        ("", 1),
    ],
)
def test_a_reply_that_repeats_a_sentence_gets_no_credit(text, credit):
    verdicts = Verdicts([Rule(id="good", text="Good.")], [[1]], [False])
    replies = Rollouts.of([Response((user("Hi"),), text)], [5], Lengths())
    plain = Coefficients(1, 0, 0, 0, 1, None, None)
    assert reward(verdicts, None, replies, plain).reward == [1]
    assert reward(verdicts, None, replies, replace(plain, credit_repeats=False)).reward == [credit]


def test_the_rule_that_a_rollout_meets_least_counts_most():
    rules = [Rule(id="easy", text="Easy."), Rule(id="hard", text="Hard.")]
    found = Verdicts(rules, [[1, 0]] * 4 + [[1, 1], [0, 1]], [False] * REPLIES)
    settings = Coefficients(1, 0, 0, 0, 1, None, None, favour_unmet=True)
    easy, hard = 1 / 6 + 0.15, 4 / 6 + 0.15
    scores = reward(found, None, rollouts([9] * REPLIES), settings)
    assert scores.reward[3:] == pytest.approx([easy / (easy + hard), 1, hard / (easy + hard)])
    assert scores.rule_mean[3:].tolist() == [0.5, 1, 0.5]


def test_risk_seeking_sets_the_best_reply_apart_and_not_the_worst():
    raw = np.array([-9, 0, np.log(3), 5, 5, 5])
    found = rewards([[0, 0]] * REPLIES, [9] * REPLIES, raw, risk_seeking=1)
    worst, usual, best = found[:3]
    assert (best - usual) / (usual - worst) == pytest.approx(2, abs=0.001)
    assert found[3:] == [5, 5, 5]


@given(PLAIN, RAW, TOKENS, SETTINGS)
def test_risk_seeking_keeps_each_groups_order_mean_and_spread(found, raw, tokens, settings):
    plain, spaced = (
        reward(found, raw, rollouts(tokens), each).reward.reshape(2, -1)
        for each in (replace(settings, risk_seeking=0), settings)
    )
    np.testing.assert_array_equal(np.isnan(plain), np.isnan(spaced))
    for before, after in zip(plain, spaced, strict=True):
        before, after = before[~np.isnan(before)], after[~np.isnan(after)]
        if before.size:
            assert (np.diff(after[before.argsort()]) >= 0).all()
            same = pytest.approx([before.mean(), before.std()], abs=1e-3)
            assert [after.mean(), after.std()] == same


def test_what_withholds_credit_forgives_no_penalty():
    cells, tokens = [[1, 0], [1, 1]] * 3, [9, 9, 100, 100, 9, 9]
    raw = np.array([0, 0, 0, 0, -2, -2])
    found = rewards(cells, tokens, raw, floor=-1, credit_truncated=False)
    assert found == [1, 0.5, 0, -0.5, -2, -2.5]
