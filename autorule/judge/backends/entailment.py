"""An entailment model as the judge: does the reply entail the rule?

It reads the reply alone, so it cannot judge a rule about how the reply fits the question.
"""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np
import torch

from autorule.core.chat import ChatEncoder, Response
from autorule.core.config import JudgeConfig
from autorule.core.errors import UsageError
from autorule.core.hardware import Hardware
from autorule.core.models import Pretrained, by_length, context_length, load_for_inference
from autorule.core.prompts import Prompt
from autorule.judge.verdicts import Cell, Verdicts
from autorule.rules import Rule

# On a CPU, larger batches fall out of its caches and run slower.
_BATCH_TOKENS = {"cpu": 768, "mps": 8192, "cuda": 32768}
# From this length, a CPU in bf16 is faster with plain attention, one row at a time.
_LONG_TOKENS = 192
_MIN_WINDOW = 8
_SPARE_TOKENS = 8  # A window's edges can tokenize longer once they stand inside the frame.
Batch = TypeVar("Batch")
Result = TypeVar("Result")

_MIN_ROWS = 4  # For each worker. With fewer, cores would idle while the last row finishes.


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
        self._prompt = Prompt("judge/entailment")
        self._encoder = ChatEncoder(source.tokenizer())
        self._model = load_for_inference(source.classifier, hardware)
        self._workers = Workers(self._model)
        self._is_cpu_bf16 = hardware.device == "cpu" and self._model.dtype == torch.bfloat16
        self._usual_attention = self._model.config._attn_implementation
        self._context = context_length(self._model.config, self._encoder.tokenizer)

    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts:
        encoder = self._encoder
        frames = [encoder.tokenizer(*self._texts("", rule)).input_ids for rule in rules]
        size = self._context - max(map(len, frames)) - _SPARE_TOKENS
        if size < _MIN_WINDOW:
            raise UsageError(
                f"The judge reads {self._context} tokens, and the longest rule leaves no room for "
                "a reply. Shorten that rule."
            )
        replies = [encoder.defuse(response.text) for response in responses]
        fitted = [encoder.fit(reply, self._config.max_tokens) for reply in replies]
        windows = [self._windows(reply, size) for reply in fitted]
        pairs = [self._texts(text, rule) for texts in windows for text in texts for rule in rules]
        found = self._probabilities(pairs).reshape(-1, len(rules), self._model.config.num_labels)
        ends = np.cumsum([len(texts) for texts in windows])
        cells = [self._combine(of_reply) for of_reply in np.split(found, ends[:-1])]
        return Verdicts(rules, cells, [a != b for a, b in zip(replies, fitted, strict=True)])

    def _windows(self, reply: str, size: int) -> list[str]:
        """They overlap by a quarter, so that no sentence is seen only in halves."""
        tokens = self._encoder.tokens(reply)
        if len(tokens) <= size:
            return [reply]
        starts = range(0, len(tokens) - size // 4, size - size // 4)
        decode = self._encoder.tokenizer.decode
        return [self._encoder.defuse(decode(tokens[start : start + size])) for start in starts]

    def _combine(self, found: np.ndarray) -> list[Cell]:
        """From windows x rules x labels. The window that says most, for or against, decides."""
        deciding = found[:, :, self._decisive].max(axis=2).argmax(axis=0)
        return found[deciding, np.arange(len(deciding)), self._entailment].tolist()

    def _texts(self, reply: str, rule: Rule) -> tuple[str, str]:
        premise, hypothesis = self._prompt.messages(
            reply=reply, rule=self._encoder.defuse(rule.text), concise=self._config.concise
        )
        return premise["content"], hypothesis["content"]

    def _probabilities(self, pairs: list[tuple[str, str]]) -> np.ndarray:
        tokenizer = self._encoder.tokenizer
        encoded = [tokenizer(*p, truncation="only_first", max_length=self._context) for p in pairs]
        workers = self._workers.count(len(pairs))
        batches = self._batches([len(each.input_ids) for each in encoded], workers)
        inputs = [[encoded[index] for index in batch] for batch in batches]
        found = np.empty((len(pairs), self._model.config.num_labels))
        for batch, rows in zip(batches, self._workers.map(self._run, inputs, workers), strict=True):
            found[batch] = rows
        return found

    def _batches(self, lengths: list[int], workers: int) -> list[list[int]]:
        """Rows are dealt out like cards, and large batches go first, so workers end together."""
        batches = [[index] for index, length in enumerate(lengths) if self._goes_alone(length)]
        rest = sorted(
            ((index, n) for index, n in enumerate(lengths) if not self._goes_alone(n)),
            key=lambda row: row[1],
        )
        limit = _BATCH_TOKENS[self._model.device.type]
        for worker in range(workers):
            share = dict(rest[worker::workers])
            batches += by_length(share, self._config.batch_size, limit)
        return sorted(batches, key=lambda batch: -len(batch) * lengths[batch[0]])

    def _goes_alone(self, length: int) -> bool:
        return self._is_cpu_bf16 and length >= _LONG_TOKENS

    @torch.inference_mode()
    def _run(self, model: Any, rows: list[Any]) -> np.ndarray:
        """Over all labels: a reply that lacks a quality is neutral to it, and must not pass."""
        attention = "eager" if self._goes_alone(len(rows[0].input_ids)) else self._usual_attention
        if model.config._attn_implementation != attention:
            model.set_attn_implementation(attention)
        inputs = self._encoder.tokenizer.pad(rows, return_tensors="pt").to(model.device)
        return model(**inputs, use_cache=False).logits.float().softmax(-1).cpu().numpy()


class Workers:
    """A batch for each core: cores that split one operation wait for each other at its end."""

    def __init__(self, model: Any) -> None:
        self._models = [model]

    def count(self, rows: int) -> int:
        """How many should share this much work. Only OpenMP keeps a thread count per thread."""
        if self._models[0].device.type != "cpu" or not torch.backends.openmp.is_available():
            return 1
        cores = torch.get_num_threads()
        even_splits = (n for n in range(1, cores + 1) if cores % n == 0)
        return max((n for n in even_splits if n * _MIN_ROWS <= rows), default=1)

    def map(
        self, run: Callable[[Any, Batch], Result], batches: Sequence[Batch], count: int
    ) -> list[Result]:
        """`run` gets a model that no other thread is using."""
        if count == 1:
            return [run(self._models[0], batch) for batch in batches]
        while len(self._models) < count:
            self._models.append(_sharing_weights(self._models[0]))
        idle: SimpleQueue[Any] = SimpleQueue()
        for model in self._models:
            idle.put(model)

        def run_on_idle_model(batch: Batch) -> Result:
            model = idle.get()
            try:
                return run(model, batch)
            finally:
                idle.put(model)

        cores = torch.get_num_threads()
        try:
            with ThreadPoolExecutor(
                count, "judge", torch.set_num_threads, (cores // count,)
            ) as pool:
                return list(pool.map(run_on_idle_model, batches))
        finally:
            torch.set_num_threads(cores)  # Or threads started later would get a worker's share.


def _sharing_weights(model: Any) -> Any:
    """A copy, since some architectures rearrange themselves to suit each input's length."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
