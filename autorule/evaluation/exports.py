"""A policy's replies, as AlpacaEval's and FastChat's own tools take them."""

import time
from collections.abc import Sequence
from pathlib import Path

from autorule.evaluation.policies import Reply
from autorule.files import digest, safe_name, write_json, write_jsonl


def export(name: str, replies: Sequence[Reply], folder: Path) -> None:
    label = safe_name(name)
    turns: dict[int, list[str]] = {}
    for reply in replies:
        if reply.item.question_id is not None:
            turns.setdefault(reply.item.question_id, []).append(reply.response.text)
    if turns:
        answers = [
            {
                "question_id": number,
                "answer_id": digest([label, number, texts]),
                "model_id": label,
                "choices": [{"index": 0, "turns": texts}],
                "tstamp": time.time(),
            }
            for number, texts in turns.items()
        ]
        write_jsonl(folder / "model_answer" / f"{label}.jsonl", answers)
    else:
        outputs = [
            {"instruction": r.item.instruction, "output": r.response.text, "generator": label}
            for r in replies
        ]
        write_json(folder / "alpaca_eval" / f"{label}.json", outputs)
