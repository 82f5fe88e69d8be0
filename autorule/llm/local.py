"""Generate with a transformers model in this process."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from transformers import LogitsProcessorList

from autorule.core.chat import ChatEncoder, thinking_switch
from autorule.core.conversation import THINK_CLOSE, THINK_OPEN, Message
from autorule.core.hardware import Hardware
from autorule.core.markup import ReplyFormat
from autorule.core.models import Pretrained, by_length, context_length, load_for_inference
from autorule.llm import continuous
from autorule.llm.decoding import compile_settings
from autorule.llm.generation import Generation, OnToken, Sampling
from autorule.llm.tree_attention import supports_tree_attention

_PADDED_BATCH_TOKENS = 131072  # Bounds a batch's key-value cache.

_Prompts = dict[int, list[int]]
_Outputs = Iterator[tuple[int, list[int]]]


def end_of_turn_ids(model: Any, tokenizer: Any) -> list[int]:
    configured = model.generation_config.eos_token_id
    ids = configured if isinstance(configured, list) else [configured]
    return sorted({*ids, tokenizer.eos_token_id} - {None})


class LocalModel:
    def __init__(self, source: Pretrained, hardware: Hardware, role: str, batch_size: int) -> None:
        self._encoder = ChatEncoder(source.chat_tokenizer(role))
        self._model = load_for_inference(source.causal_model, hardware)
        self._batch_size = batch_size
        self._context = context_length(self._model.config, self._encoder.tokenizer)
        self._stop_ids = end_of_turn_ids(self._model, self._encoder.tokenizer)
        self._format = ReplyFormat(self._encoder)
        self._markers = self._format.markers or (THINK_OPEN, THINK_CLOSE)
        self._end_of_thinking = self._encoder.tokens(f"\n{self._markers[1]}\n")
        self._is_continuous = hardware.device == "cpu" and supports_tree_attention(self._model)
        if self._is_continuous:
            self._model.set_attn_implementation(continuous.ATTENTION)

    def generate(
        self,
        conversations: Sequence[Sequence[Message]],
        sampling: Sampling,
        on_token: OnToken = lambda: None,
    ) -> Iterator[tuple[int, Generation]]:
        prompts = {}
        for index, messages in enumerate(conversations):
            tokens = self._encoder.tokens(self._prompt(messages, sampling))
            if len(tokens) < self._context:
                prompts[index] = tokens
            else:
                yield index, Generation(error="the prompt is longer than the model's context")
        if prompts:
            torch.manual_seed(sampling.seed)
            decode = self._decode_continuously if self._is_continuous else self._decode_padded
            for index, output in decode(prompts, sampling, on_token):
                yield index, self._read(prompts[index], output)

    def _prompt(self, messages: Sequence[Message], sampling: Sampling) -> str:
        given = json.loads(sampling.template_kwargs or "{}")
        render = partial(self._encoder.render, messages, for_reply=True, **given)
        if sampling.thinking is None:
            return render()
        on, off = (render(**thinking_switch(is_on)) for is_on in (True, False))
        if not sampling.thinking:
            return off
        # A model that may think sometimes answers at once, unless its block is opened for it.
        opening, closing = self._markers
        can_skip = off.rstrip().endswith(closing) and not on.rstrip().endswith(opening)
        return f"{on}{opening}\n" if can_skip else on

    def _decode_continuously(
        self, prompts: _Prompts, sampling: Sampling, on_token: OnToken
    ) -> _Outputs:
        def choose(index: int, output: list[int], logits: torch.Tensor) -> tuple[int, bool]:
            on_token()
            if (token := self._forced(prompts[index], output, sampling)) is None:
                token = _sample(logits, sampling.temperature)
            room = min(sampling.max_tokens, self._context - len(prompts[index]))
            return token, token in self._stop_ids or len(output) + 1 >= room

        width = self._batch_size
        return continuous.generate(self._model, prompts, sampling.max_tokens, width, choose)

    def _decode_padded(self, prompts: _Prompts, sampling: Sampling, on_token: OnToken) -> _Outputs:
        sizes = {key: len(tokens) + sampling.max_tokens for key, tokens in prompts.items()}
        batches = list(by_length(sizes, self._batch_size, _PADDED_BATCH_TOKENS))
        longest = min(max(sizes.values()), self._context)
        fast = compile_settings(self._model, len(batches) * sampling.max_tokens, longest)
        for batch in batches:
            # Its cache is as long for every row, and another number of rows would compile again.
            is_alike = len(batch) == len(batches[0])
            rows = [prompts[index] for index in batch]
            outputs = self._padded_batch(rows, sampling, on_token, fast if is_alike else {})
            yield from zip(batch, outputs, strict=True)

    def _padded_batch(
        self, prompts: list[list[int]], sampling: Sampling, on_token: OnToken, fast: dict[str, Any]
    ) -> list[list[int]]:
        pad, width = self._stop_ids[0], len(prompts[0])
        rows = [[pad] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]

        def steer(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            written, budget = tokens.shape[1] - width, sampling.thinking_tokens
            for last in tokens[:, -1].tolist():
                if not written or last not in self._stop_ids:
                    on_token()
            is_closing = budget is not None and 0 <= written - budget < len(self._end_of_thinking)
            for row, output in enumerate(tokens[:, width:].tolist() if is_closing else ()):
                if (token := self._forced(prompts[row], output, sampling)) is not None:
                    scores[row] = -torch.inf
                    scores[row, token] = 0
            return scores

        # Plain sampling, as in GRPO: a model's own top-k or penalty would change the replies.
        draw = {"temperature": sampling.temperature, "top_k": 0, "top_p": 1.0}
        generated = self._model.generate(
            input_ids=torch.tensor(rows, device=self._model.device),
            attention_mask=torch.tensor(mask, device=self._model.device),
            max_new_tokens=min(sampling.max_tokens, self._context - width),
            eos_token_id=self._stop_ids,
            pad_token_id=pad,
            use_cache=True,
            repetition_penalty=1.0,
            logits_processor=LogitsProcessorList([steer]),
            do_sample=sampling.temperature > 0,
            **(draw if sampling.temperature > 0 else {}),
            **fast,
        )
        return generated[:, width:].tolist()

    def _forced(self, prompt: list[int], output: list[int], sampling: Sampling) -> int | None:
        """The next token of the closing tag, if the chain has used up its budget."""
        budget, closing = sampling.thinking_tokens, self._end_of_thinking
        if budget is None or not budget <= len(output) < budget + len(closing):
            return None
        text = self._opening(prompt) + self._encoder.tokenizer.decode(output[:budget])
        is_open = text.lstrip().startswith(self._markers[0]) and self._markers[1] not in text
        return closing[len(output) - budget] if is_open else None

    def _opening(self, prompt: list[int]) -> str:
        ending = self._encoder.tokenizer.decode(prompt[-16:], clean_up_tokenization_spaces=False)
        return self._format.opening_in(ending)

    def _read(self, prompt: list[int], output: list[int]) -> Generation:
        end = next((at for at, token in enumerate(output) if token in self._stop_ids), None)
        turn = self._format.read(output[:end], self._opening(prompt))
        return Generation.of(turn, end is None, (len(prompt), len(output[:end])))


def _sample(logits: torch.Tensor, temperature: float) -> int:
    if temperature == 0:
        return int(logits.argmax())
    # By the inverse of the distribution: `multinomial` draws a number for every token there is.
    cumulative = (logits / temperature).softmax(-1).cumsum(-1)
    return int(torch.searchsorted(cumulative, (1 - torch.rand(())) * cumulative[-1]))
