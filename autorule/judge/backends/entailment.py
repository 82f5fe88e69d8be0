"""An entailment model as the judge: does the reply entail the rule?

It reads the reply alone, or after the user's last message for a rule with `reads_prompt`. For a
rule's `when`, it reads that message alone.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from autorule.core.chat import ChatEncoder
from autorule.core.config import JudgeConfig
from autorule.core.conversation import Response, last_user_message
from autorule.core.errors import UsageError
from autorule.core.hardware import Hardware
from autorule.core.models import Pretrained, context_length, load_for_inference
from autorule.core.resources import Template
from autorule.judge.backends.statements import Statement
from autorule.judge.backends.workers import Workers
from autorule.judge.verdicts import Verdicts
from autorule.rules import Rule

# From this length, a CPU in bf16 is faster with plain attention, one row at a time.
_LONG_TOKENS = 192
_MIN_WINDOW = 8
_REQUEST_TOKENS = 96
# In a longer text it misses single sentences, and sees faults that are not there.
_SEARCHED_TOKENS = 128
_SPARE_TOKENS = 8  # A window's edges can tokenize longer once they stand inside the frame.


def entailment_label(source: Pretrained) -> int:
    for key, name in source.config().id2label.items():
        if name.lower().startswith("entail"):
            return key
    raise UsageError(
        f"{source.name} is a classifier with no entailment label, so it cannot be the judge. "
        "Name an entailment model or a chat model."
    )


class EntailmentJudge:
    cache_name = "EntailmentJudge"

    def __init__(self, source: Pretrained, config: JudgeConfig, hardware: Hardware) -> None:
        self._entailment = entailment_label(source)
        against = [
            key for key, name in source.config().id2label.items() if "contra" in name.lower()
        ]
        self._decisive = [self._entailment, *against]
        self._config = config
        self._prompt, self._condition = Template("judge/entailment"), Template("judge/condition")
        self._encoder = ChatEncoder(source.tokenizer())
        self._model = load_for_inference(source.classifier, hardware)
        self._workers = Workers(self._model)
        self._is_cpu_bf16 = hardware.device == "cpu" and self._model.dtype == torch.bfloat16
        self._usual_attention = self._model.config._attn_implementation
        self._context = context_length(self._model.config, self._encoder.tokenizer)
        self._exchange = Template("judge/entailment_of_exchange")
        self._request_tokens = min(_REQUEST_TOKENS, self._context // 4)
        tokenize = self._encoder.tokenizer
        self._frame_size = cache(lambda rule: len(tokenize(*self._texts("", rule)).input_ids))

    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts:
        statements = list(map(Statement.asking, rules))
        if any(each.is_condition for each in statements):  # These are never mixed with rules.
            responses = [r.saying(last_user_message(r.prompt)) for r in responses]
        asked = [each for each in statements if not each.refusal]
        found = self._entailed(responses, asked) if asked else [([], False)] * len(responses)
        cells = []
        for probabilities, _ in found:
            answers = dict(zip(asked, probabilities, strict=True))
            cells.append([each.refusal or answers[each] for each in statements])
        return Verdicts(rules, cells, [is_cut for _, is_cut in found])

    def reads_whole(self, response: Response, rules: Sequence[Rule]) -> bool:
        """Its own windows would let one that speaks against a fault outvote one that shows it."""
        limit = self._config.max_tokens
        if any(rule.covers != "answer" or rule.is_fault for rule in rules):
            limit = min(limit, self._window_size(list(map(Statement.asking, rules))))
        if any(rule.covers != "answer" for rule in rules):
            limit = min(limit, _SEARCHED_TOKENS)
        text = self._encoder.defuse(response.text)
        return len(text.encode()) < limit or len(self._encoder.tokens(text)) <= limit

    def _window_size(self, rules: Sequence[Statement]) -> int:
        size = self._context - max(map(self._frame_size, rules)) - _SPARE_TOKENS
        size -= self._request_tokens * any(rule.reads_prompt for rule in rules)
        if size < _MIN_WINDOW:
            raise UsageError(
                f"The judge reads {self._context} tokens, and the longest rule leaves no room for "
                "a reply. Shorten that rule."
            )
        return size

    def _entailed(
        self, responses: Sequence[Response], rules: Sequence[Statement]
    ) -> list[tuple[list[float], bool]]:
        """For each reply: the probability of each rule, and whether the reply was cut."""
        encoder, size = self._encoder, self._window_size(rules)
        replies = [encoder.defuse(response.text) for response in responses]
        fitted = [encoder.fit(reply, self._config.max_tokens) for reply in replies]
        windows = [self._windows(reply, size) for reply in fitted]
        whole = [""] * len(responses)
        if any(rule.reads_prompt for rule in rules):
            whole = [encoder.defuse(last_user_message(each.context)) for each in responses]
        requests = [encoder.fit(each, self._request_tokens) for each in whole]
        pairs = [
            self._texts(text, rule, request)
            for texts, request in zip(windows, requests, strict=True)
            for text in texts
            for rule in rules
        ]
        found = self._probabilities(pairs).reshape(-1, len(rules), self._model.config.num_labels)
        ends = np.cumsum([len(texts) for texts in windows])
        entailed = np.array([self._combine(of_reply) for of_reply in np.split(found, ends[:-1])])
        met = np.where([rule.is_negated for rule in rules], 1 - entailed, entailed).tolist()
        given, read = zip(replies, whole, strict=True), zip(fitted, requests, strict=True)
        return [(row, a != b) for row, a, b in zip(met, given, read, strict=True)]

    def _windows(self, reply: str, size: int) -> list[str]:
        """They overlap by a quarter, so that no sentence is seen only in halves."""
        tokens = self._encoder.tokens(reply)
        if len(tokens) <= size:
            return [reply]
        starts = range(0, len(tokens) - size // 4, size - size // 4)
        decode = self._encoder.tokenizer.decode
        return [self._encoder.defuse(decode(tokens[start : start + size])) for start in starts]

    def _combine(self, found: np.ndarray) -> np.ndarray:
        """From windows x rules x labels. The window that says most, for or against, decides."""
        deciding = found[:, :, self._decisive].max(axis=2).argmax(axis=0)
        return found[deciding, np.arange(len(deciding)), self._entailment]

    def _texts(self, reply: str, rule: Statement, request: str = "") -> tuple[str, str]:
        if rule.is_condition:
            return self._condition.text(part="premise", text=reply), self._encoder.defuse(rule.text)
        concise = self._config.concise and not (rule.is_negated or rule.is_fault)
        premise, hypothesis = self._prompt.messages(
            reply=reply, rule=self._encoder.defuse(rule.text), concise=concise
        )
        said = premise["content"]
        return self._exchange.text(
            request=request, premise=said
        ) if rule.reads_prompt else said, hypothesis["content"]

    def _probabilities(self, pairs: list[tuple[str, str]]) -> np.ndarray:
        tokenizer = self._encoder.tokenizer
        columns = tokenizer(pairs, truncation="only_first", max_length=self._context)
        encoded = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        workers = self._workers.count(len(pairs))
        batches = self._batches([len(each["input_ids"]) for each in encoded], workers)
        inputs = [[encoded[index] for index in batch] for batch in batches]
        found = np.empty((len(pairs), self._model.config.num_labels))
        for batch, rows in zip(batches, self._workers.map(self._run, inputs, workers), strict=True):
            found[batch] = rows
        return found

    def _batches(self, lengths: list[int], workers: int) -> list[list[int]]:
        """Large batches go first, so that workers end together."""
        batches = [[index] for index, length in enumerate(lengths) if self._goes_alone(length)]
        rest = {index: n for index, n in enumerate(lengths) if not self._goes_alone(n)}
        batches += self._workers.deal(rest, self._config.batch_size, workers)
        return sorted(batches, key=lambda batch: -len(batch) * lengths[batch[0]])

    def _goes_alone(self, length: int) -> bool:
        return self._is_cpu_bf16 and length >= _LONG_TOKENS

    @torch.inference_mode()
    def _run(self, model: Any, rows: list[Any]) -> np.ndarray:
        """Over all labels: a reply that lacks a quality is neutral to it, and must not pass."""
        attention = (
            "eager" if self._goes_alone(len(rows[0]["input_ids"])) else self._usual_attention
        )
        if model.config._attn_implementation != attention:
            model.set_attn_implementation(attention)
        inputs = self._encoder.tokenizer.pad(rows, return_tensors="pt").to(model.device)
        return model(**inputs, use_cache=False).logits.float().softmax(-1).cpu().numpy()
