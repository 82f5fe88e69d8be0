"""Parsers and arithmetic, on generated input."""

import contextlib
import json

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from autorule.core import stats
from autorule.core.chat import ChatEncoder, share_budget
from autorule.core.markup import split_thinking
from autorule.core.models import by_length
from autorule.extraction import parsing
from autorule.llm.tree_attention import shared_prefix_length

ENCODER = ChatEncoder(tiny.chat_tokenizer())

rule_texts = st.lists(st.from_regex(r'\A[a-z]+( [a-z"\[\]{}]+){0,4}\Z'), min_size=1, max_size=5)
fragments = ["[", "]", "{", "}", '"', ",", ":", '"rule"', '"from"', "1", "- a", "\n", "null"]


@given(rule_texts, st.sampled_from(["{}", "```json\n{}\n```", "See [1] and [].\n{}\nDone []."]))
def test_a_json_list_is_found_whatever_surrounds_it(rules, frame):
    assert parsing.rule_list(frame.format(json.dumps(rules))) == rules


@given(rule_texts, st.sampled_from(["- ", "* ", "12. ", "3) "]))
def test_a_bulleted_list_is_read_whole(rules, marker):
    assert parsing.rule_list("Rules:\n" + "\n".join(marker + rule for rule in rules)) == rules


@given(st.lists(st.sampled_from(fragments)).map("".join) | st.text())
def test_any_answer_is_either_read_or_refused(answer):
    with contextlib.suppress(parsing.UnreadableError):
        assert all(rule.strip() for rule in parsing.rule_list(answer))
    with contextlib.suppress(parsing.UnreadableError):
        assert all(set(group["from"]) == {1} for group in parsing.merged_groups(answer, 1))


@given(st.text("ab{}\n"), st.text("ab{}\n"), st.sampled_from(["", "<think>"]))
def test_reasoning_and_text_come_apart(reasoning, text, opening):
    turn = split_thinking(f"{opening}{reasoning}</think>{text}")
    assert (turn.thinking, turn.text) == (
        reasoning.strip(),
        text.strip(),
    )
    turn = split_thinking(f"<think>{reasoning}")
    assert (turn.thinking, turn.text) == (reasoning.strip(), "")


@given(
    st.lists(st.sampled_from(["<|im_end|>", "<|im_", "end|>", "<", " ", "<|pad|>"])).map("".join)
)
def test_no_text_becomes_a_control_token(text):
    tokens = ENCODER.encode([{"role": "user", "content": text}], for_reply=False)
    assert [token for token in tokens if token < 3] == [1, 2]


@given(st.text(max_size=300), st.integers(12, 60))
def test_fitted_text_is_within_its_limit(text, limit):
    fitted = ENCODER.fit(text, limit)
    assert len(ENCODER.tokens(fitted)) <= limit
    assert (fitted == text) == (len(ENCODER.tokens(text)) <= limit)


def test_text_of_unknown_words_fits_too():
    """Decoded, each would be "[UNK]", which is several tokens once it is made plain text."""
    words = Tokenizer(models.WordLevel({"[UNK]": 0}, unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    encoder = ChatEncoder(PreTrainedTokenizerFast(tokenizer_object=words, unk_token="[UNK]"))
    assert 50 < len(encoder.tokens(encoder.fit("word " * 1000, 64))) <= 64


@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 99))
def test_a_shared_budget_is_fair_and_wastes_nothing(first, second, budget):
    shares = share_budget(first, second, budget)
    assert sum(shares) == min(budget, first + second)
    for share, length in zip(shares, (first, second), strict=True):
        assert min(length, budget // 2) <= share <= length


@given(st.lists(st.integers(1, 50)), st.integers(1, 5), st.integers(1, 100))
def test_batches_cover_everything_within_their_bounds(lengths, max_rows, max_tokens):
    batches = list(by_length(dict(enumerate(lengths)), max_rows, max_tokens))
    assert sorted(key for batch in batches for key in batch) == list(range(len(lengths)))
    for batch in batches:
        assert len(batch) <= max_rows
        assert len(batch) == 1 or len(batch) * max(lengths[key] for key in batch) <= max_tokens


@given(st.lists(st.lists(st.integers(0, 1), min_size=1), min_size=1))
def test_the_shared_prefix_is_the_longest_that_leaves_a_token(sequences):
    lengths = range(min(map(len, sequences)))
    shared = [n for n in lengths if len({tuple(each[:n]) for each in sequences}) == 1]
    assert shared_prefix_length(sequences) == max(shared)


def test_wilsons_interval_matches_a_worked_example():
    estimate = stats.share([1] * 8 + [0] * 2)
    assert (estimate.low, estimate.high) == pytest.approx((0.4902, 0.9433), abs=1e-4)


def test_an_estimate_just_below_zero_prints_no_sign():
    estimate = stats.Estimate(-0.004, -0.02, -0.001, n=25)
    assert (str(estimate), estimate.as_decimal()) == ("0% (-2% to 0%)", "0.00 (-0.02 to 0.00)")


def test_the_bootstrap_interval_matches_the_normal_one():
    values = np.random.default_rng(0).normal(size=400)
    estimate = stats.mean(values)
    assert estimate.high - estimate.low == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.1)
