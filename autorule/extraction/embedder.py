"""Tell which rules mean alike: to show them to the teacher together, and to check its merges."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from scipy.cluster import hierarchy

from autorule.core.models import Pretrained

_RULES_A_PASS, _MAX_TOKENS = 64, 128


class Embedder:
    """A sentence encoder with mean pooling. It is small, so it always runs on the CPU."""

    def __init__(self, source: Pretrained) -> None:
        self._tokenizer, self._model = source.tokenizer(), source.encoder().eval()

    def batches(self, texts: Sequence[str], size: int) -> list[list[int]]:
        """Indices of the texts. Whole clusters are packed together, so that none is cut."""
        tree = hierarchy.to_tree(hierarchy.linkage(self.embed(texts), "ward"))
        batches: list[list[int]] = [[]]
        for cluster in _clusters(tree, size):
            if len(batches[-1]) + len(cluster) > size:
                batches.append([])
            batches[-1] += cluster
        return batches

    def similarities(self, text: str, others: Sequence[str]) -> np.ndarray:
        vectors = self.embed([text, *others])
        return vectors[1:] @ vectors[0]

    @torch.inference_mode()
    def embed(self, texts: Sequence[str]) -> np.ndarray:
        vectors = []
        for start in range(0, len(texts), _RULES_A_PASS):
            inputs = self._tokenizer(
                list(texts[start : start + _RULES_A_PASS]),
                padding=True,
                truncation=True,
                max_length=_MAX_TOKENS,
                return_tensors="pt",
            )
            states = self._model(**inputs).last_hidden_state
            vectors.append((states * inputs["attention_mask"][..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(vectors)).numpy()


def _clusters(tree: Any, size: int) -> Iterator[list[int]]:
    """The largest subtrees that fit, neighbours in turn."""
    waiting = [tree]
    while waiting:
        if (node := waiting.pop()).count <= size:
            yield node.pre_order()
        else:
            waiting += [node.right, node.left]
