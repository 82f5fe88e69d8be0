"""The paper's two data sets, with its filter and its split."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from autorule.chat import ChatEncoder
from autorule.data.layouts import Dropped, pair_of_conversations
from autorule.data.pairs import PreferencePair
from autorule.files import digest
from autorule.models import Pretrained

HUB_IDS = {
    "ultrafeedback": "HuggingFaceH4/ultrafeedback_binarized",
    "mt-bench": "lmsys/mt_bench_human_judgments",
}

_ULTRAFEEDBACK_TOKENS = 512
_MT_BENCH_PAIRS_PER_QUESTION = 8


def filter_ultrafeedback(
    pairs: Sequence[PreferencePair], tokenizer_name: str, dropped: Counter[str]
) -> list[PreferencePair]:
    """Short pairs without the "confidence" lines that some of its models append to replies."""
    encoder = ChatEncoder(Pretrained(tokenizer_name).tokenizer())
    kept = []
    for pair in pairs:
        if any(
            "confidence" in side[-1]["content"].lower() for side in (pair.chosen, pair.rejected)
        ):
            dropped['with "confidence" in a reply'] += 1
        elif any(len(encoder.tokens(text)) >= _ULTRAFEEDBACK_TOKENS for text in pair.texts):
            dropped[f"with {_ULTRAFEEDBACK_TOKENS} tokens or more in a message"] += 1
        else:
            kept.append(pair)
    return kept


def mt_bench_pair(row: dict[str, Any], where: str) -> PreferencePair:
    if row["winner"] not in ("model_a", "model_b"):
        raise Dropped("tied")
    # Both turns are stored even where the vote was on the first.
    a, b = (row[f"conversation_{side}"][: 2 * row["turn"]] for side in "ab")
    chosen, rejected = (a, b) if row["winner"] == "model_a" else (b, a)
    return pair_of_conversations(chosen, rejected, where)


def is_mt_bench_test(row: dict[str, Any]) -> bool:
    """Questions run from 81, ten to a category. The last five of each are for testing."""
    return (row["question_id"] - 81) % 10 >= 5


def cap_mt_bench(
    pairs: Sequence[PreferencePair], seed: int, dropped: Counter[str]
) -> list[PreferencePair]:
    by_question = defaultdict(list)
    for pair in sorted(pairs, key=lambda pair: digest([seed, pair.id])):
        by_question[digest(pair.prompt[0])].append(pair)
    kept = [pair for group in by_question.values() for pair in group[:_MT_BENCH_PAIRS_PER_QUESTION]]
    dropped[f"past {_MT_BENCH_PAIRS_PER_QUESTION} a question"] += len(pairs) - len(kept)
    return kept
