"""The paper's two data sets, with its filter and its split."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from autorule.core.chat import ChatEncoder
from autorule.core.files import digest
from autorule.core.models import Pretrained
from autorule.data.pairs import Dropped, Example, PreferencePair, id_of, prompt_of
from autorule.data.scan import Scan

HUB_IDS = {
    "ultrafeedback": "HuggingFaceH4/ultrafeedback_binarized",
    "mt-bench": "lmsys/mt_bench_human_judgments",
}

_ULTRAFEEDBACK_TOKENS = 512
_MT_BENCH_PAIRS_PER_QUESTION = 8


def ultrafeedback_filter(
    convert: Callable[[Any, str], Example], tokenizer_name: str
) -> Callable[[Any, str], Example]:
    """Short pairs without the "confidence" lines that some of its models append to replies."""
    encoder = ChatEncoder(Pretrained(tokenizer_name).tokenizer())

    def filtered(row: Any, where: str) -> Example:
        if not isinstance(pair := convert(row, where), PreferencePair):
            return pair
        if "confidence" in f"{pair.chosen_response.text} {pair.rejected_response.text}".lower():
            raise Dropped('with "confidence" in a reply')
        if any(len(encoder.tokens(text)) >= _ULTRAFEEDBACK_TOKENS for text in pair.texts):
            raise Dropped(f"with {_ULTRAFEEDBACK_TOKENS} tokens or more in a message")
        return pair

    return filtered


def is_mt_bench_test(row: dict[str, Any]) -> bool:
    """Questions run from 81, ten to a category. The last five of each are for testing."""
    return (row["question_id"] - 81) % 10 >= 5


def cap_mt_bench(scan: Scan, seed: int, dropped: Counter[str]) -> None:
    question = {id_of(each): digest(prompt_of(each)[0]) for each in scan.stream(scan.entries)}
    seen: Counter[str] = Counter()
    kept = []
    for entry in sorted(scan.entries, key=lambda entry: digest([seed, entry.id])):
        seen[question[entry.id]] += 1
        if seen[question[entry.id]] <= _MT_BENCH_PAIRS_PER_QUESTION:
            kept.append(entry)
    dropped[f"past {_MT_BENCH_PAIRS_PER_QUESTION} a question"] += len(scan.entries) - len(kept)
    scan.entries = kept
