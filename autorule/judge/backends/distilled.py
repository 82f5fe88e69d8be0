"""A distilled judge: an encoder reads a conversation once, and has a head for each rule.

It is a stock token classifier with a label for each rule. A rule's logit is the mean of its
label's logits over the reply's tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import expit

from autorule.core.chat import CUT_MARK, ChatEncoder, cut_middle
from autorule.core.config import JudgeConfig
from autorule.core.conversation import Response
from autorule.core.hardware import Hardware
from autorule.core.models import Pretrained, load_for_inference
from autorule.judge.backends.workers import Workers
from autorule.judge.judging import RuleJudge
from autorule.judge.student import Student
from autorule.judge.verdicts import Cell, Verdicts
from autorule.rules import Rule

_CHARACTERS_A_TOKEN = 16  # More than any text averages. The rest is not even tokenised.


@dataclass(frozen=True)
class Reading:
    """The part of one conversation that the encoder gets."""

    inputs: dict[str, list[int]]
    reply_start: int
    is_prompt_cut: bool
    is_reply_cut: bool

    def __len__(self) -> int:
        return len(self.inputs["input_ids"])


class Reader:
    """Keeps the end of the prompt, and the start and end of a long reply."""

    def __init__(self, tokenizer: Any, student: Student) -> None:
        self._encoder, self._student = ChatEncoder(tokenizer), student

    def read(self, response: Response) -> Reading:
        prompt_tokens, reply_tokens = self._student.prompt_tokens, self._student.reply_tokens
        prompt = "\n".join(message["content"] for message in response.context)
        tail, reply = _last(prompt, prompt_tokens * _CHARACTERS_A_TOKEN), response.text
        if len(reply) > (limit := reply_tokens * _CHARACTERS_A_TOKEN):
            reply = CUT_MARK.join(cut_middle(reply, limit))
        defuse = self._encoder.defuse
        whole = self._encoder.tokenizer(defuse(tail), defuse(reply) or " ", verbose=False)

        parts = whole.sequence_ids()
        marks, asked, said = (
            [at for at, part in enumerate(parts) if part == wanted] for wanted in (None, 0, 1)
        )
        start, end = cut_middle(said, reply_tokens)
        kept = sorted(marks + _last(asked, prompt_tokens) + start + end)
        return Reading(
            {name: [values[at] for at in kept] for name, values in whole.items()},
            reply_start=kept.index(said[0]) if said else len(kept) - 1,
            is_prompt_cut=tail != prompt or len(asked) > prompt_tokens,
            is_reply_cut=reply != response.text or len(said) > reply_tokens,
        )

    def pooled(self, model: Any, readings: Sequence[Reading]) -> torch.Tensor:
        """The mean of the model's outputs over each reply."""
        batch = self._encoder.tokenizer.pad(
            [each.inputs for each in readings], padding_side="right", return_tensors="pt"
        ).to(model.device)
        starts = torch.tensor([[each.reply_start] for each in readings], device=model.device)
        in_reply = batch["attention_mask"] * (batch["attention_mask"].cumsum(1) > starts)
        outputs = model(**batch).logits.float()
        return (outputs * in_reply[..., None]).sum(1) / in_reply.sum(1, keepdim=True)


def _last(items: Any, count: int) -> Any:
    return items[max(0, len(items) - count) :]


class DistilledJudge:
    cache_name = "DistilledJudge"

    def __init__(
        self,
        source: Pretrained,
        student: Student,
        config: JudgeConfig,
        hardware: Hardware,
        fallback: RuleJudge | None = None,
    ) -> None:
        self._student, self._config, self._fallback = student, config, fallback
        self._reader = Reader(source.tokenizer(), student)
        self._workers = Workers(load_for_inference(source.token_classifier, hardware))

    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts:
        readings = [self._reader.read(response) for response in responses]
        texts = [head.text for head in self._student.heads]
        found = expit(self._logits(readings) + self._student.overlap_terms(responses)).tolist()
        rows: list[dict[str, Cell]] = [dict(zip(texts, row, strict=True)) for row in found]
        shortened = [each.is_reply_cut or each.is_prompt_cut for each in readings]
        if self._fallback and (unknown := self._student.unknown(rules)):
            others = self._fallback.judge(responses, unknown)
            for row, cells in zip(rows, others.cells, strict=True):
                row.update(zip((rule.text for rule in unknown), cells, strict=True))
            shortened = [a or b for a, b in zip(shortened, others.shortened, strict=True)]
        not_learnt = "the distilled judge did not learn this rule"
        cells_by_rule = [[row.get(rule.text, not_learnt) for rule in rules] for row in rows]
        return Verdicts(rules, cells_by_rule, shortened)

    def reads_whole(self, response: Response, rules: Sequence[Rule]) -> bool:
        is_short = 2 * len(response.text.encode()) < self._student.reply_tokens
        return is_short or not self._reader.read(response).is_reply_cut

    def _logits(self, readings: Sequence[Reading]) -> np.ndarray:
        count = self._workers.count(len(readings))
        lengths = dict(enumerate(map(len, readings)))
        batches = self._workers.deal(lengths, self._config.batch_size, count)
        inputs = [[readings[index] for index in batch] for batch in batches]
        logits = np.empty((len(readings), len(self._student.heads)))
        for batch, rows in zip(batches, self._workers.map(self._run, inputs, count), strict=True):
            logits[batch] = rows
        return logits

    @torch.inference_mode()
    def _run(self, model: Any, readings: list[Reading]) -> np.ndarray:
        return self._reader.pooled(model, readings).cpu().numpy()
