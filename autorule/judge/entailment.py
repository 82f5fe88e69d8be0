"""An entailment model as the judge: does the reply entail the rule?

It reads the reply alone, so it cannot judge a rule about how the reply fits the question.
"""

from collections.abc import Sequence

import torch

from autorule import batching
from autorule.chat import ChatEncoder, Response
from autorule.config import JudgeConfig
from autorule.errors import UsageError
from autorule.hardware import Hardware
from autorule.judge.verdicts import Verdicts
from autorule.models import Pretrained, context_length, for_inference
from autorule.prompts import Prompt
from autorule.rules import Rule

_BATCH_TOKENS = 8192
_MIN_ROOM = 8


class EntailmentJudge:
    def __init__(self, source: Pretrained, config: JudgeConfig, hardware: Hardware) -> None:
        labels = source.config().id2label
        entailment = [key for key, name in labels.items() if name.lower().startswith("entail")]
        if not entailment:
            raise UsageError(
                f"{source.name} is a classifier with no entailment label, so it cannot be the "
                "judge. Name an entailment model or a chat model."
            )
        self._entailment = entailment[0]
        self._config = config
        self._prompt = Prompt("judge/entailment")
        self._encoder = ChatEncoder(source.tokenizer())
        self._model = for_inference(source.classifier(hardware.dtype), hardware)
        context = context_length(self._model.config, self._encoder.tokenizer)
        self._limit = min(config.max_tokens, context)

    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts:
        encoder = self._encoder
        frames = [encoder.tokenizer(*self._texts("", rule)).input_ids for rule in rules]
        # One token spare at each end, where the reply's edges may join the frame differently.
        room = self._limit - max(map(len, frames)) - 2
        if room < _MIN_ROOM:
            raise UsageError(
                f"The judge's limit of {self._limit} tokens leaves no room for a reply. "
                "Raise judge.max_tokens, or shorten the longest rule."
            )
        replies = [encoder.defuse(response.text) for response in responses]
        fitted = [encoder.fit(reply, room) for reply in replies]
        flat = self._probabilities([self._texts(reply, rule) for reply in fitted for rule in rules])
        cells = [flat[start : start + len(rules)] for start in range(0, len(flat), len(rules))]
        return Verdicts(rules, cells, [a != b for a, b in zip(replies, fitted, strict=True)])

    def _texts(self, reply: str, rule: Rule) -> tuple[str, str]:
        premise, hypothesis = self._prompt.messages(
            reply=reply, rule=self._encoder.defuse(rule.text), concise=self._config.concise
        )
        return premise["content"], hypothesis["content"]

    @torch.inference_mode()
    def _probabilities(self, pairs: list[tuple[str, str]]) -> list[float]:
        tokenizer = self._encoder.tokenizer
        encoded = [
            tokenizer(*pair, truncation="only_first", max_length=self._limit) for pair in pairs
        ]
        lengths = {index: len(each.input_ids) for index, each in enumerate(encoded)}
        found: dict[int, float] = {}
        for batch in batching.by_length(lengths, self._config.batch_size, _BATCH_TOKENS):
            inputs = tokenizer.pad([encoded[index] for index in batch], return_tensors="pt")
            logits = self._model(**inputs.to(self._model.device)).logits.float()
            # Over all labels: a reply that lacks a quality is neutral to it, and must not pass.
            found.update(zip(batch, logits.softmax(-1)[:, self._entailment].tolist(), strict=True))
        return [found[index] for index in range(len(pairs))]
