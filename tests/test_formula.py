"""Properties of the reward's formula, on any verdicts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autorule import Reward, Rule
from autorule.core.config import RewardConfig
from autorule.judge import Verdicts
from autorule.reward.formula import Form, Scale, reward

REPLIES = 6
SHARES = st.floats(0, 1)
RAW = st.lists(st.floats(-1e6, 1e6), min_size=REPLIES, max_size=REPLIES).map(np.array)
FLAGS = st.lists(st.booleans(), min_size=REPLIES, max_size=REPLIES).map(np.array)
SIZES = st.lists(st.floats(0, 100), min_size=REPLIES, max_size=REPLIES).map(np.array)
FORMS = st.builds(Form, FLAGS, FLAGS, SIZES, SIZES)
SCALES = st.builds(Scale, st.floats(-5, 5), st.floats(0.01, 10), st.none() | st.floats(-5, 5))
PAPERS = {
    "alpha": st.floats(-20, 100),
    "beta": st.floats(-20, 20),
    "max_missing": SHARES,
    "probabilities": st.booleans(),
}
SETTINGS = st.builds(
    RewardConfig, **PAPERS, relative_length=st.floats(0, 9), free_length=st.floats(0, 3)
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


KINDS = st.lists(st.sampled_from(["reward", "penalty", "veto"]), max_size=5)
ANY = verdicts(KINDS.map(lambda kinds: ["veto", *kinds]), SHARES | st.none() | st.just("down"))
PLAIN = verdicts(st.lists(st.just("reward"), min_size=1, max_size=9), SHARES | st.just("down"))


@given(ANY, st.none() | RAW, FORMS, SCALES, SETTINGS)
def test_a_vetoed_reply_never_outranks_one_without_a_veto(found, raw, form, scale, settings):
    is_veto = [rule.kind == "veto" for rule in found.rules]
    vetoed = (found.passed[:, is_veto] == 1).any(axis=1)
    undecided = found.missing[:, is_veto].any(axis=1) & ~vetoed
    scores = reward(found, raw, form, scale, settings)
    for values in (scores.reward, scores.rule_mean):
        assert np.isnan(values[undecided]).all()
        assert not np.isnan(values[vetoed]).any()
        others = values[~vetoed & ~np.isnan(values)]
        assert values[vetoed].max(initial=-np.inf) < others.min(initial=np.inf)


@given(ANY, st.none() | RAW, FORMS, SCALES, SETTINGS)
def test_a_reward_is_a_function_of_one_reply(found, raw, form, scale, settings):
    def alone(at):
        own = Form(*(measure[[at]] for measure in form))
        return reward(
            found.row(at), raw if raw is None else raw[[at]], own, scale, settings
        ).reward[0]

    together = reward(found, raw, form, scale, settings).reward
    np.testing.assert_allclose([*map(alone, range(REPLIES))], together)


@given(PLAIN, st.none() | RAW, SIZES, SCALES, st.builds(RewardConfig, **PAPERS))
def test_with_no_other_key_it_is_the_papers_formula(found, raw, overrun, scale, c):
    met = found.probabilities if c.probabilities else found.passed
    missing = np.isnan(met)
    passed = np.where(
        missing, [np.nan if r.pass_rate is None else r.pass_rate for r in found.rules], met
    )
    weights = np.array([rule.weight for rule in found.rules]) * ~np.isnan(passed)
    scorable = (missing.mean(axis=1) <= c.max_missing) & ~missing.all(axis=1)
    mean = np.nansum(passed * weights, axis=1) / np.where(scorable, weights.sum(axis=1), np.nan)
    counted = mean if raw is None or scale.floor is None else mean * (raw > scale.floor)
    total = (0 if raw is None else (raw - scale.mean) / scale.std) + c.alpha * counted + c.beta
    total -= overrun / 2

    scores = reward(found, raw, Form(overrun=overrun), scale, c)
    np.testing.assert_array_equal(scores.rule_mean, mean)
    np.testing.assert_array_equal(scores.reward, total)


def rewards(cells, form, raw=None, floor=None, **settings):
    rules = [Rule(id="good", text="Good."), Rule(id="bad", text="Bad.", kind="penalty", weight=0.5)]
    found, plain = (
        Verdicts(rules, cells, [False] * REPLIES),
        RewardConfig(alpha=1, beta=0, **settings),
    )
    return reward(found, raw, form, Scale(floor=floor), plain).reward.tolist()


def test_length_counts_against_the_chosen_replies():
    form = Form(length=np.array([0.5, 1, 1.5, 3, 7, 0.1]))
    found = rewards([[1, 0]] * 5 + [[0, 0]], form, relative_length=1)
    assert found == pytest.approx([4 / 3, 1, 4 / 5, 1 / 2, 1 / 4, 0])


def test_nothing_is_gained_below_the_free_length():
    form = Form(length=np.array([0, 0.1, 1, 2, 4, 6]))
    found = rewards([[1, 0]] * 6, form, relative_length=1, free_length=2)
    assert found == pytest.approx([1, 1, 1, 1, 2 / 3, 1 / 2])


@pytest.mark.parametrize(
    ("text", "credit"),
    [
        ("Thanks. Sorry. Open Tools. SORRY!", 0),
        ("I'm sorry for the wait.\nI'm sure it works. I\u2019m sorry.", 0),
        ("\u8c22\u8c22\u3002\u8bf7\u7a0d\u7b49\u3002\u8c22\u8c22\u3002", 0),
        ("Open Tools. Open Settings.", 1),
        ("No. Nothing is lost.", 1),
        ("1. Open Tools.\n---\n1. Press Save.\n---", 1),
    ],
)
def test_a_reply_that_repeats_a_sentence_gets_no_credit(text, credit):
    rules, plain = [Rule(text="Short.", check={"max_words": 99})], {"reward.beta": 0}
    for settings, share in (({}, 1), ({"reward.credit_repeats": False}, credit)):
        assert Reward.from_rules(rules, overrides=plain | settings)(["Hi"], [text]) == [10 * share]


def test_what_withholds_credit_forgives_no_penalty():
    cells, form = [[1, 0], [1, 1]] * 3, Form(np.array([0, 0, 1, 1, 0, 0], bool))
    raw = np.array([0, 0, 0, 0, -2, -2])
    found = rewards(cells, form, raw, floor=-1)
    assert found == [1, 0.5, 0, -0.5, -2, -2.5]
