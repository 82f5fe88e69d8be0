"""A chat model in this process as the judge. It computes each conversation once."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from autorule.core.config import JudgeConfig
from autorule.core.conversation import Response
from autorule.core.models import by_length, context_length
from autorule.judge.backends.question import QuestionTokenizer, TokenizedQuestions, read_labels
from autorule.judge.backends.workers import tokenised_ahead
from autorule.judge.verdicts import Cell, Verdicts
from autorule.llm.decoding import fuse_when_busy
from autorule.llm.tree_attention import AttentionTree, cache_argument, supports_tree_attention
from autorule.rules import Rule

# Attention's cost grows with the square of a pass, so long rule lists take several.
_BRANCH_TOKENS = 1024
_COPIES = 32  # Of a conversation's cache, at once.
# A CPU gains nothing from larger batches, and pays for their padding.
_BATCH_TOKENS = {"cpu": 1024, "mps": 4096, "cuda": 16384}


class CausalJudge:
    cache_name = "CausalJudge"

    def __init__(self, model: Any, tokenizer: Any, config: JudgeConfig) -> None:
        self._model, self._config = model, config
        fuse_when_busy(model)
        context = context_length(model.config, tokenizer)
        self._tokenize = QuestionTokenizer(config, tokenizer, context, config.block_size or 1)

    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts:
        def tokenise(part: list[Response]) -> list[TokenizedQuestions]:
            return [self._tokenize(response, rules) for response in part]

        cells: list[list[Cell]] = [[] for _ in responses]
        shortened = [False] * len(responses)
        for rows, questions in tokenised_ahead(tokenise, responses, self._model.device.type):
            if supports_tree_attention(self._model):
                answered = self._packed(questions)
            else:
                answered = enumerate(map(self._from_copies, questions))
            for at, row in answered:
                cells[rows[at]], shortened[rows[at]] = row, questions[at].shortened
        return Verdicts(rules, cells, shortened)

    def reads_whole(self, response: Response, rules: Sequence[Rule]) -> bool:
        return self._tokenize.reads_whole(response, rules)

    def _packed(self, questions: list[TokenizedQuestions]) -> Iterator[tuple[int, list[Cell]]]:
        """One forward pass for a batch of responses, with all rules under a tree mask."""
        alike = defaultdict(list)  # One group, unless the layout puts the reply in the branches.
        for index, each in enumerate(questions):
            alike[tuple(map(tuple, each.branches))].append(index)
        for branches, indices in alike.items():
            width = min(sum(map(len, branches)), _BRANCH_TOKENS)
            sizes = {index: len(questions[index].prefix) + width for index in indices}
            limit = _BATCH_TOKENS[self._model.device.type]
            for batch in by_length(sizes, self._config.batch_size, limit):
                tree = AttentionTree(self._model, [questions[index].prefix for index in batch])
                rows: dict[int, list[Cell]] = {index: [] for index in batch}
                for chunk in _chunks(branches):
                    for index, logits in zip(batch, tree.extend(chunk), strict=True):
                        rows[index] += self._read(logits)
                    tree.prune()
                yield from rows.items()

    @torch.inference_mode()
    def _from_copies(self, questions: TokenizedQuestions) -> list[Cell]:
        """For architectures that a tree mask would mislead: a batch of rules copies the cache."""
        model, name = self._model, cache_argument(self._model)

        def forward(rows: Any, cache: Any, kept: Any = 1) -> Any:
            inputs = torch.as_tensor(rows, device=model.device)
            return model(inputs, use_cache=True, logits_to_keep=kept, **{name: cache})

        shared, cells = getattr(forward([questions.prefix], None), name), []
        for start in range(0, len(questions.branches), _COPIES):
            branches = questions.branches[start : start + _COPIES]
            ends = torch.tensor([len(each) - 1 for each in branches], device=model.device)
            # Padding comes after a branch's last token, which cannot see it.
            rows = pad_sequence(list(map(torch.tensor, branches)), batch_first=True)
            (cache := copy.deepcopy(shared)).reorder_cache(torch.zeros_like(ends))
            # Recurrent layers may resume from their state for one token only.
            if getattr(model, "_is_stateful", False):
                logits = None
                for at in range(rows.shape[1]):
                    step = forward(rows[:, at : at + 1], cache).logits[:, -1]
                    logits = step if logits is None else step.where((ends == at)[:, None], logits)
            else:
                kept, columns = ends.unique(return_inverse=True)
                logits = forward(rows, cache, kept).logits[range(len(branches)), columns]
            assert logits is not None
            cells += self._read(logits.float())
        return cells

    def _read(self, logits: torch.Tensor) -> list[Cell]:
        labels = self._tokenize.labels
        rows = logits.log_softmax(-1)[:, list(labels)].tolist()
        min_mass = self._config.min_label_mass
        return [read_labels(zip(labels.values(), row, strict=True), min_mass) for row in rows]


def _chunks(branches: Sequence[Sequence[int]]) -> Iterator[dict[int, Sequence[int]]]:
    chunk: dict[int, Sequence[int]] = {}
    for number, branch in enumerate(branches):
        if chunk and sum(map(len, chunk.values())) + len(branch) > _BRANCH_TOKENS:
            yield chunk
            chunk = {}
        chunk[number] = branch
    yield chunk
