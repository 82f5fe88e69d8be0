"""Score responses with a reward model, in this process or behind vLLM's `/classify`."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from autorule.core.chat import ChatEncoder, cut_middle, share_budget
from autorule.core.config import RewardModelConfig
from autorule.core.conversation import Message, Response
from autorule.core.errors import RequestError, UsageError, note_incomplete
from autorule.core.files import digest
from autorule.core.hardware import Hardware
from autorule.core.models import (
    Pretrained,
    by_length,
    context_length,
    is_classifier,
    load_for_inference,
)
from autorule.judge.cache import VerdictCache
from autorule.llm import Endpoint, dry_run
from autorule.llm.replies import MALFORMED

_BATCH_TOKENS = 16384

_NO_SYSTEM_PROMPT = re.compile("skywork-reward", re.IGNORECASE)  # By its card.

Reading = tuple[np.ndarray, list[bool]]  # Scores, and whether each response was cut to fit.


class RewardEncoder:
    """How a reward model sees a response, the same in training as in scoring.

    A chat model reads the conversation through its template. Any other, such as a cross-encoder,
    reads the prompt and the reply as a pair of texts.
    """

    def __init__(self, tokenizer: Any, model_config: Any, max_tokens: int) -> None:
        self.limit = min(max_tokens, context_length(model_config, tokenizer))
        self._encoder = ChatEncoder(tokenizer)
        self._takes_system = takes_system_prompt(tokenizer, model_config)

    def encode(self, response: Response) -> tuple[dict[str, list[int]], bool]:
        """The model's inputs, and whether they were shortened to fit."""
        encoder, tokenizer = self._encoder, self._encoder.tokenizer
        if tokenizer.chat_template:
            messages = (
                response.messages if self._takes_system else _without_system(response.messages)
            )
            tokens = encoder.encode(messages, for_reply=False)
            head, tail = cut_middle(tokens, self.limit)
            return {"input_ids": head + tail}, len(tokens) > self.limit
        prompt = encoder.defuse("\n\n".join(message["content"] for message in response.context))
        reply = encoder.defuse(response.answer.message["content"])
        lengths = len(encoder.tokens(prompt)), len(encoder.tokens(reply))
        budget = self.limit - tokenizer.num_special_tokens_to_add(pair=True)
        first, second = map(encoder.fit, (prompt, reply), share_budget(*lengths, budget))
        # As a batch of one, since a lone empty reply would be taken for no second text at all.
        inputs = tokenizer([first], [second], return_attention_mask=False)
        return {name: rows[0] for name, rows in inputs.items()}, sum(lengths) > budget


def takes_system_prompt(tokenizer: Any, model_config: Any) -> bool:
    """A model that is trained from another keeps the answer in its config."""
    is_named = _NO_SYSTEM_PROMPT.search(tokenizer.name_or_path)
    return getattr(model_config, "takes_system_prompt", not is_named)


def _without_system(messages: Sequence[Message]) -> list[Message]:
    """Its words open the next message, since a reply is judged by its instructions too."""
    kept: list[Message] = []
    waiting: list[str] = []
    for each in messages:
        waiting.append(each["content"])
        if each["role"] != "system":
            kept.append({"role": each["role"], "content": "\n\n".join(waiting)})
            waiting = []
    return kept


def collate(rows: Sequence[dict[str, list[int]]], pad_id: int) -> dict[str, torch.Tensor]:
    """Pad on the right, where padding cannot move a token's position."""
    rows = [{**row, "attention_mask": [1] * len(row["input_ids"])} for row in rows]
    return {
        name: pad_sequence(
            [torch.tensor(row[name]) for row in rows],
            batch_first=True,
            padding_value=pad_id if name == "input_ids" else 0,
        )
        for name in rows[0]
    }


def require_reward_model(source: Pretrained) -> None:
    """transformers would give a plain language model a random head, and score with it."""
    if adapter := source.adapter:
        has_head = adapter.get("task_type") == "SEQ_CLS"
    else:
        has_head = is_classifier(config := source.config()) and config.num_labels == 1
    if not has_head:
        raise _no_head(source)


def _no_head(source: Pretrained) -> UsageError:
    return UsageError(
        f"{source.name} has no trained head with a single score, so it is not a reward model. "
        "Name one that has, or train one from it with --set rm.base=MODEL."
    )


def _load(source: Pretrained, dtype: str) -> Any:
    """The config can promise a head that the weights do not hold."""
    require_reward_model(source)
    if source.adapter:
        return source.classifier(dtype, num_labels=1, ignore_mismatched_sizes=True)
    model, report = source.classifier(dtype, output_loading_info=True)
    if report["missing_keys"]:
        raise _no_head(source)
    return model


