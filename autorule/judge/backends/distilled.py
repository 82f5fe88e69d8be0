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
from autorule.judge.backends.workers import Workers, tokenised_ahead
from autorule.judge.judging import RuleJudge
from autorule.judge.student import Student
from autorule.judge.verdicts import Cell, Verdicts
from autorule.rules import Rule

_CHARACTERS_A_TOKEN = 16  # More than any text averages. The rest is not even tokenised.


@dataclass(frozen=True)
class Reading:
    """The part of one conversation that the encoder gets."""

    ids: list[int]
    reply_start: int
    is_prompt_cut: bool
    is_reply_cut: bool

    def __len__(self) -> int:
        return len(self.ids)


class Reader:
    """Keeps the end of the prompt, and the start and end of a long reply."""

    def __init__(self, tokenizer: Any, student: Student) -> None:
        self._encoder, self._student = ChatEncoder(tokenizer), student
        # One pair shows the marks around any, so texts can be tokenised apart, each only once.
        pair = tokenizer("a", "b")
        parts, ids = pair.sequence_ids(), pair["input_ids"]
        asked, said = ([at for at, part in enumerate(parts) if part == n] for n in (0, 1))
        self._marks = ids[: asked[0]], ids[asked[-1] + 1 : said[0]], ids[said[-1] + 1 :]
        self._types, self._padding = pair.get("token_type_ids"), tokenizer.pad_token_id
        # How many of the marks before the reply have its type.
        self._early = said[0] - self._types.index(self._types[said[0]]) if self._types else 0

    def read(self, responses: Sequence[Response]) -> list[Reading]:
        prompt_tokens, reply_tokens = self._student.prompt_tokens, self._student.reply_tokens
        prompts = ["\n".join(message["content"] for message in r.context) for r in responses]
        tails = [_last(each, prompt_tokens * _CHARACTERS_A_TOKEN) for each in prompts]
        replies = [_ends(each.text, reply_tokens * _CHARACTERS_A_TOKEN) for each in responses]
        tokens = self._tokens([*dict.fromkeys(tails + replies)])
        opening, between, closing = self._marks
        readings = []
        for response, prompt, tail, reply in zip(responses, prompts, tails, replies, strict=True):
            asked, said = tokens[tail] if tail else [], tokens[reply]
            before = opening + _last(asked, prompt_tokens) + between
            start, end = cut_middle(said, reply_tokens)
            readings.append(
                Reading(
                    ids := before + start + end + closing,
                    reply_start=len(before) if said else len(ids) - 1,
                    is_prompt_cut=tail != prompt or len(asked) > prompt_tokens,
                    is_reply_cut=reply != response.text or len(said) > reply_tokens,
                )
            )
        return readings

    def _tokens(self, texts: list[str]) -> dict[str, list[int]]:
        """Without offsets or masks, which take as long as the tokens do."""
        backend = self._encoder.tokenizer.backend_tokenizer
        safe = [self._encoder.defuse(text) or " " for text in texts]
        found = backend.encode_batch_fast(safe, add_special_tokens=False)
        return {text: each.ids for text, each in zip(texts, found, strict=True)}

    def pooled(self, model: Any, readings: Sequence[Reading]) -> torch.Tensor:
        """The mean of the model's outputs over each reply."""
        # A CPU's batches are so small that each call to numpy or torch counts.
        columns = np.zeros((4, len(readings), max(map(len, readings))), np.int64)
        ids, mask, types, in_reply = columns
        ids[:], types[:] = self._padding, self._types[0] if self._types else 0
        for row, each in enumerate(readings):
            end = len(each.ids)
            ids[row, :end], mask[row, :end], in_reply[row, each.reply_start : end] = each.ids, 1, 1
            if self._types:
                types[row, each.reply_start - self._early : end] = self._types[-1]
        tokens, attended, typed, pooled = torch.from_numpy(columns).to(model.device).unbind()
        more = {"token_type_ids": typed} if self._types else {}
        outputs = model(input_ids=tokens, attention_mask=attended, **more).logits.float()
        return (outputs * pooled[..., None]).sum(1) / pooled.sum(1, keepdim=True)


def _ends(text: str, limit: int) -> str:
    return CUT_MARK.join(cut_middle(text, limit)) if len(text) > limit else text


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
        self._device = hardware.device

    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts:
        texts = [head.text for head in self._student.heads]
        logits, is_cut = self._student.overlap_terms(responses), np.zeros(len(responses), bool)
        for part, readings in tokenised_ahead(self._reader.read, responses, self._device):
            logits[part] += self._logits(readings)
            is_cut[part] = [each.is_reply_cut or each.is_prompt_cut for each in readings]
        found, shortened = expit(logits).tolist(), is_cut.tolist()
        rows: list[dict[str, Cell]] = [dict(zip(texts, row, strict=True)) for row in found]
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
        return is_short or not self._reader.read([response])[0].is_reply_cut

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
