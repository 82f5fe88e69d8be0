"""A chat model in this process as the judge."""

from collections.abc import Sequence

import torch

from autorule.chat import Response
from autorule.config import JudgeConfig
from autorule.hardware import Hardware
from autorule.judge.question import QuestionTokenizer, TokenizedQuestions, read_labels
from autorule.judge.verdicts import Cell, Verdicts
from autorule.llm.branches import BranchTree, supports_branches
from autorule.models import Pretrained, context_length, for_inference
from autorule.rules import Rule


class CausalJudge:
    def __init__(self, source: Pretrained, config: JudgeConfig, hardware: Hardware) -> None:
        tokenizer = source.chat_tokenizer("judge")
        self._config = config
        self._model = for_inference(source.causal_model(hardware.dtype), hardware)
        context = context_length(self._model.config, tokenizer)
        self._tokenize = QuestionTokenizer(config, tokenizer, context)

    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts:
        logits_of = self._packed if supports_branches(self._model) else self._one_at_a_time
        cells, shortened = [], []
        for response in responses:
            questions = self._tokenize(response, rules)
            cells.append(self._read(logits_of(questions)))
            shortened.append(questions.shortened)
        return Verdicts(rules, cells, shortened)

    def _packed(self, questions: TokenizedQuestions) -> torch.Tensor:
        """The conversation is computed once, with the rules as branches from it."""
        tree = BranchTree(self._model, questions.prefix)
        size, logits = self._config.batch_size, []
        for start in range(0, len(questions.branches), size):
            logits.append(tree.extend(dict(enumerate(questions.branches[start : start + size]))))
            tree.prune()
        return torch.cat(logits)

    @torch.inference_mode()
    def _one_at_a_time(self, questions: TokenizedQuestions) -> torch.Tensor:
        logits = []
        for branch in questions.branches:
            tokens = torch.tensor([questions.prefix + branch], device=self._model.device)
            output = self._model(input_ids=tokens, use_cache=False, logits_to_keep=1)
            logits.append(output.logits[0, -1].float())
        return torch.stack(logits)

    def _read(self, logits: torch.Tensor) -> list[Cell]:
        labels = self._tokenize.labels
        rows = logits.log_softmax(-1)[:, list(labels)].tolist()
        min_mass = self._config.min_label_mass
        return [read_labels(zip(labels.values(), row, strict=True), min_mass) for row in rows]