class _Scorer:
    def score(self, responses: Sequence[Response]) -> np.ndarray:
        return self.read(responses)[0]

    def read(self, responses: Sequence[Response]) -> Reading:
        raise NotImplementedError


class RewardModel(_Scorer):
    def __init__(self, source: Pretrained, config: RewardModelConfig, hardware: Hardware) -> None:
        self._model = load_for_inference(partial(_load, source), hardware)
        self._encoder = RewardEncoder(source.tokenizer(), self._model.config, config.max_tokens)
        self._pad_id = self._model.config.get_text_config().pad_token_id
        # Without a pad token the model cannot find where a padded row ends.
        self._batch_size = 1 if self._pad_id is None else config.batch_size
        self._device = hardware.torch_device
        self._resting_device = "cpu" if config.offload else self._device
        self._model.to(self._resting_device)

    def read(self, responses: Sequence[Response]) -> Reading:
        self._model.to(self._device)
        try:
            return self._score(responses)
        finally:
            self._model.to(self._resting_device)

    @torch.inference_mode()
    def _score(self, responses: Sequence[Response]) -> Reading:
        encoded = [self._encoder.encode(response) for response in responses]
        lengths = {index: len(row["input_ids"]) for index, (row, _) in enumerate(encoded)}
        scores = np.empty(len(responses))
        for batch in by_length(lengths, self._batch_size, _BATCH_TOKENS):
            inputs = collate([encoded[index][0] for index in batch], self._pad_id or 0)
            inputs = {name: tensor.to(self._model.device) for name, tensor in inputs.items()}
            scores[batch] = self._model(**inputs).logits[:, 0].float().cpu().numpy()
        return scores, [is_cut for _, is_cut in encoded]


class Unloaded(_Scorer):
    """A dry run's stand-in for a reward model in this process, which costs nothing."""

    def __init__(self, source: Pretrained) -> None:
        require_reward_model(source)

    def read(self, responses: Sequence[Response]) -> Reading:
        dry_run.note("A reward model in this process is free, and is not counted.")
        return np.arange(len(responses), dtype=float), [False] * len(responses)


class ServedRewardModel(_Scorer):
    """Sends token ids, so that the server sees just what the model would see in this process."""

    def __init__(
        self, source: Pretrained, config: RewardModelConfig, cache: VerdictCache | None
    ) -> None:
        require_reward_model(source)
        self._endpoint, self._cache = Endpoint(config, "reward_model"), cache
        self._fingerprint = digest([source.identity, config.url, self._endpoint.extra_body])
        limit = min(
            config.max_tokens, self._endpoint.card.get("max_model_len") or config.max_tokens
        )
        self._encoder = RewardEncoder(
            source.chat_tokenizer("served reward model"), source.config(), limit
        )

    def read(self, responses: Sequence[Response]) -> Reading:
        """NaN where the call failed."""
        encoded = list(map(self._encoder.encode, responses))
        inputs = [row["input_ids"] for row, _ in encoded]
        keys = [digest(tokens) + self._fingerprint for tokens in inputs]
        saved = self._cache.read(keys) if self._cache else {}
        known = {key: score for key, (score, _) in saved.items()}
        lacking = {key: each for key, each in zip(keys, inputs, strict=True) if key not in saved}
        asked = list(lacking)
        for at, score in self._ask(list(lacking.values())):
            note_incomplete([score])
            known[asked[at]] = np.nan if isinstance(score, str) else score
            if self._cache and np.isfinite(known[asked[at]]):
                self._cache.write({asked[at]: (known[asked[at]], False)})
        return np.array([known[key] for key in keys]), [is_cut for _, is_cut in encoded]

    def _ask(self, inputs: Sequence[list[int]]) -> Iterable[tuple[int, float | str]]:
        if not (inputs and dry_run.current()):
            return self._endpoint.each(self._one, inputs)
        meter = dry_run.Meter("reward model", True, self._endpoint.price)
        with dry_run.step(meter.role):
            meter.add(len(inputs), sum(map(len, inputs)), 0, 0)
        return enumerate(range(len(inputs)))

    def _one(self, tokens: list[int]) -> float | str:
        # By default a sigmoid is applied to the score.
        request = {"input": tokens, "use_activation": False, "add_special_tokens": False}
        try:
            (score,) = self._endpoint.post("/classify", request, tokens)["data"][0]["probs"]
            return float(score)
        except RequestError as error:
            return str(error)
        except MALFORMED:
            return np.nan
