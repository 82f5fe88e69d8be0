"""Generate with a transformers model in this process."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from autorule import batching
from autorule.chat import ChatEncoder, Message
from autorule.hardware import Hardware
from autorule.llm.base import Generation, Sampling, split_reasoning
from autorule.llm.branches import BranchTree, shared_prefix_length, supports_branches
from autorule.models import Pretrained, context_length, for_inference, outside_sharding

# Bounds on the tokens that a batch holds in its key-value cache.
_PACKED_BATCH_TOKENS = 2048
_PADDED_BATCH_TOKENS = 131072

_Outputs = Iterator[tuple[int, list[int]]]


def end_of_turn_ids(model: Any, tokenizer: Any) -> list[int]:
    configured = model.generation_config.eos_token_id
    ids = configured if isinstance(configured, list) else [configured]
    return sorted({*ids, tokenizer.eos_token_id} - {None})


class LocalModel:
    def __init__(self, source: Pretrained, hardware: Hardware, role: str, batch_size: int) -> None:
        self._encoder = ChatEncoder(source.chat_tokenizer(role))
        with outside_sharding():
            self._model = for_inference(source.causal_model(hardware.dtype), hardware)
        self._batch_size = batch_size
        self._context = context_length(self._model.config, self._encoder.tokenizer)
        self._stop_ids = end_of_turn_ids(self._model, self._encoder.tokenizer)
        # On a CPU, time goes to prompt tokens, and worked examples are most of those.
        self._pack = hardware.device == "cpu" and supports_branches(self._model)

    def generate(
        self, conversations: Sequence[Sequence[Message]], sampling: Sampling
    ) -> Iterator[tuple[int, Generation]]:
        prompts = {}
        for index, messages in enumerate(conversations):
            tokens = self._encoder.encode(messages, for_reply=True)
            if len(tokens) < self._context:
                prompts[index] = tokens
            else:
                yield index, Generation(error="the prompt is longer than the model's context")
        if prompts:
            torch.manual_seed(sampling.seed)
            decode = self._decode_packed if self._pack else self._decode_padded
            for index, output in decode(prompts, sampling):
                yield index, self._read(prompts[index], output)

    def _decode_packed(self, prompts: dict[int, list[int]], sampling: Sampling) -> _Outputs:
        shared = shared_prefix_length(list(prompts.values()))
        tree = BranchTree(self._model, [next(iter(prompts.values()))[:shared]])
        sizes = {key: len(tokens) - shared + sampling.max_tokens for key, tokens in prompts.items()}
        for batch in batching.by_length(sizes, self._batch_size, _PACKED_BATCH_TOKENS):
            outputs: dict[int, list[int]] = {index: [] for index in batch}
            growing = {index: prompts[index][shared:] for index in batch}
            while growing:
                sampled = _sample(tree.extend(growing)[0], sampling.temperature)
                for index, token in zip(list(growing), sampled, strict=True):
                    outputs[index].append(token)
                    growing[index] = [token]
                    room = min(sampling.max_tokens, self._context - len(prompts[index]))
                    if token in self._stop_ids or len(outputs[index]) >= room:
                        del growing[index]
                        yield index, outputs[index]
            tree.prune()

    def _decode_padded(self, prompts: dict[int, list[int]], sampling: Sampling) -> _Outputs:
        sizes = {key: len(tokens) + sampling.max_tokens for key, tokens in prompts.items()}
        # Plain sampling, as in GRPO: a model's own top-k or penalty would change the replies.
        draw = {"temperature": sampling.temperature, "top_k": 0, "top_p": 1.0}
        pad = self._stop_ids[0]
        for batch in batching.by_length(sizes, self._batch_size, _PADDED_BATCH_TOKENS):
            width = len(prompts[batch[0]])
            gaps = [width - len(prompts[index]) for index in batch]
            rows = [[pad] * gap + prompts[index] for index, gap in zip(batch, gaps, strict=True)]
            mask = [[0] * gap + [1] * (width - gap) for gap in gaps]
            generated = self._model.generate(
                input_ids=torch.tensor(rows, device=self._model.device),
                attention_mask=torch.tensor(mask, device=self._model.device),
                max_new_tokens=min(sampling.max_tokens, self._context - width),
                eos_token_id=self._stop_ids,
                pad_token_id=pad,
                use_cache=True,
                repetition_penalty=1.0,
                do_sample=sampling.temperature > 0,
                **(draw if sampling.temperature > 0 else {}),
            )
            yield from zip(batch, generated[:, width:].tolist(), strict=True)

    def _read(self, prompt: list[int], output: list[int]) -> Generation:
        decode = self._encoder.tokenizer.decode
        end = next((at for at, token in enumerate(output) if token in self._stop_ids), None)
        opened = "<think>" if decode(prompt[-8:]).rstrip().endswith("<think>") else ""
        reasoning, text = split_reasoning(opened + decode(output[:end]))
        return Generation(text, reasoning, end is None, tokens=(len(prompt), len(output[:end])))


def _sample(logits: torch.Tensor, temperature: float) -> list[int]:
    if temperature == 0:
        return logits.argmax(-1).tolist()
    return torch.multinomial((logits / temperature).softmax(-1), 1)[:, 0].tolist()
